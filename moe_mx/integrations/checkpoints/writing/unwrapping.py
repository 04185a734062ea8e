"""Reading a model through the wrappers of PEFT, torch.compile, checkpointing and FSDP2, without changing it."""

import copy
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moe_mx.integrations.checkpoints.writing.gathering import whole
from moe_mx.torch_internals import children_of, module_under_wrapper, own_state


class Layer(NamedTuple):
    """A module under its name in the plain model, with PEFT's wrappers of it from the outside in."""

    path: str
    module: Any
    wrappers: list[Any]

    def key(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def pending(self) -> list[Any]:
        """The wrappers whose update is not in the weights."""
        return [wrapper for wrapper in self.wrappers if not getattr(wrapper, "merged", False)]

    def tensors(self) -> dict[str, Tensor]:
        """What the module itself adds to a `state_dict`, whole, as PEFT's `merge_and_unload` would leave it."""
        module = self.module
        if self.pending():
            module = whole_copy(self.wrappers[0])
            if hasattr(module, "unload_and_optionally_merge_module"):
                module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            else:
                module.merge()
                module = module.get_base_layer()
        return {self.key(name): whole(name, x) for name, x in own_state(module).items()}


def is_wrapper(module: nn.Module) -> bool:
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)


def _unwrap(module: Any, adapted: bool) -> tuple[nn.Module, list[Any]]:
    wrappers: list[Any] = []
    while True:
        if (inner := module_under_wrapper(module)) is not None:
            module = inner
        elif not is_wrapper(module):
            return module, wrappers
        elif (copies := children_of(module).get("modules_to_save")) is not None:
            active = [name for name in module.active_adapters if adapted and name in copies]
            module = copies[active[0]] if active else module.original_module
        else:
            wrappers += [module] if adapted else []
            module = module.base_layer if "base_layer" in children_of(module) else module.original_module


def layers(module: nn.Module, adapted: bool, path: str = "") -> Iterator[Layer]:
    """adapted: whether to read the model with its active adapters, or as if it had none."""
    layer = Layer(path, *_unwrap(module, adapted))
    yield layer
    for name, child in children_of(layer.module).items():
        if child is not None:
            yield from layers(child, adapted, layer.key(name))


def _shallow_copy(module: nn.Module) -> Any:
    """Of the class that it had before FSDP2. It shares the module's tensors and children, but not their containers."""
    cls = type(module)
    twin: Any = object.__new__(cls.__bases__[-1] if isinstance(module, FSDPModule) else cls)
    vars(twin).update({name: copy.copy(x) if isinstance(x, dict | list) else x for name, x in vars(module).items()})
    return twin


def outline(module: nn.Module) -> Any:
    """The model's tree without any wrapper, from which transformers can work out the names of its checkpoints."""
    twin = _shallow_copy(_unwrap(module, False)[0])
    children_of(twin).update({name: outline(child) for name, child in children_of(twin).items() if child is not None})
    return twin


def whole_copy(module: nn.Module, shared: nn.Module | None = None) -> Any:
    """A copy with gathered parameters of its own, but for those under `shared`."""
    if module is shared:
        return module
    twin = _shallow_copy(module)
    for name, x in module.named_parameters(recurse=False, remove_duplicate=False):
        twin.register_parameter(name, nn.Parameter(whole(name, x).clone(), requires_grad=False))
    children_of(twin).update({name: whole_copy(x, shared) for name, x in children_of(twin).items() if x is not None})
    return twin
