"""Times one forward GEMM by each CUDA kernel in docs/internals.md, whichever the cost model would choose."""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F

from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.measure import OP_TOLERANCE, worst_error
from moe_mx.cli.bench.timing import Clock
from moe_mx.kernels import costs, ops
from moe_mx.kernels.cuda import converting
from moe_mx.kernels.operands import Region, StoredWeights, Tokens

COLUMNS = (
    "bf16, `torch._grouped_mm`",
    "separate quantizer, then `gemm`",
    "`converting_gemm`",
    "`panel_gemm`",
    "`gemm` on kept codes",
)


def row(shape: shapes.OpShape, clock: Clock) -> list[str]:
    """Milliseconds, with those of the cost model's choice in bold."""
    x = torch.randn(shape.m, shape.k, device=clock.device, dtype=torch.bfloat16)
    w = torch.randn(shape.experts, shape.n, shape.k, device=x.device, dtype=x.dtype) / shape.k**0.5
    offs, out = shapes.group_ends(shape, 0).to(x.device), x.new_empty((shape.m, shape.n))
    groups, kept = ops.plan_groups(offs, shape.m, "cuda"), ops.quantize_weights(w, Region.TILE, "rceil", "cuda")
    a, _ = ops.quantize_tokens(Tokens(x), groups, Region.ROW, None, "rceil", "cuda")
    assert a is not None
    stored = a, StoredWeights(w), "rceil", groups, None, out, "cuda"
    ours: list[Callable[[], None]] = [
        lambda: ops.grouped_gemm(a, ops.quantize_weights(w, Region.TILE, "rceil", "cuda"), groups, None, out, "cuda"),
        lambda: converting.weights_gemm(*stored),
        lambda: converting.weights_gemm_once(*stored),
        lambda: ops.grouped_gemm(a, kept, groups, None, out, "cuda"),
    ]
    expected = F.grouped_mm(x, w.mT, offs=offs)
    cells = [f"{clock.ms(lambda: F.grouped_mm(x, w.mT, offs=offs)):.3f}"]
    for step in ours:
        out.zero_()
        cells.append(f"{clock.ms(step):.3f}")
        worst_error([out], [expected], OP_TOLERANCE)
    chosen = 2 if costs.FEW_ROWS in costs.traits_of(StoredWeights(w), groups, out) else 3
    cells[chosen] = f"**{cells[chosen]}**"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=shapes.OPS, default="qwen3-30b-up")
    parser.add_argument("--loads", type=int, nargs="+", default=[16, 128, 256, 512, 1024, 2048])
    parser.add_argument("--seconds", type=float, default=0.25, help="of warm-up, and again of timing, for each figure")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    torch.manual_seed(0)
    shape, clock = shapes.OPS[args.shape], Clock(torch.device("cuda"), args.seconds, graphs=True)
    print(f"{torch.cuda.get_device_name()}, {shape.experts} experts, K = {shape.k}, N = {shape.n}")
    print(f"| load | {' | '.join(COLUMNS)} |\n{'|---' * (1 + len(COLUMNS))}|")
    for load in args.loads:
        print(f"| {load} | {' | '.join(row(shape._replace(m=load * shape.experts), clock))} |", flush=True)


if __name__ == "__main__":
    main()
