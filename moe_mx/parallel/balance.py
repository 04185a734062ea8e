"""Load balancing over the tokens of all ranks."""

from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn

from moe_mx.nn.balancer import TRANSIENT, Balancer
from moe_mx.parallel.agreement import devices_of, is_distributed, summed
from moe_mx.parallel.ddp import hide_from_ddp


class RankPool:
    """A process group, or None for this rank alone. A copy of a module shares it, and a pickle goes without."""

    def __init__(self, group: dist.ProcessGroup | None, chosen: bool) -> None:
        self.group, self.size, self.chosen = group, 1 if group is None else group.size(), chosen
        self.devices = () if group is None else devices_of(group)

    def sum(self, counts: Tensor) -> Tensor:
        return counts.clone() if self.group is None else summed(counts, self.group, self.devices).to(counts.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def pool_balance(module: nn.Module, group: dist.ProcessGroup | None = None, *, alone: bool = False) -> None:
    """Makes each `MoE` in `module` balance the tokens of all ranks of `group`, by default the world.

    `update_balance` becomes a collective, and returns the load of all ranks.
    alone: each rank balances its own tokens, as no other holds a copy of these layers.
    """
    if alone and group is not None:
        raise ValueError("alone is True, so group must be left out")
    if not is_distributed():
        raise ValueError("pool_balance needs a process group: call torch.distributed.init_process_group first")
    join(module, RankPool(None if alone else group or dist.group.WORLD, chosen=True))


def join(module: nn.Module, pool: RankPool) -> None:
    """A pool that was not chosen leaves one that was in place."""
    for name, router in module.named_modules():
        if isinstance(router, Balancer):
            if pool.chosen or not (router.pool and router.pool.chosen):
                router.pool = pool
            # DDP's broadcast of buffers would overwrite this rank's with rank 0's.
            hide_from_ddp(module, [f"{name}.{buffer}".lstrip(".") for buffer in TRANSIENT])
