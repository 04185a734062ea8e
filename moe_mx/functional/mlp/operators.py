"""The expert MLP's pair of operators. Each runs its pass on one batch, by a launch plan where it can."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx import checks
from moe_mx.config import Settings, resolve
from moe_mx.formats.weight import Slots, Weight, prepared
from moe_mx.functional import engine, low_rank
from moe_mx.functional.mlp import passes
from moe_mx.functional.mlp.passes import Rows, Wanted
from moe_mx.kernels import activations, ops
from moe_mx.kernels.operands import BLOCK, Routing, Tokens, ceil_div
from moe_mx.kernels.plans import planned
from moe_mx.library import Tensors, operator, tensors_named

SLOTS = len(Slots._fields)


class Spec(NamedTuple):
    """All but the tensors."""

    up_format: str
    down_format: str
    activation: str
    dtype: torch.dtype
    config: str

    def weights(self, slots: Tensors, main_grads: Tensors = (None, None)) -> tuple[Weight, Weight]:
        up, down = slots[:SLOTS], slots[SLOTS:]
        return Weight.of(up, self.up_format, main_grads[0]), Weight.of(down, self.down_format, main_grads[1])

    def prepared(self, slots: Tensors, s: Settings, of_up: bool = True) -> tuple["Spec", Tensors]:
        """With down `prepared` and, if it is to be multiplied, up."""
        up, up_format = prepared(slots[:SLOTS], self.up_format, s) if of_up else (slots[:SLOTS], self.up_format)
        down, down_format = prepared(slots[SLOTS:], self.down_format, s)
        return Spec(up_format, down_format, *self[2:]), (*up, *down)


class Kept(NamedTuple):
    """What backward takes of a batch. Forward makes the last six, but for the `offs` of sorted rows."""

    x: Tensor | None
    x_scales: Tensor | None
    weights: Tensor | None
    slots: Tensor | None  # these three are of a `Routing`
    tokens: Tensor | None
    places: Tensor | None
    h: Tensor
    h_scales: Tensor | None
    offs: Tensor


GIVEN = ("x", "x_scales", "weights", "ids", "offs")  # a `Batch`, as forward takes it
KEPT, SPEC = len(Kept._fields), len(Spec._fields)


def split(slots: Tensors) -> tuple[Slots, Slots]:
    """up's and down's."""
    return Slots(*slots[:SLOTS]), Slots(*slots[SLOTS:])


def _contiguous(tensors: Tensors) -> list[Any]:
    """A caller or a saved-tensor hook may hand a tensor over in any layout."""
    return [x if x is None else x.contiguous() for x in tensors]


def _forward_lengths(count: int, tensors: Tensors, spec: Spec, rows: int | None, _: bool) -> tuple[Any, Any]:
    ids = tensors[GIVEN.index("ids")]
    slots = count * (1 if ids is None else ids.shape[1])
    return (count,) * 4, (count, slots, slots, count, *(slots if rows is None else rows,) * 2)


@planned(_forward_lengths)
def _run_forward(tensors: Tensors, spec: Spec, rows: int | None, training: bool) -> Tensors:
    """rows: None if there is one for every slot."""
    x, x_scales, weights, ids, offs, *slots = tensors
    (up, down), s = spec.weights(slots), resolve(spec.config, x.device)
    routing = Routing(offs, None, None, None) if ids is None else ops.route(ids, up.shape[0], s.backend)  # type: ignore[arg-type]
    by_expert, activation = Rows.of(routing, weights, len(x), rows, s), activations.decode(spec.activation)
    y, h = passes.forward(Tokens(x, x_scales), by_expert, up, down, activation, spec.dtype, s)
    if not training:
        return y, *[None] * 6
    return y, *routing[1:], *passes.pack(h, s), None if ids is None else routing.offs


def _parsed_forward(args: Tensors) -> tuple[Tensors, int, bool, Spec]:
    """Forward's arguments after the batch."""
    *slots, rows, training = args[:-SPEC]
    return slots, rows, training, Spec(*args[-SPEC:])


def _forward(x: Tensor, x_scales: Any, weights: Any, ids: Any, offs: Any, *rest: Any) -> Tensors:
    slots, rows, training, spec = _parsed_forward(rest)
    spec, slots = spec.prepared(slots, resolve(spec.config, x.device))
    if x.is_cpu and ids is not None:
        checks.check_expert_ids(ids, spec.weights(slots)[0].shape[0])
    elif x.is_cpu:
        checks.check_offset_values(offs, rows)
    tensors = x, *_contiguous((x_scales, weights, ids, offs)), *slots
    return _run_forward(tensors, spec, None if ids is None or rows == ids.numel() else rows, training)


def _forward_fake(x: Tensor, x_scales: Any, weights: Any, ids: Any, offs: Any, *rest: Any) -> Tensors:
    slots, rows, training, spec = _parsed_forward(rest)
    y = x.new_empty(x.shape, dtype=spec.dtype)
    if not training:
        return y, *[None] * 6
    experts, width, _ = spec.weights(slots)[0].shape
    h = x.new_empty((rows, width), dtype=spec.dtype), None
    if resolve(spec.config, torch.device("cpu")).saves_codes:
        h = tuple(x.new_empty((rows, size), dtype=torch.uint8) for size in (width, ceil_div(width, BLOCK)))  # type: ignore[assignment]
    if ids is None:
        return y, None, None, None, *h, None
    *routing, offs = (x.new_empty(n, dtype=torch.int32) for n in (ids.numel(), ids.numel(), ids.shape, experts))
    return y, *routing, *h, offs


