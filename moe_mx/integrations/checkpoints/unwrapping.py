"""Reading a model through PEFT's wrappers, without changing it."""

import copy
import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn


def _is_wrapper(module: nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _inner(module: Any) -> Any:
    """What is under one wrapper, ours or not."""
    for name in ("_orig_mod", "_checkpoint_wrapped_module"):
        if name in module._modules:
            return module._modules[name]
    if not _is_wrapper(module):
        return None
    return module.base_layer if "base_layer" in module._modules else module.original_module


def layers(
    module: nn.Module, path: str = "", merge: bool = False, apart: Collection[str] = ()
) -> Iterator[tuple[str, nn.Module, list[Any]]]:
    """Each module under its name in the plain model, with PEFT's wrappers of it from the outside in.

    With `merge`, a wrapped module is a copy that holds its adapters' update, unless its name is in `apart`.
    """
    wrappers = []
    while (inner := _inner(module)) is not None:
        wrappers += [module] if _is_wrapper(module) else []
        module = inner
    if merge and wrappers and path not in apart:
        module = _merged_copy(wrappers[0])
    yield path, module, wrappers
    for name, child in module._modules.items():
        if child is not None:
            yield from layers(child, f"{path}.{name}" if path else name, merge, apart)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What a module adds to a `state_dict` itself."""
    buffers = {name: x for name, x in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: x for name, x in (module._parameters | buffers).items() if x is not None}


def _merged_copy(wrapper: Any) -> nn.Module:
    """The module under a wrapper, as PEFT's `merge_and_unload` would leave it."""
    if wrapper.disable_adapters:
        return next(layers(wrapper))[1]
    wrapper = copy.deepcopy(wrapper)
    if hasattr(wrapper, "unload_and_optionally_merge_module"):
        return wrapper.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    wrapper.merge()
    return wrapper.get_base_layer()
