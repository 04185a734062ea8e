"""One grouped projection as an autograd node: y = x w^T + bias, with each group of rows under its own expert."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Config, Settings, encode, resolve
from moe_mx.formats.weight import Weight
from moe_mx.functional import engine, probe, products
from moe_mx.kernels import ops
from moe_mx.kernels.operands import TILE, Operand, Region, Tokens, max_chunks
from moe_mx.kernels.plans import planned
from moe_mx.library import define, direct, some_of


@planned
def _run_forward(x: Tokens, w: Weight, offs: Tensor, dtype: torch.dtype, keep_x: bool, s: Settings) -> list[Tensor]:
    groups = ops.plan_groups(offs, len(x.values), s.backend)
    # Codes pass through the quantizer to reach the grouped layout. Under rceil that changes no value.
    rounding = s.rounding if x.scales is None else "rceil"
    rowwise, colwise = ops.quantize_tokens(x, groups, s.row, s.tile if keep_x else None, rounding, s.backend)
    y = products.forward(rowwise, w, w.bias, groups, dtype, s)
    if probe.observer:
        probe.observer.forward(x, w, groups, s)
    return [y] if colwise is None else [y, colwise.codes, colwise.scales]


@planned
def _run_backward(
    dy: Tensor, x: Sequence[Tensor], w: Weight, offs: Tensor, wanted: Sequence[bool], dx_dtype: torch.dtype, s: Settings
) -> Sequence[Tensor | None]:
    want_dx, want_dw, want_dbias = wanted
    groups, quantized_wgrad = ops.plan_groups(offs, len(dy), s.backend), want_dw and not s.high_wgrad
    rowwise = colwise = dw = None
    if want_dx or quantized_wgrad:
        regions = s.row if want_dx else None, s.row if quantized_wgrad else None
        rowwise, colwise = ops.quantize_tokens(Tokens(dy), groups, *regions, s.rounding, s.backend)
    dx = products.dgrad(rowwise, w, groups, dx_dtype, s) if want_dx else None
    del rowwise
    if quantized_wgrad:
        dw = products.wgrad(colwise, Operand(x[0].contiguous(), x[1].contiguous(), s.tile), w, groups, s)
    elif want_dw:
        dw = products.wgrad(dy, x[0], w, groups, s)
    dbias = ops.group_sums(dy, groups, s.backend) if want_dbias else None
    if probe.observer:
        probe.observer.backward(Tokens(dy), w, groups, s, want_dx, quantized_wgrad)
    return dx, dw, dbias


def _forward(
    x: Tensor,
    x_scales: Tensor | None,
    w: Sequence[Tensor | None],
    format: str,
    offs: Tensor,
    dtype: torch.dtype,
    keep_x: bool,
    config: str,
) -> list[Tensor]:
    """Returns y and, if `keep_x`, the codes and scales of x for wgrad. x is floats, or codes with scales."""
    s = resolve(config, x.device)
    checks.check_offset_values(offs, len(x))
    tokens = Tokens(x, None if x_scales is None else x_scales.contiguous())
    return _run_forward(tokens, Weight.of(w, format).oriented(False, s), offs.contiguous(), dtype, keep_x, s)


def _forward_fake(
    x: Tensor, x_scales: Tensor | None, w: Sequence[Tensor | None], format: str, *rest: Any
) -> list[Tensor]:
    _, dtype, keep_x, _ = rest
    experts, out, _ = Weight.of(w, format).shape
    y = x.new_empty((x.shape[0], out), dtype=dtype)
    if not keep_x:
        return [y]
    return [y, *Operand.empty(max_chunks(x.shape[0], experts), x.shape[1], TILE, Region.BLOCK, x.device)[:2]]


def _backward(
    dy: Tensor,
    x: Sequence[Tensor],
    w: Sequence[Tensor | None],
    format: str,
    offs: Tensor,
    main_grad: Tensor | None,
    wanted: Sequence[bool],
    dx_dtype: torch.dtype,
    config: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dx, dw and dbias. For wgrad, x is codes and scales, or floats."""
    s, weight = resolve(config, dy.device), Weight.of(w, format, main_grad)
    wanted = wanted[0], wanted[1] and not engine.left_out(weight), wanted[2]
    weight = weight.oriented(True, s) if wanted[0] else weight
    return some_of(_run_backward(dy, x, weight, offs.contiguous(), wanted, dx_dtype, s))


def _backward_fake(
    dy: Tensor, x: Sequence[Tensor], w: Sequence[Tensor | None], format: str, *rest: Any
) -> tuple[Tensor, ...]:
    _, main_grad, wanted, dx_dtype, _ = rest
    weight = Weight.of(w, format, main_grad)
    dx = dy.new_empty((dy.shape[0], weight.shape[2]), dtype=dx_dtype) if wanted[0] else None
    return some_of([dx, *engine.empty_gradients(weight, *wanted[1:])])


def _forward_flops(x: Tensor, _: Any, w: Sequence[Tensor | None], format: str, *__: Any) -> int:
    return x.shape[0] * engine.flops_a_row(Weight.of(w, format))


def _backward_flops(*args: Any) -> int:
    dy, x, w, format, _, _, wanted, *_ = args
    return _forward_flops(dy, x, w, format) * (wanted[0] + wanted[1])


forward_op = direct(define("_project", _forward, _forward_fake, flops=_forward_flops), _forward)
backward_op = direct(
    define("_project_backward", _backward, _backward_fake, mutates=("main_grad",), flops=_backward_flops), _backward
)


class Call(NamedTuple):
    """The arguments of `GroupedMM` that get no gradient."""

    x_scales: Tensor | None
    x_floats: Tensor | None  # for wgrad="high"
    w: Weight  # its `rest`
    offs: Tensor
    dtype: torch.dtype
    keep_x: bool
    config: str


class GroupedMM(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, master: Tensor | None, bias: Tensor | None, call: Call) -> Tensor:
        w = call.w.having(master, bias)
        y, *kept = forward_op(x, call.x_scales, w.tensors(), w.format, call.offs, call.dtype, call.keep_x, call.config)
        ctx.save_for_backward(call.offs, *w.tensors(bias=False), *(kept if call.x_floats is None else [call.x_floats]))
        # Every micro-batch writes to main_grad, so it must escape the version check on saved tensors.
        ctx.main_grad, ctx.format, ctx.x_dtype, ctx.config = w.main_grad, w.format, x.dtype, call.config
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        offs, *saved = ctx.saved_tensors
        w, x, wanted, total = saved[:4], saved[4:], engine.wanted(ctx)[:3], engine.accumulator(ctx.main_grad)
        dx, dw, dbias = backward_op(dy, x, w, ctx.format, offs, total, wanted, ctx.x_dtype, ctx.config)
        dw = engine.weight_gradient(ctx, 1, dw, w[0], ctx.main_grad, total) if wanted[1] else None
        return dx if wanted[0] else None, dw, dbias if wanted[2] else None, None


def project(
    x: Tokens, w: Weight, offs: Tensor, dtype: torch.dtype, config: Config, floats: Tensor | None = None
) -> Tensor:
    """The arguments have been checked. `floats` are x as an unquantized wgrad is to see it, by default its values."""
    trained = w.master is not None and w.master.requires_grad and torch.is_grad_enabled()
    high = trained and config.wgrad == "high"
    kept = (x.values if floats is None else floats).detach() if high else None
    call = Call(x.scales, kept, w.rest(), offs, dtype, trained and not high, encode(config))
    return GroupedMM.apply(x.values, w.master, w.bias, call)
