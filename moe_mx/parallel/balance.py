"""Load balancing over the tokens of all ranks."""

from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn

from moe_mx.nn.balancer import TRANSIENT, Balancer
from moe_mx.parallel.ddp import hide_from_ddp


class RankPool:
    """A process group, as a module can hold it: a copy of the module shares it, and a pickle goes without."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.size = group, group.size()

    def sum(self, counts: Tensor) -> Tensor:
        total = counts.clone()
        dist.all_reduce(total, group=self.group)
        return total

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def pool_balance(module: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Makes each `MoE` in `module` balance the tokens of all ranks of `group`, by default the world.

    `update_balance` becomes a collective, and returns the load of all ranks.
    """
    for name, router in module.named_modules():
        if isinstance(router, Balancer):
            router.pool = RankPool(group or dist.distributed_c10d._get_default_group())
            # DDP's broadcast of buffers would overwrite this rank's with rank 0's.
            hide_from_ddp(module, [f"{name}.{buffer}" for buffer in TRANSIENT])
