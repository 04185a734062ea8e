"""One grouped projection as an autograd node: y = x w^T + bias, with each group of rows under its own expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Config, encode, resolve
from moe_mx.formats.weight import Slots, Weight, prepared
from moe_mx.functional import engine, probe, products
from moe_mx.kernels import ops
from moe_mx.kernels.operands import TILE, Counted, Operand, Region, Tokens, max_chunks
from moe_mx.kernels.plans import planned
from moe_mx.library import Tensors, operator, tensors_named


def _weight(slots: Tensors, format: str, transposed: bool, main_grad: Tensor | None = None) -> Weight:
    return Weight.of((slots[0].mT, *slots[1:]) if transposed else slots, format, main_grad)


def _forward_lengths(count: int, tensors: Tensors, *_: Any) -> tuple[Any, Any]:
    offs = tensors[2]
    return (count, count), (count, *(max_chunks(count, offs.shape[0]),) * 2)


@planned(_forward_lengths)
def _run_forward(
    tensors: Tensors, format: str, transposed: bool, dtype: torch.dtype, keep_x: bool, config: str
) -> Tensors:
    x, x_scales, offs, *slots = tensors
    w, tokens, s = _weight(slots, format, transposed), Tokens(x, x_scales), resolve(config, x.device)
    groups = ops.plan_groups(offs, Counted(len(x)), s.backend)
    # Codes pass through the quantizer to reach the grouped layout. Under rceil that changes no value.
    rounding = s.rounding if x_scales is None else "rceil"
    rowwise, colwise = ops.quantize_tokens(tokens, groups, s.row, s.tile if keep_x else None, rounding, s.backend)
    y = products.forward(rowwise, w, w.bias, groups, dtype, s)
    if probe.observer:
        probe.observer.forward(tokens, w, groups, s)
    return (y, None, None) if colwise is None else (y, colwise.codes, colwise.scales)


def _forward(x: Tensor, x_scales: Tensor | None, offs: Tensor, *rest: Any) -> Tensors:
    *slots, format, transposed, dtype, keep_x, config = rest
    checks.check_offset_values(offs, x.shape[0])
    w, format = prepared(slots, format, resolve(config, x.device), transposed)
    return _run_forward((x, _contiguous(x_scales), offs.contiguous(), *w), format, transposed, dtype, keep_x, config)


def _forward_fake(x: Tensor, _: Any, __: Any, *rest: Any) -> Tensors:
    *slots, format, transposed, dtype, keep_x, _ = rest
    experts, out, _ = _weight(slots, format, transposed).shape
    colwise = Operand.empty(max_chunks(x.shape[0], experts), x.shape[1], TILE, Region.BLOCK, x.device)
    return x.new_empty((x.shape[0], out), dtype=dtype), *(colwise[:2] if keep_x else (None, None))


def _forward_flops(x: Tensor, _: Any, __: Any, *rest: Any) -> int:
    *slots, format, transposed, _, _, _ = rest
    return x.shape[0] * engine.flops_a_row(_weight(slots, format, transposed))


def _backward_lengths(count: int, tensors: Tensors, *_: Any) -> tuple[Any, Any]:
    offs = tensors[4]
    return (count, count, *(max_chunks(count, offs.shape[0]),) * 2), (count,)


@planned(_backward_lengths)
def _run_backward(
    tensors: Tensors, format: str, transposed: bool, wanted: Sequence[bool], dx_dtype: torch.dtype, config: str
) -> Tensors:
    (dy, x, x_codes, x_scales, offs, *slots, main_grad), (want_dx, want_dw, want_dbias) = tensors, wanted
    w, s = _weight(slots, format, transposed, main_grad), resolve(config, dy.device)
    groups, quantized_wgrad = ops.plan_groups(offs, Counted(len(dy)), s.backend), want_dw and not s.high_wgrad
    rowwise = colwise = dw = None
    if want_dx or quantized_wgrad:
        regions = s.row if want_dx else None, s.row if quantized_wgrad else None
        rowwise, colwise = ops.quantize_tokens(Tokens(dy), groups, *regions, s.rounding, s.backend)
    dx = products.dgrad(rowwise, w, groups, dx_dtype, s) if want_dx else None
    del rowwise
    if quantized_wgrad:
        dw = products.wgrad(colwise, Operand(x_codes, x_scales, s.tile), w, groups, s)
    elif want_dw:
        dw = products.wgrad(dy, x, w, groups, s)
    dbias = ops.group_sums(dy, groups, s.backend) if want_dbias else None
    if probe.observer:
        probe.observer.backward(Tokens(dy), w, groups, s, want_dx, quantized_wgrad)
    return dx, dw.mT if transposed and dw is not None else dw, dbias


def _backward(dy: Tensor, x: Tensor | None, x_codes: Any, x_scales: Any, offs: Tensor, *rest: Any) -> Tensors:
    *slots, main_grad, format, transposed, (want_dx, want_dw, want_dbias), dx_dtype, config = rest
    want_dw = want_dw and (main_grad is None or not engine.left_out(_weight(slots, format, transposed, main_grad)))
    w, format = prepared(slots, format, resolve(config, dy.device), transposed) if want_dx else (slots, format)
    tensors = dy, x, _contiguous(x_codes), _contiguous(x_scales), offs.contiguous(), *w, main_grad
    return _run_backward(tensors, format, transposed, (want_dx, want_dw, want_dbias), dx_dtype, config)


def _backward_fake(dy: Tensor, *rest: Any) -> Tensors:
    *slots, main_grad, format, transposed, wanted, dx_dtype, _ = rest[4:]
    w = _weight(slots, format, transposed, main_grad)
    dx = dy.new_empty((dy.shape[0], w.shape[2]), dtype=dx_dtype) if wanted[0] else None
    dw, dbias = engine.empty_gradients(w, *wanted[1:])
    return dx, dw.mT if transposed and dw is not None else dw, dbias


def _backward_flops(dy: Tensor, *rest: Any) -> int:
    *slots, _, format, transposed, wanted, _, _ = rest[4:]
    return dy.shape[0] * engine.flops_a_row(_weight(slots, format, transposed)) * (wanted[0] + wanted[1])


def _contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.contiguous()


# x is floats, or codes with scales. Returns y and, if `keep_x`, the codes and scales of x for wgrad.
forward_op = operator(
    f"_project(Tensor x, Tensor? x_scales, Tensor offs, {tensors_named(Slots._fields)}, "
    "str format, bool transposed, ScalarType dtype, bool keep_x, str config)",
    3,
    _forward,
    _forward_fake,
    _forward_flops,
)
# wgrad reads x, or its codes and scales. Returns dx, dw and dbias.
backward_op = operator(
    "_project_backward(Tensor dy, Tensor? x, Tensor? x_codes, Tensor? x_scales, Tensor offs, "
    f"{tensors_named(Slots._fields)}, Tensor(a!)? main_grad, "
    "str format, bool transposed, bool[] wanted, ScalarType dx_dtype, str config)",
    3,
    _backward,
    _backward_fake,
    _backward_flops,
)


class Projection(NamedTuple):
    """The arguments of `GroupedMM` that get no gradient."""

    x_scales: Tensor | None
    x_floats: Tensor | None  # for wgrad="high"
    offs: Tensor
    format: str
    transposed: bool
    main_grad: Tensor | None
    dtype: torch.dtype
    keep_x: bool
    config: str


class GroupedMM(torch.autograd.Function):
    """Takes a `Projection`, x and the weight's `Slots`."""

    @staticmethod
    def forward(ctx: Any, p: Projection, x: Tensor, *slots: Any) -> Tensor:
        y, *colwise = forward_op(x, p.x_scales, p.offs, *slots, p.format, p.transposed, p.dtype, p.keep_x, p.config)
        ctx.save_for_backward(p.x_floats, *colwise, p.offs, *Slots(*slots).without_bias())
        # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
        ctx.main_grad, ctx.form, ctx.x_dtype, ctx.config = p.main_grad, (p.format, p.transposed), x.dtype, p.config
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        saved, wanted, total = ctx.saved_tensors, list(engine.wanted(ctx)[1:4]), engine.accumulator(ctx.main_grad)
        dx, dw, dbias = backward_op(dy, *saved, total, *ctx.form, wanted, ctx.x_dtype, ctx.config)
        if wanted[1] and ctx.main_grad is not None:
            dw = engine.after_accumulating(ctx, 2, Slots(*saved[4:]).master, ctx.main_grad, total)
        return None, dx, *Slots(dw, dbias)


def project(
    x: Tokens,
    w: Weight,
    offs: Tensor,
    dtype: torch.dtype,
    config: Config,
    floats: Tensor | None = None,
    transposed: bool = False,
) -> Tensor:
    """The arguments have been checked. `floats` are x as an unquantized wgrad is to see it, by default its values.

    transposed: w's master is [E, in, out]. That spares the host a view and its node of the graph.
    """
    trained = w.master is not None and w.master.requires_grad and torch.is_grad_enabled()
    high = trained and config.wgrad == "high"
    kept = (x.values if floats is None else floats).detach() if high else None
    p = Projection(x.scales, kept, offs, w.format, transposed, w.main_grad, dtype, trained and not high, encode(config))
    return GroupedMM.apply(p, x.values, *w.slots())
