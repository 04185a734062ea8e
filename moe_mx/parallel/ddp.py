"""Keeps DDP away from what differs between ranks."""

from collections.abc import Iterable

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moe_mx.torch_internals import COMPILED_CHILD, DDP_IGNORES, children_of


def hide_from_ddp(model: nn.Module, names: Iterable[str]) -> None:
    """If `model` is wrapped in DDP, compiled or not, that neither broadcasts nor reduces these of its tensors."""
    compiled = f"{COMPILED_CHILD}."
    if (inner := children_of(model).get(COMPILED_CHILD)) is not None:
        hide_from_ddp(inner, (name.removeprefix(compiled) for name in names))
    elif isinstance(model, DistributedDataParallel):  # which looks for its buffers anew in each forward
        model.parameters_to_ignore.update(name.removeprefix("module.") for name in names)
    else:  # a compiled module shows the attributes of its child
        both = (prefix + name for name in names for prefix in ("", compiled))
        vars(model)[DDP_IGNORES] = list(dict.fromkeys([*getattr(model, DDP_IGNORES, []), *both]))
