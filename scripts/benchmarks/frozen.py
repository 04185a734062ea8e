"""Frozen experts in e4m3 and in MXFP4, beside bf16. All sides hold the same values, which are random MXFP4.

A layer: forward and dgrad.
product: one forward `grouped_mm` on an `MXTensor`, with 128 experts, K = 2048 and N = 1536. The rows are
    quantized within the timing. Humming's GEMM is a further side, if `humming-kernels` is installed.
Every side is replayed from a CUDA graph.
"""

import copy
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import moe_mx
from moe_mx.cli.bench import shapes
from moe_mx.cli.bench.measure import LAYER_TOLERANCE, stepper
from moe_mx.cli.bench.timing import Clock
from moe_mx.formats.codes import Codes
from moe_mx.nn.baseline import bf16_experts
from scripts.benchmarks import models

Sides = dict[str, Callable[[], Sequence[Tensor]]]

LAYERS = {"gpt-oss-120b": shapes.LayerShape(0, 2880, 2880, 128, 4), "qwen3-30b": shapes.LAYERS["qwen3-30b"]}
TOY_LAYER, TOY_PRODUCT = shapes.LayerShape(0, 64, 32, 4, 2), shapes.OpShape(0, 64, 32, 4)


def in_mxfp4(*shape: int, device: torch.device) -> Tensor:
    w = torch.randn(shape, dtype=torch.bfloat16, device=device).mul_(shape[2] ** -0.5)
    return Codes.of(w, "e2m1").values(torch.bfloat16)


def layer(shape: shapes.LayerShape, loads: Sequence[int], device: torch.device) -> Iterator[Sides]:
    floats = moe_mx.Experts(shape.experts, shape.hidden, shape.intermediate, device=device, dtype=torch.bfloat16)
    for parameter in floats.requires_grad_(False).parameters():
        parameter.copy_(in_mxfp4(*parameter.shape, device=device))

    def bf16(*inputs: Tensor) -> Tensor:
        return bf16_experts(*inputs, floats.gate_up_proj, floats.down_proj, activation=floats.activation)  # type: ignore[call-arg]

    layers: dict[str, Callable[..., Tensor]] = {"bf16": bf16}
    for format in ("e4m3", "e2m1"):
        layers[format] = frozen = copy.deepcopy(floats)
        moe_mx.quantize_experts(frozen, format)
    for load in loads:
        index = shapes.choices(shape.at_load(load), 0, device)
        x, dy = torch.randn(2, len(index), shape.hidden, dtype=torch.bfloat16, device=device)
        inputs = x.requires_grad_(), index, torch.rand(index.shape, dtype=x.dtype, device=device).requires_grad_()
        yield {name: stepper(functools.partial(run, *inputs), inputs[::2], dy) for name, run in layers.items()}


def humming(w: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    experts, n, k = w.shape
    formats = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}, {"dtype": "float8e4m3"}
    options = {"num_experts": experts, "torch_dtype": w.dtype, "pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
    theirs = importlib.import_module("humming.layer").HummingLayer(n, k, *formats, **options).to(w.device)
    theirs.load_from_unquantized(w)
    theirs.transform()
    return lambda x, starts: theirs(x, expert_layout=starts, compute_config={"gemm_type": "grouped_contiguous"})


def product(shape: shapes.OpShape, loads: Sequence[int], device: torch.device) -> Iterator[Sides]:
    w = in_mxfp4(shape.experts, shape.n, shape.k, device=device)
    e4m3, e2m1 = moe_mx.quantize(w.mT, -2, region="tile"), moe_mx.quantize(w.mT, -2, "e2m1")
    theirs = humming(w) if w.is_cuda and importlib.util.find_spec("humming") else None

    def sides(rows: int) -> Sides:
        x = torch.randn(rows, shape.k, dtype=w.dtype, device=device)
        offs = shapes.group_ends(shape._replace(m=rows), 0).to(device)
        starts = F.pad(offs.long(), (1, 0))
        found: Sides = {
            "bf16": lambda: [F.grouped_mm(x, w.mT, offs=offs)],
            "e4m3": lambda: [moe_mx.grouped_mm(x, e4m3, offs=offs)],
            "e2m1": lambda: [moe_mx.grouped_mm(x, e2m1, offs=offs)],
        }
        return found | ({"humming": lambda: [theirs(x, starts)]} if theirs else {})

    return (sides(load * shape.experts) for load in loads)


def measure(sides: Sides, clock: Clock) -> dict[str, Any]:
    bf16, *others = ({str(i): x for i, x in enumerate(step())} for step in sides.values())
    errors = dict(zip(list(sides)[1:], (models.worst_error(each, bf16) for each in others), strict=True))
    ms = {name: clock.ms(step) for name, step in sides.items()}
    return {"ms": ms, "errors": errors, "right": all(error < LAYER_TOLERANCE for error in errors.values())}


def main(argv: Sequence[str] | None = None) -> int:
    parser = models.parser_for(__doc__, seconds=0.25)
    parser.add_argument("--parts", nargs="+", choices=(*LAYERS, "product"), default=(*LAYERS, "product"))
    parser.add_argument("--loads", type=int, nargs="+", default=[32, 128, 256, 1024])
    args = parser.parse_args(argv)
    results, device, on_gpu = models.Results(args), torch.device(args.device), args.device == "cuda"
    clock = Clock(device, args.seconds, graphs=on_gpu)
    torch.manual_seed(0)
    for part in args.parts:
        if part == "product":
            points = product(shapes.OPS["qwen3-30b-up"] if on_gpu else TOY_PRODUCT, args.loads, device)
        else:
            points = layer(LAYERS[part] if on_gpu else TOY_LAYER, args.loads, device)
        for load, sides in zip(args.loads, points, strict=True):
            row = measure(sides, clock) | {"what": part, "load": load}
            times = "  ".join(f"{name} {ms:.3f} ms" for name, ms in row["ms"].items())
            results.add(
                f"{part:<14}load {load:<6}{times}  e2m1 / e4m3 {row['ms']['e2m1'] / row['ms']['e4m3']:.2f}", row
            )
        models.free_memory()
    return results.status()


if __name__ == "__main__":
    sys.exit(main())
