"""Notices when something replaces a converted module's forward, after which no MXFP8 would run in it.

Device maps, tensor parallelism and compilers also put a forward of their own on a module, but theirs call the one
before. So a forward passes if ours can be reached from it.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType

import torch
from torch import nn


def _held_by(forward: object) -> Iterator[object]:
    """What a callable could call."""
    if isinstance(forward, MethodType):
        yield from (forward.__func__, forward.__self__)
    elif isinstance(forward, functools.partial):
        yield from (forward.func, *forward.args, *forward.keywords.values())
    elif isinstance(forward, FunctionType):
        for cell in forward.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents
        yield from (*(forward.__defaults__ or ()), *(forward.__kwdefaults__ or {}).values())
        named = map(forward.__globals__.get, forward.__code__.co_names)
        yield from (value for value in named if isinstance(value, MethodType | FunctionType))
    if callable(forward):
        yield from getattr(forward, "__dict__", {}).values()


def _leads_to_ours(value: object) -> bool:
    if type(value).__name__ == "ExpertsInterface":  # where the forward of transformers looks ours up
        return True
    if callable(value) and (getattr(value, "__module__", None) or "").startswith("moe_mx."):
        return True
    # Such as `super().forward` or `module._old_forward`.
    names = value.__code__.co_names if isinstance(value, FunctionType) else ()
    return any(name == "forward" or name.endswith("_forward") for name in names)


def _reaches_ours(forward: object) -> bool:
    if _leads_to_ours(forward):
        return True
    found = [forward]
    for each in found:
        for held in _held_by(each):
            if not isinstance(held, nn.Module | type) and not any(held is known for known in found):
                if _leads_to_ours(held):
                    return True
                found.append(held)
    return False


# Held weakly, as a forward may be a closure over its module.
_passed: weakref.WeakSet[FunctionType] = weakref.WeakSet()


def _complaint(forward: object) -> str:
    if isinstance(forward, FunctionType) and forward in _passed:
        return ""
    if _reaches_ours(forward):
        if isinstance(forward, FunctionType):
            _passed.add(forward)
        return ""
    name = f"{getattr(forward, '__module__', None)}.{getattr(forward, '__qualname__', type(forward).__name__)}"
    return (
        f"{name} has replaced the forward of a module that moe_mx converted, so it would not run in MXFP8. Tell that "
        'library to leave the module alone (for Liger, pass swiglu=False, or liger_kernel_config={"swiglu": False} '
        "to a Trainer), or call moe_mx.unconvert first."
    )


# `torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes.
_complaint.__dict__["_dynamo_marked_constant"] = True


def _check_forward(module: nn.Module, inputs: object) -> None:
    forward = module.forward
    if isinstance(forward, MethodType) and forward.__self__ is module:
        forward = forward.__func__
    # The compiler can hand only a plain function to code that it does not trace.
    if (isinstance(forward, FunctionType) or not torch.compiler.is_compiling()) and (message := _complaint(forward)):
        raise RuntimeError(message)


def watch(model: nn.Module) -> None:
    """Makes each converted module of the model, and no other, raise at its next call if its forward is replaced."""
    for module in model.modules():
        hooks = module._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _check_forward]:
            del hooks[key]
        classes = (cls.__module__ for cls in type(module).__mro__ if cls.__name__.startswith("Converted"))
        if "moe_mx_config" in vars(module) or any(name.startswith("moe_mx.") for name in classes):
            module.register_forward_pre_hook(_check_forward)
