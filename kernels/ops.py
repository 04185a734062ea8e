"""One function for each operation. Its docstring is the contract of every kernel registered under its name.

A kernel takes the same arguments, less `backend`. Glue kernels of the layer take `backend` too, to pass it on.
No kernel reads a GPU tensor on the host. Callers have checked shapes, dtypes and devices.
"""

import torch
from torch import Tensor

from moe_mx.kernels import costs, matrices
from moe_mx.kernels.activations import SWIGLU, Activation
from moe_mx.kernels.matrices import Matrix
from moe_mx.kernels.operands import (
    TILE,
    ActivationGradients,
    Groups,
    Operand,
    Region,
    Routing,
    RowWeights,
    StoredWeights,
    Tokens,
)
from moe_mx.kernels.registry import MXFP4, SHARED, Request, arch_of, dispatch
from moe_mx.kernels.updates import Rates, Trained

FORMAT_OF = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
WIDTH_OF_8 = "a width that is a multiple of 8"
ALIGNED_ROWS = "a width that is a multiple of 8, from addresses that are multiples of 16"
RCEIL_OR_FLOOR = "rceil or floor scales"
PLAIN_BF16 = "a bf16 result 16n wide, without bias, of at most 1024 groups and at least as many rows"
POWERS_OF_TWO = "weights' scales that are powers of two"
FLOAT_SCALES = "weights' scales in float32"
SWIGLU_IN_TILES = "plain SwiGLU on 16-bit halves whose width is a multiple of 128, with a scale for each row"
TRAITS: tuple[str, ...] = (SHARED, WIDTH_OF_8, RCEIL_OR_FLOOR, PLAIN_BF16, POWERS_OF_TWO, FLOAT_SCALES, SWIGLU_IN_TILES)
TRAITS += (MXFP4, ALIGNED_ROWS, *costs.TRAITS, *matrices.TRAITS)


def _request(op: str, on: Tensor, backend: str, *formats: str, traits: tuple[str, ...] = ()) -> Request:
    return Request(op, arch_of(on.device), backend, formats, traits)


def _product(op: str, a: Operand, b: Operand, backend: str, *traits: str) -> Request:
    shared = a.region is not Region.BLOCK and b.region is Region.TILE
    return _request(op, a.codes, backend, "e4m3", traits=(SHARED, *traits) if shared else traits)


def _on_weights(op: str, a: Operand, w: StoredWeights, groups: Groups, out: Tensor, backend: str) -> Request:
    kind = FLOAT_SCALES if w.scales is not None and w.scales.dtype == torch.float32 else POWERS_OF_TWO
    traits = (MXFP4 if w.packed else kind, *[SHARED] * (a.region is not Region.BLOCK), *costs.traits_of(w, groups, out))
    return _request(op, out, backend, "e2m1" if w.packed else FORMAT_OF.get(w.values.dtype, "e4m3"), traits=traits)


def _activation(op: str, h: Tensor, activation: Activation, backend: str) -> Request:
    traits = () if h.shape[1] % (8 * activation.parts) else (WIDTH_OF_8,)
    return _request(op, h, backend, FORMAT_OF[h.dtype], traits=traits)


def plan_groups(offs: Tensor, rows: int, backend: str) -> Groups:
    """offs: int32 [E], contiguous, the end row of each group. rows: `Counted` if they are a pass's own tokens."""
    return dispatch(_request("plan_groups", offs, backend), offs, rows)


def quantize(
    x: Tensor, region: Region, rounding: str, backend: str, format: str = "e4m3", ties: str = "even"
) -> tuple[Tensor, Tensor]:
    """x: [batch, rows, depth], any strides. Returns contiguous uint8 codes and scales [batch, rows, blocks].

    Here and in every quantizer, all codes under scale 255 are 0x7F, or 0 in e2m1, which has no NaN.
    e2m1 packs two codes a byte, the first in the low half. A kernel gets `format` and `ties` only if it is not e4m3.
    """
    traits = (RCEIL_OR_FLOOR,) if rounding in ("rceil", "floor") else ()
    element = () if format == "e4m3" else (format, ties)
    return dispatch(_request("quantize", x, backend, format, traits=traits), x, region, rounding, *element)


def dequantize(codes: Tensor, scales: Tensor, depth: int, format: str, dtype: torch.dtype, backend: str) -> Tensor:
    """The inverse of `quantize`, from codes and scales of any strides. Returns [batch, rows, depth], contiguous."""
    return dispatch(_request("dequantize", codes, backend, format), codes, scales, depth, format, dtype)


def quantize_weights(w: Tensor, region: Region, rounding: str, backend: str) -> Operand:
    """w: [E, rows, depth], any strides. Pass `w.mT` for the other orientation."""
    return dispatch(_request("quantize_weights", w, backend, "e4m3"), w, region, rounding)


def quantize_tokens(
    x: Tokens, groups: Groups, rowwise: Region | None, colwise: Region | None, rounding: str, backend: str
) -> tuple[Operand | None, Operand | None]:
    """The rowwise and the colwise operand, each if its region is given. Rows of no group are never read."""
    return dispatch(_request("quantize_tokens", x.values, backend, "e4m3"), x, groups, rowwise, colwise, rounding)


