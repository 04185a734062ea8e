"""Load balancing over the tokens of all ranks."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_mx.nn.router import Router
from moe_mx.parallel.ddp import hide_from_ddp


class PooledRouter(Router):
    """A `Router` that behaves like one that sees the whole batch. `load` holds this rank's share."""

    group: dist.ProcessGroup

    def _means(self, counts: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        total = self._sum(counts)
        slots = total.sum().clamp(min=1)
        # Gradients are averaged over the ranks, so each contributes its part of the mean score that many times.
        return total / slots, scores.sum(0) * (self.group.size() * self.top_k / slots)

    def update_balance(self) -> Tensor:
        self.load.copy_(self._sum(self.load))
        return super().update_balance()

    @torch.compiler.disable
    def _sum(self, counts: Tensor) -> Tensor:
        total = counts.clone()
        dist.all_reduce(total, group=self.group)
        return total


def pool_balance(module: nn.Module, group: dist.ProcessGroup | None = None) -> None:
    """Makes each `MoE` in `module` balance the tokens of all ranks of `group`, by default the world.

    `update_balance` becomes a collective, and returns the load of all ranks.
    """
    for name, router in module.named_modules():
        if isinstance(router, Router):
            if not isinstance(router, PooledRouter):
                # FSDP2 gives a module that it wraps a class of its own, which must stay among the bases.
                own = type(router)
                router.__class__ = PooledRouter if own is Router else type(own.__name__, (own, PooledRouter), {})
            vars(router)["group"] = group or dist.group.WORLD
            # DDP's broadcast of buffers would overwrite this rank's load with rank 0's.
            hide_from_ddp(module, [f"{name}.load"])
