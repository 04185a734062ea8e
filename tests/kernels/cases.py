"""The inputs of the conformance suite: for each operation, named functions that return its arguments."""

from functools import partial

import torch

from moe_mx.kernels import problems as p
from moe_mx.kernels.activations import NAMED, Activation
from moe_mx.kernels.matrices import BLOCK_SCALES, MX_SCALES, NO_SCALES, TENSOR_SCALES
from moe_mx.kernels.operands import Operand, Region
from moe_mx.kernels.problems import SAMPLES, SHARED, STRICT
from moe_mx.kernels.reference.quantize import quantize_weights

BLOCK, ROW, TILE = Region
F16, F32 = torch.float16, torch.float32
RAGGED = (44, 0, 1, 700, 128, 0, 31, 129)
BAD = (100, -30, 90)
MANY = (3, 0, 9, 0, 0) * 205

CASES = {op: {f"sample {i}": sample for i, sample in enumerate(samples)} for op, samples in SAMPLES.items()}


def case(problem, name, edits=None, **options):
    """`edits` maps an argument's name to a function that changes it."""

    def build():
        args = problem(**options)
        return args | {key: edit(args[key]) for key, edit in (edits or {}).items()}

    CASES[problem.__name__][name] = build


def transposed(x):
    return x.mT.contiguous().mT


def scattered(x):
    """The same values, unaligned and with no stride of 1."""
    room = x.new_zeros((*x.shape[:-1], 3 * x.shape[-1] + 1))
    return room[..., 1::3].copy_(x)


def extreme(x):
    """Zeros, subnormals, the largest finite value, NaN and Inf, in separate blocks."""
    limits = torch.finfo(x.dtype)
    x[..., 0, :], x[..., 1, :], x[..., 2, :] = 0.0, -0.0, x[..., 2, :] * limits.tiny / 4
    x[..., 3, 5], x[..., 4, -1], x[..., -1, 0], x[..., 140, 40] = limits.max, -torch.nan, torch.inf, -torch.inf
    return x


