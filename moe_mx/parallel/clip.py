"""Gradient clipping for a model whose parameters live on different meshes, or on none."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_mx.parallel.agreement import devices_of, summed
from moe_mx.torch_internals import multiply_each, norm_of_each


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[Tensor] | Tensor, max_norm: float, *, stages: dist.ProcessGroup | None = None
) -> Tensor:
    """Scales the gradients so that their joint 2-norm is at most `max_norm`, with no host sync.

    Returns the norm before clipping, as a plain float32 tensor that is the same on every rank.
    A gradient that is not a DTensor is taken to be the same on every rank.

    stages: a group with one rank of each pipeline stage. The norm is then that of all stages together.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm is {max_norm!r}, but must be above 0")
    by_groups: dict[tuple[torch.device, tuple[dist.ProcessGroup, ...]], list[Tensor]] = defaultdict(list)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for parameter in parameters:
        grad = parameter.grad
        if isinstance(grad, DTensor):
            if any(placement.is_partial() for placement in grad.placements):
                raise ValueError(f"a gradient has the placements {grad.placements}, but must be reduced first")
            dims = (dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate())
            local = grad.to_local()
            by_groups[local.device, tuple(map(grad.device_mesh.get_group, dims))].append(local)
        elif grad is not None:
            by_groups[grad.device, ()].append(grad)

    # A stage without gradients still takes part in the sum.
    squares = [] if by_groups else [torch.zeros((), device=parameters[0].device if parameters else None)]
    for (_, groups), grads in by_groups.items():
        square = torch.stack(norm_of_each(grads)).square().sum()
        for group in groups:
            square = summed(square, group, devices_of(group))
        squares.append(square)
    total = torch.stack([square.to(squares[0].device) for square in squares]).sum()
    if stages is not None:
        total = summed(total, stages, devices_of(stages))
    norm = total.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for (device, _), grads in by_groups.items():
        multiply_each(grads, factor.to(device))
    return norm
