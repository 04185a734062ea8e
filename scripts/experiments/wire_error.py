"""Measures what MXFP8 on the wire does to wgrad, which quantizes its operands a second time, along the tokens.

python -m scripts.experiments.wire_error
"""

import itertools

import torch
from torch import Tensor

from moe_mx.config import Config, encode, resolve
from moe_mx.kernels import ops
from moe_mx.parallel.exchange import wire

# The standard deviation of log2 of each token's and each channel's magnitude.
SPREADS = {"normal": 0.0, "heavy-tailed": 2.0}


def sample(tokens: int, width: int, spread: float) -> Tensor:
    magnitude = torch.exp2(spread * (torch.randn(tokens, 1) + torch.randn(1, width)))
    return (torch.randn(tokens, width) * magnitude).bfloat16()


def wgrad_errors(x: Tensor, dy: Tensor, config: Config, quantized_wire: bool) -> tuple[float, float]:
    """The relative error of one expert's dy^T x against float64: of the whole, and of its worst row or column."""
    s = resolve(encode(config), x.device)
    groups = ops.plan_groups(torch.tensor([len(x)], dtype=torch.int32), len(x), s.backend)
    operands = []
    for values, region in ((dy, s.row), (x, s.tile)):
        arrived = wire.encode(values, s if quantized_wire else None, values.dtype)
        operands.append(ops.quantize_tokens(arrived, groups, None, region, s.rounding, s.backend)[1])
    dw = torch.empty(1, dy.shape[1], x.shape[1])
    ops.grouped_wgrad(*operands, groups, dw, False, s.backend)
    exact = dy.double().T @ x.double()
    error = dw[0] - exact
    worst = max((error.norm(dim=dim) / exact.norm(dim=dim)).max().item() for dim in (0, 1))
    return (error.norm() / exact.norm()).item(), worst


def table() -> str:
    lines = [
        "| data | scales | rounding | error, bf16 wire | MXFP8 wire | worst row or column, bf16 wire | MXFP8 wire |",
        "|---|---|---|---|---|---|---|",
    ]
    torch.manual_seed(0)
    for name, spread in SPREADS.items():
        x, dy = sample(4096, 1024, spread), sample(4096, 1024, spread)
        for rounding, scales in itertools.product(("rceil", "floor"), ("shared", "strict")):
            config = Config(scales=scales, rounding=rounding)
            errors = zip(*(wgrad_errors(x, dy, config, quantized) for quantized in (False, True)), strict=True)
            cells = " | ".join(f"{error:.2%}" for pair in errors for error in pair)
            lines.append(f"| {name} | {scales} | {rounding} | {cells} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