def _forward_flops(*args: Any) -> int:
    slots, rows, _, spec = _parsed_forward(args[len(GIVEN) :])
    return rows * sum(engine.flops_a_row(w) + low_rank.flops_a_row(w.low_rank) for w in spec.weights(slots))


def _backward_lengths(count: int, tensors: Tensors, spec: Spec, rows: int | None, *_: Any) -> tuple[Any, Any]:
    places = tensors[2 + Kept._fields.index("places")]
    slots = count * (1 if places is None else places.shape[1])
    return (*(count,) * 5, slots, slots, count, *(slots if rows is None else rows,) * 2), (count, count)


@planned(_backward_lengths)
def _run_backward(tensors: Tensors, spec: Spec, rows: int | None, wanted: Wanted, dx_dtype: torch.dtype) -> Tensors:
    dy, dy_scales, x, x_scales, weights, row_slots, tokens, places, h, _, offs, *slots = tensors
    (up, down), s = spec.weights(slots[:-2], slots[-2:]), resolve(spec.config, dy.device)
    by_expert = Rows.of(Routing(offs, row_slots, tokens, places), weights, len(dy), rows, s)
    inputs = Tokens(dy, dy_scales), Tokens(x, x_scales), h, by_expert
    dx, dweights, *rest = passes.backward(*inputs, up, down, activations.decode(spec.activation), wanted, dx_dtype, s)
    if dweights is not None:
        dweights = ops.cast_weights(dweights, weights.dtype, s.backend).view(weights.shape)
    return dx, dweights, *rest


def _parsed_backward(args: Tensors) -> tuple[Kept, Tensors, Tensors, Wanted, torch.dtype, Spec]:
    """Backward's arguments after dy and its scales."""
    *slots, up_sum, down_sum, wanted, dx_dtype = args[KEPT:-SPEC]
    return Kept(*args[:KEPT]), slots, (up_sum, down_sum), Wanted(*wanted), dx_dtype, Spec(*args[-SPEC:])


def _backward(dy: Tensor, dy_scales: Tensor | None, *rest: Any) -> Tensors:
    kept, slots, sums, want, dx_dtype, spec = _parsed_backward(rest)
    if sums[0] is not None or sums[1] is not None:
        up, down = spec.weights(slots, sums)
        want = want._replace(up=want.up and not engine.left_out(up), down=want.down and not engine.left_out(down))
    s = resolve(spec.config, dy.device)
    spec, slots = spec.prepared(slots, s, want.x)
    if kept.h_scales is not None:
        kept = kept._replace(h=passes.unpack(kept.h, kept.h_scales, spec.dtype, s), h_scales=None)
    rows = None if kept.slots is None or kept.h.shape[0] == kept.slots.shape[0] else kept.h.shape[0]
    return _run_backward((dy, dy_scales, kept.x, *_contiguous(kept[1:]), *slots, *sums), spec, rows, want, dx_dtype)


def _backward_fake(dy: Tensor, _: Any, *rest: Any) -> Tensors:
    kept, slots, sums, want, dx_dtype, spec = _parsed_backward(rest)
    up, down = spec.weights(slots, sums)
    return (
        dy.new_empty(dy.shape, dtype=dx_dtype) if want.x else None,
        kept.weights.new_empty(kept.weights.shape) if want.weights and kept.weights is not None else None,
        *engine.empty_gradients(up, want.up, want.up_bias),
        *low_rank.empty_gradients(up.low_rank if want.up_factors else None),
        *engine.empty_gradients(down, want.down, want.down_bias),
        *low_rank.empty_gradients(down.low_rank if want.down_factors else None),
    )


def _backward_flops(*args: Any) -> int:
    kept, slots, _, want, _, spec = _parsed_backward(args[2:])
    up, down = spec.weights(slots)
    of_up, of_down = (want.x + want.up) * engine.flops_a_row(up), (1 + want.down) * engine.flops_a_row(down)
    of_up += (want.x + want.up_factors) * low_rank.flops_a_row(up.low_rank)
    of_down += (1 + want.down_factors) * low_rank.flops_a_row(down.low_rank)
    return kept.h.shape[0] * (of_up + of_down)


_SLOTS = f"{tensors_named(Slots._fields, 'up_')}, {tensors_named(Slots._fields, 'down_')}"
_SPEC = "str up_format, str down_format, str activation, ScalarType dtype, str config"

# Returns y and the last six of `Kept`.
forward = operator(
    f"_expert_mlp({tensors_named(GIVEN)}, {_SLOTS}, SymInt rows, bool training, {_SPEC})",
    7,
    _forward,
    _forward_fake,
    _forward_flops,
)
# Returns the `Gradients`.
backward = operator(
    f"_expert_mlp_backward(Tensor dy, Tensor? dy_scales, {tensors_named(Kept._fields)}, {_SLOTS}, "
    f"Tensor(a!)? up_main_grad, Tensor(b!)? down_main_grad, bool[] wanted, ScalarType dx_dtype, {_SPEC})",
    len(passes.Gradients._fields),
    _backward,
    _backward_fake,
    _backward_flops,
)
