"""The low-rank path of a projection. With t = x a^T for each expert:

    y += t b^T        dt = dy b        dx += dt a        da = dt^T x        db = dy^T t

x and dy are rowwise operands in the fused MLP, and floats on the generic route. Backward computes t again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.formats.weight import LowRank
from moe_mx.kernels import ops
from moe_mx.kernels.operands import Groups, Operand
from moe_mx.library import define, operator

Wide = Operand | Tensor | None


def forward(x: Wide, factors: LowRank, groups: Groups, base: Tensor, dtype: torch.dtype, backend: str) -> Tensor:
    """base + t b^T, in base's own memory if it has this dtype.

    base is float32: rounded to a shorter float first, it would round a small update back to itself.
    """
    assert x is not None
    y = base if dtype == base.dtype else base.new_empty(base.shape, dtype=dtype)
    ops.from_rank(ops.to_rank(x, factors.a, groups, backend), factors.b.mT, groups, base, y, backend)
    return y


def backward(
    dy: Wide, x: Wide, factors: LowRank, groups: Groups, dx: Tensor | None, backend: str
) -> tuple[Tensor | None, Tensor | None]:
    """Adds to dx if it is given, and returns da and db if x is."""
    assert dy is not None
    a, b = factors
    dt = ops.to_rank(dy, b.mT, groups, backend)
    if dx is not None:
        ops.from_rank(dt, a, groups, dx, dx, backend)
    if x is None:
        return None, None
    db = ops.rank_wgrad(ops.to_rank(x, a, groups, backend), dy, b.shape[1], groups, backend)
    return ops.rank_wgrad(dt, x, a.shape[2], groups, backend), db.mT


def empty_gradients(factors: LowRank | None) -> list[Tensor | None]:
    """For a fake operator."""
    if factors is None:
        return [None, None]
    return [factors.a.new_empty(factors.a.shape), factors.b.new_empty(factors.b.mT.shape).mT]


def flops_a_row(factors: LowRank | None) -> int:
    """Of forward. dgrad has as many, and so have the factors' gradients."""
    return 0 if factors is None else 2 * factors.a.shape[1] * (factors.a.shape[2] + factors.b.shape[1])


def _add(y: Tensor, x: Tensor, a: Tensor, b: Tensor, offs: Tensor, backend: str) -> Tensor:
    y = y.clone(memory_format=torch.contiguous_format)
    return forward(x, LowRank(a, b), ops.plan_groups(offs.contiguous(), len(x), backend), y, y.dtype, backend)


def _add_fake(y: Tensor, *_: Any) -> Tensor:
    return y.new_empty(y.shape)


def _add_backward(
    dy: Tensor, x: Tensor, a: Tensor, b: Tensor, offs: Tensor, want_dx: bool, backend: str
) -> Sequence[Tensor | None]:
    dx, groups = x.new_zeros(x.shape) if want_dx else None, ops.plan_groups(offs.contiguous(), len(x), backend)
    return dx, *backward(dy, x, LowRank(a, b), groups, dx, backend)


def _add_backward_fake(dy: Tensor, x: Tensor, a: Tensor, b: Tensor, _: Tensor, want_dx: bool, __: str) -> Any:
    return x.new_empty(x.shape) if want_dx else None, *empty_gradients(LowRank(a, b))


add_op = define("_add_low_rank", _add, _add_fake)
add_backward_op = operator(
    "_add_low_rank_backward(Tensor dy, Tensor x, Tensor a, Tensor b, Tensor offs, bool want_dx, str backend)",
    3,
    _add_backward,
    _add_backward_fake,
)


class AddLowRank(torch.autograd.Function):
    """y + (x a^T) b^T, for rows that are grouped by `offs`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, a: Tensor, b: Tensor, offs: Tensor, backend: str) -> Tensor:
        ctx.save_for_backward(x, a, b, offs)
        ctx.backend = backend
        return add_op(y, x, a, b, offs, backend)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        checks.refuse_double_backward()
        return dy, *add_backward_op(dy, *ctx.saved_tensors, ctx.needs_input_grad[1], ctx.backend), None, None