def to_blocked(scales: Tensor, backend: str) -> Tensor:
    """scales: uint8 [batch, rows, cols], any strides. Returns [batch, rows up to 128, cols up to 4]."""
    return dispatch(_request("to_blocked", scales, backend), scales)


def to_blocked_groups(scales: Tensor, groups: Groups, dim: int, backend: str) -> Tensor:
    """scales: uint8 [rows, cols], any strides, grouped along `dim`. Lays each group out on its own, one after another.

    Returns [rows + 128 E, cols up to 4] for dim 0 and [rows up to 128, cols + 4 E] for dim 1.
    What no group takes is 0, or 255 if `groups.fill` is NaN.
    """
    return dispatch(_request("to_blocked_groups", scales, backend), scales, groups, dim)


def grouped_gemm(a: Operand, b: Operand, groups: Groups, bias: Tensor | None, out: Tensor, backend: str) -> None:
    """Forward and dgrad: out[rows of e] = a[rows of e] @ b[e].T + bias[e]. Other rows get `groups.fill`.

    a: rowwise tokens; b: weights; bias: float32 [E, N], contiguous; out: [rows, N], contiguous.
    A kernel may point `out` at other memory, so read the result from `out` itself.
    """
    plain = out.dtype == torch.bfloat16 and bias is None and out.shape[1] % 16 == 0 and a.codes.numel() * out.numel()
    plain = plain and groups.num_groups <= min(1024, groups.rows)
    dispatch(_product("grouped_gemm", a, b, backend, *[PLAIN_BF16] * bool(plain)), a, b, groups, bias, out)


def weights_gemm(
    a: Operand, w: StoredWeights, rounding: str, groups: Groups, bias: Tensor | None, out: Tensor, backend: str
) -> None:
    """`grouped_gemm` with weights as they are stored. Codes are multiplied as they are.

    Floats are quantized as `quantize_weights` would: by blocks if `a` is, and else by tiles.
    """
    dispatch(_on_weights("weights_gemm", a, w, groups, out, backend), a, w, rounding, groups, bias, out, backend)


def activated_gemm(
    a: Operand,
    w: StoredWeights,
    rounding: str,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    activation: Activation,
    weights: RowWeights,
    backend: str,
) -> Operand:
    """`weights_gemm`, and then `activate` of its `out`, in a's region."""
    request = _on_weights("activated_gemm", a, w, groups, out, backend)
    in_tiles = a.region is Region.ROW and out.element_size() == 2 and out.shape[1] % (2 * TILE) == 0
    holds = {
        SWIGLU_IN_TILES: activation == SWIGLU and in_tiles,
        costs.LONG_TILES: costs.hides_activation(w, request.traits),
    }
    request = request._replace(traits=(*request.traits, *(trait for trait, true in holds.items() if true)))
    return dispatch(request, a, w, rounding, groups, bias, out, activation, weights, backend)


def widen(codes: Tensor, scales: Tensor, groups: Groups, out: StoredWeights, backend: str) -> None:
    """Writes MXFP4 weights as e4m3 with one scale a tile. It leaves `out` alone for groups that have no rows.

    codes: [E, rows, bytes], contiguous, as are scales and out. A tile's scale is its blocks' largest, less
    `WIDENED_SHIFT`. Blocks within `WIDENED_RANGE` of that largest are exact, and the others round to nearest.
    """
    dispatch(_request("widen", codes, backend), codes, scales, groups, out)


def to_rank(x: Operand | Tensor, factor: Tensor, groups: Groups, backend: str) -> Tensor:
    """x[rows of e] @ factor[e].T, by chunks: [chunks, 128, rank] in the factor's dtype, zero where a chunk has no row.

    x: rowwise tokens, or floats [rows, width], first rounded to that dtype; factor: [E, rank, width]. Any strides.
    """
    return dispatch(_request("to_rank", factor, backend), x, factor, groups)


def from_rank(t: Tensor, factor: Tensor, groups: Groups, base: Tensor, out: Tensor, backend: str) -> None:
    """out[rows of e] = base[rows of e] + t[rows of e] @ factor[e], for a `t` from `to_rank`. Other rows are left alone.

    base, out: [rows, width], contiguous, of any float dtypes. They may be one tensor.
    """
    dispatch(_request("from_rank", out, backend), t, factor, groups, base, out)


def rank_wgrad(t: Tensor, x: Operand | Tensor, width: int, groups: Groups, backend: str) -> Tensor:
    """`groups.fill` + t[rows of e].T @ x[rows of e], for `to_rank`'s t and x. Returns [E, rank, width] in t's dtype."""
    return dispatch(_request("rank_wgrad", t, backend), t, x, width, groups)


def grouped_wgrad(a: Operand, b: Operand, groups: Groups, out: Tensor, accumulate: bool, backend: str) -> None:
    """out[e] = the sum over e's chunks c of a[c] @ b[c].T, or `groups.fill` if it has none.

    a, b: colwise tokens (dy and x); out: [E, a's width, b's width], any strides, added to if `accumulate`.
    """
    dispatch(_product("grouped_wgrad", a, b, backend), a, b, groups, out, accumulate)


