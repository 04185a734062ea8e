"""The activation and its derivative. They quantize through the registry, so they serve any back end."""

from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.activations import Activation
from moe_mx.kernels.operands import ActivationGradients, Groups, Operand, Region, RowWeights, Tokens
from moe_mx.kernels.reference.layer import TAGS, by_slot
from moe_mx.kernels.registry import register


@register("activate", "torch", 0, tags=TAGS)
def activate(
    h: Tensor, activation: Activation, weights: RowWeights, groups: Groups, region: Region, rounding: str, backend: str
) -> Operand | None:
    return ops.quantize_tokens(Tokens(activation.weighted(h, weights)), groups, region, None, rounding, backend)[0]


@register("activate_backward", "torch", 0, tags=TAGS)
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
    dh, again = activation.gradient(grad, h, weights), None
    rowwise, colwise = ops.quantize_tokens(Tokens(dh), groups, regions[0], regions[1], rounding, backend)
    if regions[2]:
        a = Tokens(activation.weighted(h, weights))
        _, again = ops.quantize_tokens(a, groups, None, regions[2], rounding, backend)
    dweights = None if weights.values is None else by_slot(activation(h.float()) * grad, weights, groups)
    return ActivationGradients(rowwise, colwise, again, dweights, ops.group_sums(dh, groups, backend) if sums else None)
