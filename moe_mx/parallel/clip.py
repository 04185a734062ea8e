"""Gradient clipping for a model whose parameters live on different meshes, or on none."""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor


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
    by_groups: dict[tuple[dist.ProcessGroup, ...], list[Tensor]] = defaultdict(list)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for parameter in parameters:
        grad = parameter.grad
        if isinstance(grad, DTensor):
            if any(placement.is_partial() for placement in grad.placements):
                raise ValueError(f"a gradient has the placements {grad.placements}, but must be reduced first")
            dims = (dim for dim, placement in enumerate(grad.placements) if not placement.is_replicate())
            by_groups[tuple(map(grad.device_mesh.get_group, dims))].append(grad.to_local())
        elif grad is not None:
            by_groups[()].append(grad)

    # A stage without gradients still takes part in the sum.
    squares = [] if by_groups else [torch.zeros((), device=parameters[0].device if parameters else None)]
    for groups, grads in by_groups.items():
        square = torch.stack(torch._foreach_norm(grads, 2, dtype=torch.float32)).square().sum()
        for group in groups:
            dist.all_reduce(square, group=group)
        squares.append(square)
    total = torch.stack(squares).sum()
    if stages is not None:
        dist.all_reduce(total, group=stages)
    norm = total.sqrt()
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for grads in by_groups.values():
        torch._foreach_mul_(grads, factor)
    return norm
