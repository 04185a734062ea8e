"""`grouped_mm`: a grouped matrix product whose forward, dgrad and wgrad run in MXFP8."""

from typing import Any

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Config, config_or_default, encode, resolve
from moe_mx.formats.tensor import MXTensor
from moe_mx.functional import engine, prequantized, probe
from moe_mx.functional.products import empty_gradient, project, weight_gradient
from moe_mx.kernels import ops
from moe_mx.kernels.operands import TILE, Operand, Region, Tokens, max_chunks
from moe_mx.library import define

# An operator cannot return None, so an empty tensor stands for a result that is not wanted.


def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor | None,
    offs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    keep_x: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns y and, if `keep_x`, the codes and scales of x for wgrad. x and w are floats, or codes with scales."""
    s = resolve(config, x.device)
    checks.check_offset_values(offs, len(x))
    groups = ops.plan_groups(offs.contiguous(), len(x), s.backend)
    # Codes pass through the quantizer to reach the grouped layout. Under rceil that changes no value.
    tokens, rounding = (Tokens(x), s.rounding) if x_scales is None else (Tokens(x, x_scales.contiguous()), "rceil")
    rowwise, kept = ops.quantize_tokens(tokens, groups, s.row, s.tile if keep_x else None, rounding, s.backend)
    y = project(rowwise, w, groups, dtype, s, None if bias is None else bias.float().contiguous(), w_scales)
    if probe.observer and x_scales is None and w_scales is None:
        probe.observer.forward(tokens, w, groups, s)
    kept = kept or Operand.empty(0, x.shape[1], TILE, s.tile, x.device)
    return y, kept.codes, kept.scales


def _forward_fake(
    x: Tensor,
    x_scales: Tensor | None,
    w: Tensor,
    w_scales: Tensor | None,
    offs: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    keep_x: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor]:
    chunks = max_chunks(x.shape[0], w.shape[0]) if keep_x else 0
    kept = Operand.empty(chunks, x.shape[1], TILE, Region.BLOCK, x.device)
    return x.new_empty((x.shape[0], w.shape[2]), dtype=dtype), kept.codes, kept.scales


def _backward(
    dy: Tensor,
    x: Tensor | None,
    x_scales: Tensor | None,
    w: Tensor,
    offs: Tensor,
    main_grad: Tensor | None,
    dx_dtype: torch.dtype | None,
    want_dbias: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dx if its dtype is given, dw if x is (as codes with scales, or as floats), and dbias."""
    s = resolve(config, dy.device)
    groups = ops.plan_groups(offs.contiguous(), len(dy), s.backend)
    regions = (None if dx_dtype is None else s.row, None if x_scales is None else s.row)
    if probe.observer:
        probe.observer.backward(Tokens(dy), w, groups, s, dx_dtype is not None, x_scales is not None)
    rowwise = colwise = None
    if any(regions):
        rowwise, colwise = ops.quantize_tokens(Tokens(dy), groups, *regions, s.rounding, s.backend)
    dx = dy.new_empty(0) if dx_dtype is None else project(rowwise, w.mT, groups, dx_dtype, s)
    del rowwise
    if x is None:
        dw = w.new_empty(0)
    elif x_scales is None:
        dw = weight_gradient(x, dy, w, main_grad, groups, s)
    else:
        dw = weight_gradient(Operand(x, x_scales, s.tile), colwise, w, main_grad, groups, s)
    return dx, dw, ops.group_sums(dy, groups, s.backend) if want_dbias else dy.new_empty(0)


def _backward_fake(
    dy: Tensor,
    x: Tensor | None,
    x_scales: Tensor | None,
    w: Tensor,
    offs: Tensor,
    main_grad: Tensor | None,
    dx_dtype: torch.dtype | None,
    want_dbias: bool,
    config: str,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        dy.new_empty(0) if dx_dtype is None else dy.new_empty((dy.shape[0], w.shape[1]), dtype=dx_dtype),
        w.new_empty(0) if x is None or main_grad is not None else empty_gradient(w),
        dy.new_empty((w.shape[0], w.shape[2]), dtype=torch.float32) if want_dbias else dy.new_empty(0),
    )


forward_op = define("_grouped_mm", _forward, _forward_fake)
backward_op = define("_grouped_mm_backward", _backward, _backward_fake, mutates=("main_grad",))


def _gradients(ctx: Any, dy: Tensor, *saved: Tensor | None) -> tuple[Tensor | None, ...]:
    """Those of x, w and the bias. `saved` is x, x_scales, w and offs, as `_backward` takes them."""
    checks.refuse_double_backward()
    want_dx, want_dw, want_dbias = ctx.needs_input_grad[:3]
    dx_dtype = ctx.x_dtype if want_dx else None
    accumulated = engine.accumulator(ctx.main_grad)
    dx, dw, dbias = backward_op(dy, *saved, accumulated, dx_dtype, want_dbias, ctx.config)
    engine.settle(ctx.main_grad, accumulated)
    want_dw = want_dw and ctx.main_grad is None
    return dx if want_dx else None, dw if want_dw else None, dbias if want_dbias else None


class GroupedMM(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        offs: Tensor,
        main_grad: Tensor | None,
        dtype: torch.dtype,
        wgrad: str | None,
        config: str,
    ) -> Tensor:
        y, codes, scales = forward_op(x, None, w, None, offs, bias, dtype, wgrad == "mxfp8", config)
        if wgrad == "mxfp8":
            ctx.save_for_backward(codes, scales, w, offs)
        else:
            ctx.save_for_backward(x if wgrad == "high" else None, None, w, offs)
        # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
        ctx.main_grad, ctx.x_dtype, ctx.config = main_grad, x.dtype, config
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, dy, *ctx.saved_tensors), *[None] * 5


