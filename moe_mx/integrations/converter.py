"""What `convert` needs to know about one kind of module."""

from abc import ABC, abstractmethod
from types import MethodType

from torch import nn

from moe_mx import checks
from moe_mx.config import DEFAULT, Config, Unquantized
from moe_mx.nn.experts import Experts
from moe_mx.nn.frozen import is_frozen
from moe_mx.nn.linear import Linear


class Converter(ABC):
    """Switches one kind of module to MXFP8 and back, and leaves its parameters, hooks and identity alone."""

    @abstractmethod
    def matches(self, module: nn.Module) -> bool:
        """Whether the module is of this kind, converted or not."""

    @abstractmethod
    def obstacle(self, module: nn.Module) -> str | None:
        """Why the module cannot be converted, or None if it can."""

    @abstractmethod
    def describe(self, module: nn.Module) -> str:
        """How the converted module runs."""

    @abstractmethod
    def apply(self, module: nn.Module, config: Config) -> None:
        """Converts the module, or changes its config if it is converted."""

    @abstractmethod
    def revert(self, module: nn.Module) -> bool:
        """Undoes `apply`. Returns whether there was anything to undo."""

    def revert_obstacle(self, module: nn.Module) -> str | None:
        """Why a converted module can no longer be reverted, or None if it can or is not converted."""
        return None

    def exclude(self, module: nn.Module) -> None:
        """Makes sure that the module runs unquantized."""
        self.revert(module)


def is_transposed(module: nn.Module) -> bool:
    """Whether an experts module stores its weights as [E, in, out]."""
    return getattr(type(module), "moe_mx_transposed", False) or getattr(module, "is_transposed", False)


def runs_in_mxfp8(module: nn.Module) -> bool:
    """Whether this is an experts module of transformers that is converted or has `experts_implementation="moe_mx"`."""
    if "moe_mx_config" in vars(module):
        return True
    return "has_gate" in vars(module) and getattr(module.config, "_experts_implementation", None) == "moe_mx"


def is_ours(module: nn.Module) -> bool:
    """Whether this is an experts module that runs in MXFP8."""
    return isinstance(module, Experts) or runs_in_mxfp8(module)


def _config_name(module: nn.Module) -> str:
    return "config" if isinstance(module, Experts | Linear) else "moe_mx_config"


def config_of(module: nn.Module) -> Config:
    """The one that it quantizes with, also while it does not."""
    config = getattr(module, _config_name(module), DEFAULT)
    return config.before if isinstance(config, Unquantized) else config


def is_quantizing(module: nn.Module) -> bool:
    return not isinstance(getattr(module, _config_name(module), None), Unquantized)


def set_quantizing(module: nn.Module, on: bool) -> None:
    """Of modules that have no unquantized forward of their own to go back to."""
    if (name := _config_name(module)) in vars(module):
        vars(module)[name] = config_of(module) if on else Unquantized(before=config_of(module))


def dtype_obstacle(module: nn.Module) -> str | None:
    for name, parameter in module.named_parameters():
        if parameter.dtype not in checks.FLOATS and not is_frozen(module):
            return f"{name} has dtype {parameter.dtype}, but must be bfloat16, float16 or float32"
    return None


def _captured_forwards(module: nn.Module) -> list[str]:
    """The attributes that hold the class's forward, bound. accelerate's device hooks call the module through them."""
    forward = type(module).forward
    return [name for name in ("forward", "_old_forward") if getattr(vars(module).get(name), "__func__", 0) is forward]


def class_obstacle(module: nn.Module, *classes: type[nn.Module]) -> str | None:
    """Why `set_class` would drop behaviour or have no effect on a module that should be of one of these classes."""
    if type(module) not in classes:
        return f"{type(module).__name__} is a subclass of {classes[0].__name__}, whose changes would be lost"
    if "forward" in vars(module) and not _captured_forwards(module):
        return "another library has replaced its forward"
    return None


def set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Changes a module's behaviour in place. Unlike a patched `forward`, this survives copying and replication."""
    captured = _captured_forwards(module)
    module.__class__ = cls
    for name in captured:
        setattr(module, name, MethodType(cls.forward, module))
