"""Reading the `MLP` of an experts module, ours or another library's."""

from collections.abc import Callable

from torch import nn

from moe_mx.functional.mlp import MLP
from moe_mx.nn.experts import Experts

Reader = Callable[[nn.Module], MLP | None]

_readers: list[Reader] = []


def register_reader(reader: Reader) -> None:
    """An integration's reader returns None for a module that is not of its kind."""
    _readers.append(reader)


def mlp_of(module: nn.Module) -> MLP | None:
    """The `MLP` with which `expert_mlp` is this module's forward now, or None if it is not all of it."""
    if isinstance(module, Experts):
        return module.mlp() if type(module).forward is Experts.forward else None
    return next((mlp for reader in _readers if (mlp := reader(module)) is not None), None)
