"""A transformers model under torchrun."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_mx.errors import UsageError
from moe_mx.formats.trainable import TrainableCodes
from moe_mx.parallel import Layout
from moe_mx.recipes.run.ranks import Ranks


def on_first_rank(load: Callable[[], Any], ranks: Ranks) -> Any:
    """Rank 0 gets the model that `load` returns, and the others its outline on the meta device."""
    model: Any = ranks.each(lambda: load() if ranks.rank == 0 else None)
    kind, config = ranks.first(lambda: (type(model), model.config))
    with torch.device("meta"):
        return model if ranks.rank == 0 else kind(config)


def spread(model: Any, layout: Layout, dtype: torch.dtype, ranks: Ranks) -> None:
    """Shards the model with rank 0's values, one block at a time. Experts may be spread already."""
    shard = ranks.sharder(layout)
    blocks = [module for module in model.modules() if type(module).__name__ in (model._no_split_modules or ())]
    done: set[nn.Module] = set()
    for part in (*reversed(blocks), model):
        modules = [module for module in part.modules() if module not in done]
        done.update(modules)
        _broadcast(modules, dtype, ranks.device)
        try:
            shard(part)
        except ValueError as error:
            raise UsageError(f"the model cannot be sharded: {error}") from None


def _broadcast(modules: list[nn.Module], floats: torch.dtype, device: torch.device) -> None:
    """Gives each tensor rank 0's values on `device`. Parameters become `floats`, and tied ones stay tied."""
    moved: dict[Tensor, Any] = {}
    for module in modules:
        for tensors in (module.named_parameters, module.named_buffers):
            for name, tensor in sorted(tensors(recurse=False, remove_duplicate=False)):
                if isinstance(tensor, DTensor | TrainableCodes):
                    continue
                if tensor not in moved:
                    is_parameter = isinstance(tensor, nn.Parameter)
                    dtype = (floats if is_parameter else torch.float32) if tensor.is_floating_point() else tensor.dtype
                    values = torch.empty(tensor.shape, dtype=dtype, device=device)
                    dist.broadcast(values if tensor.is_meta else values.copy_(tensor.detach()), 0)
                    moved[tensor] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
                setattr(module, name, moved[tensor])
