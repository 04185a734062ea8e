"""Keeps DDP away from what differs between ranks."""

from collections.abc import Iterable

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_mx.torch_internals import DDP_IGNORES


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """If `model` itself is wrapped in DDP, that neither broadcasts nor reduces these parameters and buffers."""
    if isinstance(model, DistributedDataParallel):  # which looks for its buffers anew in each forward
        model.parameters_to_ignore.update(name.removeprefix("module.") for name in names)
    else:
        vars(model)[DDP_IGNORES] = list(dict.fromkeys([*getattr(model, DDP_IGNORES, []), *names]))