def every_bfloat16(x):
    """Every value up to 2^16, in blocks that a leading 1, 448 or 57344 holds at a known scale."""
    values = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    values = values[(values.abs() > 2.0**-20) & (values.abs() <= 2.0**16)]
    blocks = values[: len(values) // 31 * 31].view(-1, 31)
    return torch.stack([torch.cat([blocks.new_full((len(blocks), 1), top), blocks], 1) for top in (4, 448, 57344)])


def on_values(edit):
    return {"x": lambda x: x._replace(values=edit(x.values))}


for name, sizes in [("ragged", RAGGED), ("bad", BAD), ("many", MANY), ("one", (107,)), ("empty", (0, 0))]:
    case(p.plan_groups, name, sizes=sizes)
case(p.plan_groups, "past the end", {"rows": lambda rows: 186})
case(p.plan_groups, "negative", sizes=(-1, 50))
case(p.plan_groups, "bad late", sizes=(*MANY, -1))
case(p.plan_groups, "no rows", {"rows": lambda rows: 0}, sizes=(0, 0))

for format, ties in [("e4m3", "even"), ("e5m2", "even"), ("e2m1", "even"), ("e2m1", "away")]:
    for rounding in ("rceil", "floor", "rfloor"):
        case(
            p.quantize,
            f"{format} {ties} {rounding}",
            {"x": every_bfloat16},
            format=format,
            ties=ties,
            rounding=rounding,
        )
    case(
        p.quantize, f"{format} {ties} extreme", {"x": extreme}, shape=(1, 141, 75), dtype=F32, format=format, ties=ties
    )
case(p.quantize, "row", {"x": lambda x: transposed(extreme(x))}, region=ROW)
case(p.quantize, "tile", {"x": scattered}, region=TILE, dtype=F16, shape=(2, 131, 259))
case(p.quantize, "empty", shape=(2, 0, 32))

for format in ("e4m3", "e5m2", "e2m1"):
    every_code = {
        "codes": lambda codes: torch.arange(codes.numel()).view(codes.shape).byte(),
        "scales": lambda scales: transposed((torch.arange(scales.numel()) // 9).view(scales.shape).byte()),
    }
    case(p.dequantize, f"every {format} code and scale", every_code, shape=(1, 259, 257), format=format, dtype=F32)
case(p.dequantize, "strided", {"codes": transposed}, format="e2m1", dtype=F16)

for region in (BLOCK, TILE):
    case(p.quantize_weights, f"{region.name} transposed", {"w": transposed}, region=region)
    case(p.quantize_weights, f"{region.name} extreme", {"w": extreme}, region=region, shape=(2, 272, 288))
case(p.quantize_weights, "odd", {"w": scattered}, shape=(3, 37, 131), dtype=F32, rounding="floor")
case(p.quantize_weights, "no depth", shape=(2, 16, 0))

for mode, regions in [("shared", SHARED), ("strict", STRICT), ("gradient", (ROW, ROW))]:
    case(p.quantize_tokens, f"{mode} extreme", on_values(extreme), regions=regions, sizes=RAGGED)
case(p.quantize_tokens, "rowwise gathered", regions=(ROW, None), gather=True)
case(p.quantize_tokens, "colwise gathered", regions=(None, TILE), gather=True, dtype=F16)
case(p.quantize_tokens, "odd", on_values(scattered), width=75, dtype=F32, rounding="floor")
case(p.quantize_tokens, "transposed", on_values(transposed), regions=(ROW, ROW))
case(p.quantize_tokens, "one value", on_values(lambda x: x[:1, :1].expand(x.shape)), regions=(ROW, ROW))
case(p.quantize_tokens, "quantized", quantized=True, gather=True, width=136)
case(p.quantize_tokens, "quantized odd", quantized=True, regions=STRICT, width=75)
case(p.quantize_tokens, "bad offsets", sizes=BAD)

case(p.to_blocked, "strided", {"scales": scattered}, shape=(1, 256, 16))
case(p.to_blocked, "empty", shape=(1, 0, 4))
for dim in (0, 1):
    case(p.to_blocked_groups, f"ragged {dim}", {"scales": transposed}, dim=dim, sizes=(5, 0, 130, 4, 1), other=133)
    case(p.to_blocked_groups, f"bad {dim}", dim=dim, sizes=BAD)


def with_scale(byte, code):
    """An operand of one code under one scale, where it had values."""
    return lambda x: Operand(torch.where(x.codes != 0, code, 0).byte(), torch.full_like(x.scales, byte), x.region)


def with_nan_tile(x):
    x.scales.view(-1, 512)[0] = 255
    return x


def outlier_first(x):
    """Ones, but 256 at the start of the depth: an accumulator that keeps few bits drops the ones."""
    values = torch.ones(x.codes.shape).view(-1, *x.codes.shape[-2:])
    values[..., 0] = 256
    codes, scales, _ = quantize_weights(values, x.region, "rceil")
    return Operand(codes.view(x.codes.shape), torch.full_like(x.scales, scales.max()), x.region)


for mode, regions in [("shared", SHARED), ("strict", STRICT)]:
    gemm, wgrad = partial(case, p.grouped_gemm, regions=regions), partial(case, p.grouped_wgrad, regions=regions)
    gemm(f"{mode} ragged", sizes=RAGGED, depth=128, cols=400)
    gemm(f"{mode} odd with bias", depth=37, cols=75, dtype=F32, bias=True)
    gemm(f"{mode} no depth", depth=0, cols=75, dtype=F32, bias=True)
    gemm(f"{mode} rows of no group fill a tile", sizes=(0, 107))
    wgrad(f"{mode} ragged", sizes=RAGGED)
    wgrad(f"{mode} transposed", {"out": transposed})
    wgrad(f"{mode} odd accumulated", {"out": scattered}, rows=75, cols=37, accumulate=True)
    for product in (gemm, wgrad):
        product(f"{mode} bad offsets", sizes=BAD)
        product(f"{mode} extreme scales", {"a": with_scale(0, 0x78), "b": with_scale(254, 0x38)})
        product(f"{mode} NaN scales", {"a": with_nan_tile, "b": with_nan_tile})
case(p.grouped_gemm, "weak accumulation", {"a": outlier_first, "b": outlier_first}, sizes=(5,), depth=8192, cols=16)
case(p.grouped_gemm, "row scales by block scales", regions=(ROW, BLOCK), dtype=F16)

for name, form in [
    ("bf16", {}),
    ("fp16", {"stored": F16, "dtype": F16, "rounding": "floor"}),
    ("fp32", {"stored": F32, "dtype": F32}),
    ("codes", {"scales": torch.uint8}),
    ("float scales", {"scales": F32}),
    ("MXFP4", {"packed": True}),
]:
    case(p.weights_gemm, f"{name} ragged", sizes=RAGGED, depth=160, cols=400, bias=True, **form)
    case(p.weights_gemm, f"{name} transposed", transposed=True, depth=288, **form)
    case(p.weights_gemm, f"{name} odd", depth=37, cols=75, **form)
case(p.weights_gemm, "bad offsets", sizes=BAD)
case(p.weights_gemm, "MXFP4 and bad offsets", sizes=BAD, packed=True)
case(p.weights_gemm, "MXFP4 transposed in aligned rows", packed=True, transposed=True, depth=200, cols=288, bias=True)
case(p.weights_gemm, "MXFP4 transposed and odd", packed=True, transposed=True, depth=37, cols=75)
case(p.weights_gemm, "strict", regions=STRICT, depth=160)
case(p.weights_gemm, "strict codes", regions=STRICT, depth=160, scales=torch.uint8)
case(p.weights_gemm, "codes in whole tiles", depth=256, scales=torch.uint8)
case(p.weights_gemm, "strict float scales", regions=STRICT, depth=160, scales=F32, transposed=True)
case(p.weights_gemm, "float scales and bad offsets", sizes=BAD, depth=160, scales=F32)

case(p.widen, "odd", rows=37, depth=75)
case(
    p.widen, "wide range", {"scales": lambda scales: torch.arange(scales.numel()).view(scales.shape).byte() % 19 + 120}
)
case(p.widen, "least scales", {"scales": lambda scales: scales % 4})
case(p.widen, "NaN scales", {"scales": lambda scales: scales.index_fill(1, torch.tensor([130]), 255)})

for problem in (p.to_rank, p.from_rank, p.rank_wgrad):
    case(problem, "ragged", sizes=RAGGED, width=128, rank=8, dtype=F16)
    case(problem, "odd floats", region=None, width=75, rank=3, dtype=F32)
    case(problem, "high rank", region=BLOCK, width=160, rank=72)
    case(problem, "bad offsets", sizes=BAD)
case(p.rank_wgrad, "long groups", sizes=(1100, 33, 257), width=200)
case(p.from_rank, "short base", {"base": lambda base: base.bfloat16()})
case(p.to_rank, "strided", {"x": transposed, "factor": transposed}, region=None)

case(p.unquantized_wgrad, "odd", {"a": transposed, "b": scattered}, rows=75, cols=37, dtype=F32, accumulate=True)
case(p.unquantized_wgrad, "mixed", {"a": lambda a: a.float(), "out": transposed}, rows=32, cols=48, dtype=F16)
case(p.unquantized_wgrad, "bad offsets", sizes=BAD)
case(p.group_sums, "ragged", {"x": transposed}, sizes=RAGGED, width=75, dtype=F32)
case(p.group_sums, "bad offsets", sizes=BAD)


def across_k(x):
    return x._replace(data=transposed(x.data), scales=None if x.scales is None else transposed(x.scales))


def unaligned(x):
    room = x.data.new_empty(x.data.numel() + 1)
    return x._replace(data=room[1:].view(x.data.shape).copy_(x.data))


ODD, EXTRAS = (37, 75, 131), {"alpha": True, "bias": True}
for kind, formats in [
    (MX_SCALES, ("e4m3", "e4m3")),
    (MX_SCALES, ("e5m2", "e2m1")),
    (BLOCK_SCALES, ("e4m3", "e4m3")),
    (TENSOR_SCALES, ("e5m2", "e4m3")),
    (NO_SCALES, ("fp16", "fp16")),
]:
    dense, name = partial(case, p.scaled_mm, scaling=kind, formats=formats), f"{kind} {formats[0]}"
    dense(f"{name} odd", shape=ODD, dtype=F32, **EXTRAS)
    dense(f"{name} strided", {"a": unaligned, "b": across_k, "bias": scattered}, dtype=F16, bias=True)
    dense(f"{name} no depth", shape=(5, 16, 0), bias=True)
case(p.scaled_mm, "shared regions", regions=(TILE, TILE), shape=(150, 144, 160))
case(p.scaled_mm, "small blocks", scaling=BLOCK_SCALES, block=(24, 96), formats=("e4m3", "e5m2"))
case(p.scaled_mm, "odd blocks", scaling=BLOCK_SCALES, block=(7, 50))
case(p.scaled_mm, "tensor scales and extras", scaling=TENSOR_SCALES, dtype=F32, **EXTRAS)
case(p.scaled_mm, "fp32", scaling=NO_SCALES, formats=("fp32", "fp32"), shape=ODD, **EXTRAS)

case(p.route, "many", tokens=3000, k=8, experts=1025, dtype=torch.int32)
case(p.route, "the most for one block", tokens=4096, k=8, experts=1023)
case(p.route, "just too many for one block", tokens=4097, k=1, experts=128)
case(p.route, "one expert", k=1, experts=1)
case(p.route, "no tokens", tokens=0)
case(p.combine, "odd", k=1, width=75, dtype=F32)
case(p.combine, "wide", {"dtype": lambda dtype: F32}, tokens=9, k=8, width=2880, dtype=F16)
case(p.combine, "no tokens", tokens=0)
case(p.cast_weights, "to float16", tokens=1, dtype=F16)
case(p.cast_weights, "from float16", tokens=257, given=F16, dtype=F32)
case(p.cast_weights, "from bfloat16", given=p.BF16, dtype=F32)
case(p.cast_weights, "no tokens", tokens=0)

ACTIVATIONS = NAMED | {
    "clamped halves": Activation(limit=1.5),
    "interleaved": Activation("gelu_tanh", interleaved=True),
    "steep": Activation(gated=False, alpha=1.702),
}


def with_nan_row(h):
    h[3] = torch.nan
    return h


for problem in (p.activate, p.activate_backward):
    extras = {"sums": True} if problem is p.activate_backward else {}
    for name, activation in ACTIVATIONS.items():
        case(
            problem,
            name,
            {"h": lambda h: with_nan_row(3 * h)},
            activation=activation,
            sizes=(7, 9),
            width=200,
            **extras,
        )
    case(problem, "ragged", sizes=(44, 0, 1, 129), width=264)
    case(problem, "whole tiles by row", width=256, weights="by row", **extras)
    case(
        problem, "interleaved float32 unweighted", activation=p.CLAMPED, width=168, dtype=F32, weights="ones", **extras
    )
    case(problem, "odd", width=75, dtype=F32, rounding="floor")
    case(problem, "bad offsets", sizes=BAD, **extras)
case(p.activated_gemm, "transposed with bias", sizes=(1, 1100), width=256, transposed=True, bias=True, weights="ones")
case(p.activated_gemm, "bad offsets", sizes=(900, -30, 900))
case(p.activated_gemm, "short and odd", activation=p.CLAMPED, sizes=(7, 9), depth=160, width=72)
case(p.activate_backward, "frozen experts", regions=(ROW, None, None), dtype=F16)
case(p.activate_backward, "frozen input", regions=(None, ROW, TILE))

for problem in (p.add_bias, p.bias_gradients):
    case(problem, "ragged by row", sizes=RAGGED, width=264, weights="by row")
    case(problem, "odd unweighted", width=75, dtype=F32, weights="ones")
    case(problem, "bad offsets", sizes=BAD, dtype=F16)
case(p.bias_gradients, "quantized", quantized=True, gather=True, width=136)

case(p.update_tiles, "whole tiles", shape=(2, 256, 128))
case(p.update_tiles, "odd under float scales", shape=(2, 37, 131), dtype=F32, scales=F32)
case(p.update_tiles, "from float16", shape=(3, 16, 40), dtype=F16)
case(p.update_tiles, "whole tiles of bfloat16", stored=torch.bfloat16, shape=(1, 256, 256))
case(p.update_tiles, "odd float32", stored=F32, shape=(1, 131, 259), dtype=F32)
case(p.update_tiles, "float scales", shape=(2, 37, 136), scales=F32)
case(p.update_tiles, "float32", stored=F32, shape=(1, 131, 264), dtype=F32)
case(p.update_tiles, "bfloat16 without momentum", stored=torch.bfloat16, momentum=False)
case(p.update_tiles, "float32 without momentum", stored=F32, dtype=F32, momentum=False)
case(p.update_tiles, "an aligned vector", stored=torch.bfloat16, shape=(1, 1, 776))
case(p.update_tiles, "a vector", stored=torch.bfloat16, shape=(1, 1, 777))
