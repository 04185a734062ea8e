"""Small inputs for each operation in `ops`, on the CPU and the same on every call.

Each function has its operation's name and returns its arguments, less `backend`. Outputs come filled with NaN.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe_mx.kernels.activations import SWIGLU, Activation
from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.matrices import BLOCK_SCALES, MX_SCALES, NO_SCALES, TENSOR_SCALES, Matrix
from moe_mx.kernels.operands import BLOCK, TILE, Groups, Operand, Region, RowWeights, StoredWeights, Tokens, ceil_div
from moe_mx.kernels.reference import groups as reference_groups
from moe_mx.kernels.reference import layer as reference_layer
from moe_mx.kernels.reference import low_rank as reference_low_rank
from moe_mx.kernels.reference import quantize as reference
from moe_mx.kernels.updates import Rates, Trained

Arguments = dict[str, Any]

SIZES = (150, 0, 37)  # a group of two chunks, an empty one and a short one
SPARE_ROWS = 21
BF16 = torch.bfloat16
STRICT, SHARED = (Region.BLOCK, Region.BLOCK), (Region.ROW, Region.TILE)
CLAMPED = Activation(interleaved=True, alpha=1.702, limit=1.5, offset=1.0)  # gpt-oss's, with a limit that samples pass


def random(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    """Values whose size changes along the last two dimensions, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(sum(shape))
    x = torch.randn(shape, generator=generator, dtype=torch.float32)
    for dim in range(-min(len(shape), 2), 0):
        powers = torch.randint(-2, 2, (shape[dim] // 24 + 1,), generator=generator).repeat_interleave(24)
        x *= powers[: shape[dim]].exp2().view(-1, *[1] * (-1 - dim))
    return x.to(dtype)


def _integers(end: int, *shape: int) -> Tensor:
    return torch.randint(end, shape, generator=torch.Generator().manual_seed(end))


def _grouped(sizes: Sequence[int], width: int, dtype: torch.dtype = BF16) -> tuple[Tensor, Groups]:
    """Rows and their groups. The rows of no group are NaN."""
    groups = reference_groups.plan_groups(**plan_groups(sizes))
    x = random(groups.rows, width, dtype=dtype)
    x[int(groups.starts[-1]) :] = torch.nan
    return x, groups


def _operands(x: Tensor, groups: Groups, region: Region) -> tuple[Operand | None, Operand | None]:
    return reference.quantize_tokens(Tokens(x), groups, region, region, "rceil")


def _output(*shape: int, dtype: torch.dtype, accumulate: bool = False) -> Tensor:
    return 8 * random(*shape, dtype=dtype) if accumulate else torch.full(shape, torch.nan, dtype=dtype)


def plan_groups(sizes: Sequence[int] = SIZES) -> Arguments:
    """A negative size makes the offsets bad."""
    return {"offs": torch.tensor(sizes).cumsum(0).int(), "rows": sum(map(abs, sizes)) + SPARE_ROWS}


def quantize(
    shape: Sequence[int] = (2, 144, 160),
    dtype: torch.dtype = BF16,
    region: Region = Region.BLOCK,
    rounding: str = "rceil",
    format: str = "e4m3",
    ties: str = "even",
) -> Arguments:
    return {"x": random(*shape, dtype=dtype), "region": region, "rounding": rounding, "format": format, "ties": ties}


def dequantize(shape: Sequence[int] = (2, 144, 160), format: str = "e4m3", dtype: torch.dtype = BF16) -> Arguments:
    codes, scales = reference.quantize(**quantize(shape, format=format))
    return {"codes": codes, "scales": scales, "depth": shape[2], "format": format, "dtype": dtype}


def quantize_weights(
    shape: Sequence[int] = (2, 144, 160),
    dtype: torch.dtype = BF16,
    region: Region = Region.TILE,
    rounding: str = "rceil",
) -> Arguments:
    return {"w": random(*shape, dtype=dtype), "region": region, "rounding": rounding}


def quantize_tokens(
    regions: Sequence[Region | None] = SHARED,
    sizes: Sequence[int] = SIZES,
    width: int = 160,
    dtype: torch.dtype = BF16,
    rounding: str = "rceil",
    gather: bool = False,
    quantized: bool = False,
) -> Arguments:
    values, groups = _grouped(sizes, width, dtype)
    x = Tokens(random(50, width, dtype=dtype), None, _integers(50, groups.rows).int()) if gather else Tokens(values)
    if quantized:
        codes, scales = reference.quantize(x.values[None], Region.BLOCK, "rceil")
        x = Tokens(codes[0], scales[0], x.gather)
    return {"x": x, "groups": groups, "rowwise": regions[0], "colwise": regions[1], "rounding": rounding}


def to_blocked(shape: Sequence[int] = (2, 130, 7)) -> Arguments:
    return {"scales": _integers(256, *shape).byte()}


def to_blocked_groups(dim: int = 0, sizes: Sequence[int] = SIZES, other: int = 7) -> Arguments:
    _, groups = _grouped(sizes, 0)
    shape = (other, groups.rows) if dim else (groups.rows, other)
    return {**to_blocked(shape), "groups": groups, "dim": dim}


def grouped_gemm(
    regions: Sequence[Region] = SHARED,
    sizes: Sequence[int] = SIZES,
    depth: int = 672,
    cols: int = 272,
    dtype: torch.dtype = BF16,
    bias: bool = False,
) -> Arguments:
    x, groups = _grouped(sizes, depth)
    return {
        "a": _operands(x, groups, regions[0])[0],
        "b": reference.quantize_weights(random(len(sizes), cols, depth), regions[1], "rceil"),
        "groups": groups,
        "bias": 8 * random(len(sizes), cols, dtype=torch.float32) if bias else None,
        "out": _output(groups.rows, cols, dtype=dtype),
    }


def weights_gemm(
    stored: torch.dtype = BF16,
    scales: torch.dtype | None = None,
    transposed: bool = False,
    rounding: str = "rceil",
    depth: int = 672,
    packed: bool = False,
    **options: Any,
) -> Arguments:
    """The weights are floats of the dtype `stored`, codes with scales of the dtype `scales`, or `packed` as MXFP4."""
    args = grouped_gemm(depth=depth, **options)
    values, tile_scales = random(*args.pop("b").codes.shape[:2], depth, dtype=stored), None
    if packed:
        w = StoredWeights(*reference.quantize(values.mT if transposed else values, Region.BLOCK, "rceil", "e2m1"), 2)
        return args | {"w": w.transposed() if transposed else w, "rounding": rounding}
    if scales:
        values, block_scales = reference.quantize(values, Region.TILE, "rceil")
        tile_scales = block_scales[:, ::TILE, :: TILE // BLOCK]
        if scales == torch.float32:
            tile_scales = reference.scale_values(tile_scales) * (0.5 + random(*tile_scales.shape).float().sigmoid())
    w = StoredWeights(values.mT.contiguous().mT if transposed else values, tile_scales)
    return args | {"w": w, "rounding": rounding}


def widen(sizes: Sequence[int] = SIZES, rows: int = 144, depth: int = 160) -> Arguments:
    codes, scales = reference.quantize(random(len(sizes), rows, depth), Region.BLOCK, "rceil", "e2m1")
    tiles = len(sizes), ceil_div(rows, TILE), ceil_div(depth, TILE)
    out = StoredWeights(_integers(256, *codes.shape[:2], 2 * codes.shape[2]).byte(), _integers(256, *tiles).byte())
    return {"codes": codes, "scales": scales, "groups": _grouped(sizes, 0)[1], "out": out}


def to_rank(
    region: Region | None = Region.ROW,
    sizes: Sequence[int] = SIZES,
    width: int = 288,
    rank: int = 16,
    dtype: torch.dtype = BF16,
) -> Arguments:
    """Without a region, x is floats."""
    x, groups = _grouped(sizes, width, dtype)
    factor = random(len(sizes), rank, width, dtype=dtype) / 16
    return {"x": _operands(x, groups, region)[0] if region else x, "factor": factor, "groups": groups}


def from_rank(**options: Any) -> Arguments:
    args = to_rank(**options)
    factor, groups = args["factor"], args["groups"]
    base = random(groups.rows, factor.shape[2], dtype=torch.float32)
    out = _output(*base.shape, dtype=factor.dtype)
    return {"t": reference_low_rank.to_rank(**args), "factor": factor, "groups": groups, "base": base, "out": out}


def rank_wgrad(region: Region | None = Region.ROW, **options: Any) -> Arguments:
    args = to_rank(region, **options)
    t, width = reference_low_rank.to_rank(**args), args["factor"].shape[2]
    return {"t": t, "x": args["x"], "width": width, "groups": args["groups"]}


def unquantized_wgrad(
    sizes: Sequence[int] = SIZES, rows: int = 144, cols: int = 272, dtype: torch.dtype = BF16, accumulate: bool = False
) -> Arguments:
    (a, groups), (b, _) = _grouped(sizes, rows, dtype), _grouped(sizes, cols, dtype)
    out = _output(len(sizes), rows, cols, dtype=torch.float32 if accumulate else dtype, accumulate=accumulate)
    return {"a": a, "b": b, "groups": groups, "out": out, "accumulate": accumulate}


def grouped_wgrad(regions: Sequence[Region] = SHARED, **options: Any) -> Arguments:
    args = unquantized_wgrad(**options)
    return args | {name: _operands(args[name], args["groups"], r)[1] for name, r in zip("ab", regions, strict=True)}


def group_sums(sizes: Sequence[int] = SIZES, width: int = 80, dtype: torch.dtype = BF16) -> Arguments:
    x, groups = _grouped(sizes, width, dtype)
    return {"x": x, "groups": groups}


def _matrix(rows: int, depth: int, format: str, scaling: str, block: tuple[int, int], region: Region) -> Matrix:
    if scaling == NO_SCALES:
        dtype = {"bf16": BF16, "fp16": torch.float16, "fp32": torch.float32}[format]
        return Matrix(random(rows, depth, dtype=dtype), format, depth)
    codes, scales = reference.quantize(random(1, rows, depth), region, "rceil", format)
    if scaling == MX_SCALES:
        return Matrix(codes[0].view(FORMATS[format].dtype), format, depth, scales[0], (1, BLOCK), region)
    blocks = (ceil_div(rows, block[0]), ceil_div(depth, block[1])) if scaling == BLOCK_SCALES else (1, 1)
    scales = random(*blocks, dtype=torch.float32).sigmoid() / FORMATS[format].largest
    return Matrix(
        codes[0].view(FORMATS[format].dtype), format, depth, scales, block if scaling == BLOCK_SCALES else None
    )


def scaled_mm(
    scaling: str = MX_SCALES,
    formats: Sequence[str] = ("e4m3", "e4m3"),
    shape: Sequence[int] = (150, 144, 288),
    block: tuple[int, int] = (128, 128),
    regions: Sequence[Region] = STRICT,
    dtype: torch.dtype = BF16,
    alpha: bool = False,
    bias: bool = False,
) -> Arguments:
    rows, cols, depth = shape
    return {
        "a": _matrix(rows, depth, formats[0], scaling, (1, block[1]), regions[0]),
        "b": _matrix(cols, depth, formats[1], scaling, block, regions[1]),
        "alpha": torch.tensor(-0.3, dtype=torch.float32) if alpha else None,
        "bias": random(cols, dtype=dtype) if bias else None,
        "dtype": dtype,
    }


def route(tokens: int = 100, k: int = 3, experts: int = 5, dtype: torch.dtype = torch.int64) -> Arguments:
    """Some slots are unused, and the first two are bad."""
    ids = _integers(experts + 1, tokens * k)
    ids[:1], ids[1:2] = -1, experts + 1
    return {"expert_ids": ids.view(tokens, k).to(dtype), "num_experts": experts}


def combine(tokens: int = 100, k: int = 3, width: int = 160, dtype: torch.dtype = BF16) -> Arguments:
    routing = reference_layer.route(**route(tokens, k))
    x = random(tokens * k, width, dtype=dtype)
    x[int(routing.offs[-1]) :] = torch.nan
    return {"x": x, "rows": routing.rows, "dtype": dtype}


def cast_weights(tokens: int = 100, given: torch.dtype = torch.float32, dtype: torch.dtype = BF16) -> Arguments:
    return {"x": random(tokens, 3, dtype=given), "dtype": dtype}


def _row_weights(groups: Groups, form: str) -> RowWeights:
    """form: "by slot", "by row" or "ones"."""
    values, slots = random(groups.rows, dtype=torch.float32).sigmoid(), _integers(1000, groups.rows).argsort().int()
    return RowWeights(None if form == "ones" else values, slots if form == "by slot" else None)


def activate(
    region: Region = Region.ROW,
    activation: Activation = SWIGLU,
    sizes: Sequence[int] = SIZES,
    width: int = 160,
    dtype: torch.dtype = BF16,
    rounding: str = "rceil",
    weights: str = "by slot",
) -> Arguments:
    h, groups = _grouped(sizes, activation.parts * width, dtype)
    inputs = {"h": h, "activation": activation, "weights": _row_weights(groups, weights), "groups": groups}
    return inputs | {"region": region, "rounding": rounding}


def activated_gemm(
    activation: Activation = SWIGLU,
    sizes: Sequence[int] = (1100, 0, 500),
    depth: int = 2048,
    width: int = 128,
    weights: str = "by slot",
    **options: Any,
) -> Arguments:
    args = weights_gemm(sizes=sizes, depth=depth, cols=activation.parts * width, **options)
    return args | {"activation": activation, "weights": _row_weights(args["groups"], weights)}


def activate_backward(
    regions: Sequence[Region | None] = (Region.ROW, *SHARED), sums: bool = False, **options: Any
) -> Arguments:
    args = activate(**options)
    del args["region"]
    h = args["h"]
    grad = random(len(h), h.shape[1] // args["activation"].parts, dtype=h.dtype)
    return args | {"grad": grad.masked_fill(h[:, :1].isnan(), torch.nan), "regions": tuple(regions), "sums": sums}


def add_bias(
    sizes: Sequence[int] = SIZES, width: int = 160, dtype: torch.dtype = BF16, weights: str = "by slot"
) -> Arguments:
    out, groups = _grouped(sizes, width, dtype)
    bias = random(len(sizes), width, dtype=torch.float32)
    return {"out": out.nan_to_num(), "bias": bias, "weights": _row_weights(groups, weights), "groups": groups}


def bias_gradients(weights: str = "by slot", **options: Any) -> Arguments:
    args = quantize_tokens(**options)
    dy, groups = args["x"], args["groups"]
    bias, row_weights = (
        random(groups.num_groups, dy.values.shape[1], dtype=torch.float32),
        _row_weights(groups, weights),
    )
    dweights = (
        None if weights == "ones" else reference_layer.by_slot(random(groups.rows, 9).float(), row_weights, groups)
    )
    return {"dy": dy, "bias": bias, "weights": row_weights, "groups": groups, "dweights": dweights}


def update_tiles(
    stored: torch.dtype = torch.uint8,
    shape: tuple[int, int, int] = (2, 150, 144),
    dtype: torch.dtype = BF16,
    scales: torch.dtype = torch.uint8,
    momentum: bool = True,
) -> Arguments:
    """Its first tile's gradient is not finite, and the first tile of its last matrix has none."""
    grad, grid = random(*shape, dtype=dtype), (shape[0], ceil_div(shape[1], TILE), ceil_div(shape[2], TILE))
    grad[-1, :TILE, :TILE], grad[0, 0, 0] = 0.0, torch.inf
    weights: list[Any] = [random(1, *shape, dtype=torch.float32)[0].to(stored), None, None, None]
    if stored == torch.uint8:
        powers = _integers(5, *grid) + 118
        weights[:2] = (
            (_integers(125, *shape) + 1 + 128 * _integers(2, *shape)).byte(),
            _integers(256, *shape).to(torch.int8),
        )
        weights[2] = powers.byte() if scales == torch.uint8 else (powers - 126.7).exp2().float()
    elif momentum:
        weights[3] = random(2, *shape, dtype=torch.float32)[1].to(stored)
    moments, steps = _integers(97, *grid, 2 * TILE).float(), _integers(9, *grid).int()
    state = moments, steps, _integers(1 << 31, *grid).int(), torch.zeros(1, dtype=torch.int64)
    return {"grad": grad, "shape": shape, "out": Trained(*weights, *state), "rates": Rates(0.2, 0.1, 0.8, 0.9)}  # type: ignore[call-arg]


def _both_modes(problem: Callable[..., Arguments]) -> list[Callable[[], Arguments]]:
    return [problem, partial(problem, STRICT)]


# What the first-use check and `moe-mx doctor` run. Each costs a compilation, so they are few.
SAMPLES: dict[str, list[Callable[[], Arguments]]] = {
    "plan_groups": [plan_groups],
    "quantize": [quantize, partial(quantize, format="e5m2"), partial(quantize, format="e2m1")],
    "dequantize": [dequantize, partial(dequantize, format="e2m1")],
    "quantize_weights": [quantize_weights, partial(quantize_weights, region=Region.BLOCK)],
    "quantize_tokens": _both_modes(quantize_tokens),
    "to_blocked": [to_blocked],
    "to_blocked_groups": [to_blocked_groups, partial(to_blocked_groups, 1)],
    "grouped_gemm": _both_modes(grouped_gemm),
    "weights_gemm": [
        weights_gemm,
        partial(weights_gemm, scales=torch.float32, transposed=True),
        partial(weights_gemm, scales=torch.uint8, transposed=True),
        partial(weights_gemm, packed=True),
    ],
    "widen": [widen],
    "to_rank": [to_rank, partial(to_rank, Region.BLOCK)],
    "from_rank": [from_rank],
    "rank_wgrad": [rank_wgrad, partial(rank_wgrad, Region.BLOCK)],
    "grouped_wgrad": _both_modes(grouped_wgrad),
    "unquantized_wgrad": [unquantized_wgrad],
    "group_sums": [group_sums],
    "scaled_mm": [
        scaled_mm,
        partial(scaled_mm, formats=("e4m3", "e2m1")),
        partial(scaled_mm, BLOCK_SCALES),
        partial(scaled_mm, TENSOR_SCALES),
        partial(scaled_mm, NO_SCALES, ("bf16", "bf16")),
    ],
    "route": [route],
    "combine": [combine],
    "cast_weights": [cast_weights],
    "activate": [activate, partial(activate, Region.BLOCK, CLAMPED)],
    "activated_gemm": [activated_gemm],
    "activate_backward": [
        activate_backward,
        partial(activate_backward, (Region.BLOCK, *STRICT), sums=True, activation=CLAMPED),
    ],
    "add_bias": [add_bias],
    "bias_gradients": [partial(bias_gradients, gather=True)],
    "update_tiles": [update_tiles, partial(update_tiles, BF16)],
}