def unquantized_wgrad(a: Tensor, b: Tensor, groups: Groups, out: Tensor, accumulate: bool, backend: str) -> None:
    """`grouped_wgrad` on floats [rows, width] of any strides: out[e] = a[rows of e].T @ b[rows of e]."""
    request = _request("unquantized_wgrad", a, backend, FORMAT_OF[a.dtype], FORMAT_OF[b.dtype])
    dispatch(request, a, b, groups, out, accumulate)


def group_sums(x: Tensor, groups: Groups, backend: str) -> Tensor:
    """x: [rows, N], any strides. Returns float32 [E, N]: `groups.fill` plus the sum of each group's rows."""
    return dispatch(_request("group_sums", x, backend), x, groups)


def scaled_mm(
    a: Matrix, b: Matrix, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype, backend: str
) -> Tensor:
    """alpha * (a @ b.T) + bias, summed in float32. Returns [a's rows, b's rows], contiguous, in `dtype`.

    a and b have rows, and the same kind of scales. alpha: a float32 scalar; bias: floats [b's rows], any stride.
    """
    request = _request("scaled_mm", a.data, backend, a.format, b.format, traits=matrices.traits_of(a, b))
    return dispatch(request, a, b, alpha, bias, dtype)


def route(expert_ids: Tensor, num_experts: int, backend: str) -> Routing:
    """expert_ids: int32 or int64 [tokens, k], contiguous."""
    return dispatch(_request("route", expert_ids, backend), expert_ids, num_experts)


def combine(x: Tensor, rows: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    """Sums each token's rows of x [tokens * k, width] in float32, in the order of `Routing.rows`.

    x is contiguous. An unused slot adds nothing and a bad one adds NaN.
    """
    return dispatch(_request("combine", x, backend), x, rows, dtype)


def cast_weights(x: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    """`x.to(dtype)` for contiguous routing weights or their gradient. Unlike torch's, it can be part of a plan."""
    return x if x.dtype == dtype else dispatch(_request("cast_weights", x, backend), x, dtype)


def activate(
    h: Tensor, activation: Activation, weights: RowWeights, groups: Groups, region: Region, rounding: str, backend: str
) -> Operand:
    """The rowwise operand of each row's weight times `activation(h)`, computed in float32 and rounded to h's dtype.

    h: [rows, I], or [rows, 2 I] if the activation is gated; contiguous.
    """
    request = _activation("activate", h, activation, backend)
    return dispatch(request, h, activation, weights, groups, region, rounding, backend)


def activate_backward(
    grad: Tensor,
    h: Tensor,
    activation: Activation,
    weights: RowWeights,
    groups: Groups,
    regions: tuple[Region | None, Region | None, Region | None],
    sums: bool,
    rounding: str,
    backend: str,
) -> ActivationGradients:
    """The derivative of `activate`, with dh rounded to h's dtype. grad: [rows, I], contiguous, in h's dtype.

    `regions` are those of the result's three operands, None for one not wanted, and `sums` says whether its sums are.
    The weight of a row of no group has gradient 0.
    """
    request = _activation("activate_backward", h, activation, backend)
    return dispatch(request, grad, h, activation, weights, groups, regions, sums, rounding, backend)


def add_bias(out: Tensor, bias: Tensor, weights: RowWeights, groups: Groups, backend: str) -> None:
    """Adds to each row of `out` [rows, N] its weight times its group's bias, float32 [E, N]. Both are contiguous."""
    dispatch(_request("add_bias", out, backend), out, bias, weights, groups)


def bias_gradients(
    dy: Tokens, bias: Tensor, weights: RowWeights, groups: Groups, dweights: Tensor | None, backend: str
) -> tuple[Tensor, Tensor | None]:
    """The derivative of `add_bias`, in float32: the bias's gradient, and the weights' plus `dweights`, if given."""
    return dispatch(_request("bias_gradients", dy.values, backend), dy, bias, weights, groups, dweights, backend)


def update_tiles(grad: Tensor, shape: tuple[int, int, int], out: Trained, rates: Rates, backend: str) -> None:
    """One step of Adafactor in each 128 x 128 tile of matrices of this shape. grad is contiguous.

    With R and C the new `moments` and t the new `steps`, u = grad * sqrt(sum(R) * (1 - beta^t) / (R C)), scaled down to
    an RMS of 1 if it is above. A `velocity` v becomes momentum * v + (1 - momentum) * u, and u then is
    v / (1 - momentum^t). w -= lr * (u + weight_decay * w), rounded up or down by the hash of `seeds` and t that the
    reference has, as is a bfloat16 v. Codes take the least power of two times their old scale that holds their tile.
    A tile whose gradient is zero or not finite keeps its weights and its state.
    """
    askew = any(x.data_ptr() % 16 for x in (grad, out.weights, out.remainder, out.velocity) if x is not None)
    traits = () if shape[2] % 8 or askew else (ALIGNED_ROWS,)
    dispatch(_request("update_tiles", grad, backend, traits=traits), grad, shape, out, rates)