class PrequantizedMM(torch.autograd.Function):
    """x or w, or both, is an MXTensor, which gets no gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | MXTensor,
        w: Tensor | MXTensor,
        bias: Tensor | None,
        offs: Tensor,
        main_grad: Tensor | None,
        dtype: torch.dtype,
        wgrad: str | None,
        config: Config,
    ) -> Tensor:
        config = prequantized.config_for(x, w, config)
        parts = *prequantized.parts_of(x), *prequantized.parts_of(w, "tile" if config.scales == "shared" else None)
        ctx.main_grad, ctx.x_dtype, ctx.config = main_grad, x.dtype if isinstance(x, Tensor) else None, encode(config)
        y, codes, scales = forward_op(*parts, offs, bias, dtype, wgrad == "mxfp8", ctx.config)
        if isinstance(w, MXTensor):
            ctx.layout = w.dim, w.format, w.length
            ctx.save_for_backward(w.data.view(torch.uint8), w.scales.view(torch.uint8), offs)
        else:
            assert isinstance(x, MXTensor)
            ctx.layout = None
            kept = {"mxfp8": (codes, scales), None: (None, None)}.get(wgrad) or (prequantized.values_of(x), None)
            ctx.save_for_backward(*kept, w, offs)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.layout is None:
            return *_gradients(ctx, dy, *ctx.saved_tensors), *[None] * 5
        data, scales, offs = ctx.saved_tensors
        # dgrad needs blocks along N, so it quantizes the weights' values again.
        w = prequantized.values_of(MXTensor(data, scales, *ctx.layout))
        return *_gradients(ctx, dy, None, None, w, offs), *[None] * 5


def _like_values(name: str, x: Tensor | MXTensor, dim: int) -> Tensor:
    """A tensor to check in x's place."""
    if not isinstance(x, MXTensor):
        return x
    if x.dim != dim:
        raise ValueError(f"{name} has blocks along dim {x.dim}, but they must run along K, which is dim {dim}")
    return x.data.new_empty((), dtype=torch.bfloat16).expand(x.shape)


def grouped_mm(
    mat_a: Tensor | MXTensor,
    mat_b: Tensor | MXTensor,
    *,
    offs: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    config: Config | None = None,
    main_grad: Tensor | None = None,
) -> Tensor:
    """Multiplies each group of rows by its own matrix, like `torch.nn.functional.grouped_mm`.

    mat_a: [M, K]. mat_b: [E, K, N], in any memory layout. bias: [E, N].
    offs: int32 [E], the end row of each group. Groups may have any size, and rows past `offs[-1]` give zeros.
    main_grad: float32, in mat_b's shape. Backward adds the weight gradient to it and leaves `mat_b.grad` alone.
    Either matrix may be an `MXTensor` with blocks along K, which gets no gradient.

    Returns [M, N] in `out_dtype`: by default autocast's dtype, or the unquantized matrices', or else bfloat16.
    """
    config = config_or_default(config)
    given = mat_a, mat_b
    mat_a, mat_b = _like_values("mat_a", mat_a, -1), _like_values("mat_b", mat_b, -2)
    checks.check_tensor("mat_a", mat_a, {"M": None, "K": None})
    checks.check_tensor("mat_b", mat_b, {"E": None, "K": mat_a.shape[1], "N": None}, device=mat_a.device)
    experts, k, n = mat_b.shape
    checks.check_size("the number of rows in mat_a", mat_a.shape[0], 0, checks.MAX_ROWS)
    checks.check_size("the number of experts in mat_b", experts, 1, checks.MAX_EXPERTS)
    checks.check_size("K of mat_b", k, 0, checks.MAX_WIDTH)
    checks.check_size("N of mat_b", n, 0, checks.MAX_WIDTH)
    checks.check_tensor("offs", offs, {"E": experts}, (torch.int32,), mat_a.device)
    if bias is not None:
        checks.check_tensor("bias", bias, {"E": experts, "N": n}, device=mat_a.device)
    if main_grad is not None:
        checks.check_main_grad(main_grad, {"E": experts, "K": k, "N": n}, mat_a.device)
    a_is_mx, b_is_mx = (isinstance(x, MXTensor) for x in given)
    if b_is_mx and main_grad is not None:
        raise ValueError("main_grad is given, but mat_b is an MXTensor, which gets no gradient")
    others: dict[str, Tensor | None] = {} if a_is_mx or b_is_mx else {"mat_b": mat_b}
    dtype = checks.compute_dtype(mat_b if a_is_mx else mat_a, "mat_a", others)
    if out_dtype is not None:
        checks.check_dtype("out_dtype", out_dtype, checks.FLOATS)
    wgrad = config.wgrad if mat_b.requires_grad and torch.is_grad_enabled() else None
    if a_is_mx or b_is_mx:
        return PrequantizedMM.apply(*given, bias, offs, main_grad, out_dtype or dtype, wgrad, config)
    if wgrad == "high" and mat_a.dtype != dtype:
        mat_a = mat_a.to(dtype)
    return GroupedMM.apply(mat_a, mat_b, bias, offs, main_grad, out_dtype or dtype, wgrad, encode(config))
