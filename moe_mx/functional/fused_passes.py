"""The fused expert MLP's two passes, each as a replay of its launch plan and as an operator.

Both take their tensors in one flat sequence, as that is what the host can describe fastest:

    given:  x, the routing weights, up's `tensors`, down's `tensors`, index
    saved:  x, the routing weights in float32, up's `tensors`, down's `tensors`, h in one or two parts, routing

`index` is expert ids [tokens, k], or for rows that are sorted already, the groups' offsets [E]. `routing` is the four
tensors of a `Routing`, or those offsets alone.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Settings, resolve
from moe_mx.formats import reuse
from moe_mx.formats.weight import Weight
from moe_mx.functional import engine, low_rank, passes
from moe_mx.functional.passes import Rows, Wanted
from moe_mx.kernels import activations, ops, plans
from moe_mx.kernels.operands import BLOCK, Operand, Routing, RowWeights, Tokens, ceil_div
from moe_mx.library import define, some_of

Tensors = Sequence[Any]  # each a tensor or None
Kept = tuple[Operand | None, Operand | None]
NONE_KEPT = None, None


class How(NamedTuple):
    """All but the tensors."""

    down_start: int  # where down's tensors lie in the sequence
    down_end: int
    up_format: str
    down_format: str
    activation: str
    dtype: torch.dtype
    config: str

    def weights(self, tensors: Tensors, main_grads: Tensors = NONE_KEPT) -> tuple[Weight, Weight]:
        up = Weight.of(tensors[2 : self.down_start], self.up_format, main_grads[0])
        return up, Weight.of(tensors[self.down_start : self.down_end], self.down_format, main_grads[1])


def _rows(routing: Sequence[Tensor], weights: Tensor | None, count: int) -> Rows:
    return Rows(routing[0], count, RowWeights(weights)) if len(routing) == 1 else Rows.of(Routing(*routing), weights)


def _kept(tensors: Tensors, how: How, transposed: bool, of_up: bool, s: Settings) -> Kept:
    """The only part of a pass that may differ between two calls with one signature."""
    if s.weights == "e4m3" and not reuse.is_open():
        return NONE_KEPT
    up, down = how.weights(tensors)
    return up.kept(transposed, s) if of_up else None, down.kept(transposed, s)


def _run_forward(given: Tensors, kept: Kept, how: How, training: bool, s: Settings) -> list[Tensor]:
    x, index = given[0], ops.cast(given[-1], given[-1].dtype, s.backend)
    weights = None if given[1] is None else ops.cast(given[1], torch.float32, s.backend)
    up, down = (w.ready(operand, False, s) for w, operand in zip(how.weights(given), kept, strict=True))
    routing = ops.route(index, up.shape[0], s.backend) if index.ndim == 2 else ()
    rows, activation = _rows(routing or [index], weights, len(x)), activations.decode(how.activation)
    y, h = passes.forward(Tokens(x), rows, up, down, activation, how.dtype, s)
    if not training:
        return [y]
    return [y, *([weights] if weights is not None and casts(given[1]) else ()), *passes.pack(h, s), *routing]


def _run_backward(
    dy: Tensor,
    saved: Tensors,
    main_grads: Tensors,
    kept: Kept,
    how: How,
    wanted: Sequence[bool],
    dtypes: tuple[torch.dtype, torch.dtype],
    s: Settings,
) -> Sequence[Tensor | None]:
    (x, weights), (up, down), want = saved[:2], how.weights(saved, main_grads), Wanted(*wanted)
    up, down = up.ready(kept[0], True, s) if want.x else up, down.ready(kept[1], True, s)
    first_of_routing = how.down_end + 1 + s.saves_codes
    h = passes.unpack(saved[how.down_end : first_of_routing], how.dtype, s)
    # A saved-tensor hook may hand a tensor back in another layout.
    routing = [ops.cast(part, part.dtype, s.backend) for part in saved[first_of_routing:]]
    rows = _rows(routing, None if weights is None else ops.cast(weights, torch.float32, s.backend), len(dy))
    inputs, activation = (Tokens(dy), None if x is None else Tokens(x), h), activations.decode(how.activation)
    dx, dweights, *rest = passes.backward(*inputs, rows, up, down, activation, want, dtypes[0], s)
    return dx, None if dweights is None else ops.cast(dweights.view(weights.shape), dtypes[1], s.backend), *rest


def casts(weights: Tensor | None) -> bool:
    """Whether forward makes a float32 copy of the routing weights."""
    return weights is not None and weights.dtype != torch.float32


def forward(given: Tensors, signature: plans.Signature | None, how: How, training: bool) -> Sequence[Any]:
    """Returns y, and in training what it made for backward: any copy of the routing weights, h, and any `Routing`."""
    x, index = given[0], given[-1]
    if x.is_cpu and index.ndim == 2:
        checks.check_expert_ids(index, how.weights(given)[0].shape[0])
    elif x.is_cpu:
        checks.check_offset_values(index, len(x))
    s = resolve(how.config, x.device)
    kept = _kept(given, how, False, True, s)
    return plans.replay(signature, kept, (_run_forward, how, training), given, kept, how, training, s)


def backward(
    dy: Tensor,
    saved: Tensors,
    main_grads: Tensors,
    signature: plans.Signature | None,
    how: How,
    wanted: tuple[bool, ...],
    dtypes: tuple[torch.dtype, torch.dtype],
) -> Sequence[Any]:
    """Returns the `Gradients`. `dtypes` are those of x and of the routing weights."""
    s = resolve(how.config, dy.device)
    kept, key = _kept(saved, how, True, wanted[0], s), (_run_backward, how, wanted, dtypes)
    return plans.replay(signature, kept, key, dy, saved, main_grads, kept, how, wanted, dtypes, s)


def _forward_operator(
    given: Sequence[Tensor | None],
    training: bool,
    down_start: int,
    down_end: int,
    up_format: str,
    down_format: str,
    activation: str,
    dtype: torch.dtype,
    config: str,
) -> list[Tensor]:
    how = How(down_start, down_end, up_format, down_format, activation, dtype, config)
    return list(forward(given, plans.signature_of(given), how, training))


def _row_count(given: Tensors) -> int:
    return given[-1].numel() if given[-1].ndim == 2 else given[0].shape[0]


def _forward_fake(given: Tensors, training: bool, *rest: Any) -> list[Tensor]:
    how, x, index, rows = How(*rest), given[0], given[-1], _row_count(given)
    y = x.new_empty(x.shape, dtype=how.dtype)
    if not training:
        return [y]
    experts, width, _ = how.weights(given)[0].shape
    weights = [x.new_empty(given[1].shape, dtype=torch.float32)] if casts(given[1]) else []
    routing = [(experts,), (rows,), (rows,), index.shape] if index.ndim == 2 else []
    h = empty_h(x, rows, width, how.dtype, how.config)
    return [y, *weights, *h, *(x.new_empty(shape, dtype=torch.int32) for shape in routing)]


def empty_h(like: Tensor, rows: int, width: int, dtype: torch.dtype, config: str) -> list[Tensor]:
    """For a fake operator: h as it is saved."""
    if resolve(config, torch.device("cpu")).saves_codes:
        return [like.new_empty((rows, columns), dtype=torch.uint8) for columns in (width, ceil_div(width, BLOCK))]
    return [like.new_empty((rows, width), dtype=dtype)]


def _backward_operator(
    dy: Tensor,
    saved: Sequence[Tensor | None],
    up_main_grad: Tensor | None,
    down_main_grad: Tensor | None,
    wanted: Sequence[bool],
    dx_dtype: torch.dtype,
    dweights_dtype: torch.dtype,
    down_start: int,
    down_end: int,
    up_format: str,
    down_format: str,
    activation: str,
    dtype: torch.dtype,
    config: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    how, want = How(down_start, down_end, up_format, down_format, activation, dtype, config), Wanted(*wanted)
    main_grads = up_main_grad, down_main_grad
    up, down = how.weights(saved, main_grads)
    want = want._replace(up=want.up and not engine.left_out(up), down=want.down and not engine.left_out(down))
    signature = plans.signature_of((dy, *saved, *main_grads))
    return some_of(backward(dy, saved, main_grads, signature, how, want, (dx_dtype, dweights_dtype)))


def _backward_fake(dy: Tensor, saved: Tensors, *rest: Any) -> tuple[Tensor, ...]:
    want, (dx_dtype, dweights_dtype) = Wanted(*rest[2]), rest[3:5]
    dx = dy.new_empty(dy.shape, dtype=dx_dtype) if want.x else None
    dweights = dy.new_empty(saved[1].shape, dtype=dweights_dtype) if want.weights else None
    return some_of([dx, dweights, *empty_gradients(*How(*rest[5:]).weights(saved, rest[:2]), want)])


def empty_gradients(up: Weight, down: Weight, want: Wanted) -> list[Tensor | None]:
    """For a fake operator: the `Gradients` of the experts."""
    return [
        *engine.empty_gradients(up, want.up, want.up_bias),
        *engine.empty_gradients(down, want.down, want.down_bias),
        *low_rank.empty_gradients(up.low_rank if want.up_factors else None),
        *low_rank.empty_gradients(down.low_rank if want.down_factors else None),
    ]


def _forward_flops(given: Tensors, _: bool, *rest: Any) -> int:
    both = How(*rest).weights(given)
    return _row_count(given) * sum(engine.flops_a_row(w) + low_rank.flops_a_row(w.low_rank) for w in both)


def _backward_flops(_: Tensor, saved: Tensors, *rest: Any) -> int:
    want, how = Wanted(*rest[2]), How(*rest[5:])
    up, down = how.weights(saved)
    of_up, of_down = (want.x + want.up) * engine.flops_a_row(up), (1 + want.down) * engine.flops_a_row(down)
    of_up += (want.x + want.up_factors) * low_rank.flops_a_row(up.low_rank)
    of_down += (1 + want.down_factors) * low_rank.flops_a_row(down.low_rank)
    return saved[how.down_end].shape[0] * (of_up + of_down)


forward_op = define("_expert_mlp", _forward_operator, _forward_fake, flops=_forward_flops)
backward_op = define(
    "_expert_mlp_backward",
    _backward_operator,
    _backward_fake,
    mutates=("up_main_grad", "down_main_grad"),
    flops=_backward_flops,
)
