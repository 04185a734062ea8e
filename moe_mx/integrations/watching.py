"""Notices when something replaces a converted module's forward, after which no MXFP8 would run in it.

Device maps, tensor parallelism and compilers also put a forward of their own on a module, but theirs call the one
before. So an unknown forward is on trial for its first call, and passes if ours runs during it.
"""

import inspect
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from moe_mx.nn.frozen import plain_attribute
from moe_mx.torch_internals import constant_when_compiled, remove_hooks


def _origin(forward: object) -> str:
    return getattr(forward, "__module__", None) or ""


def _is_known(forward: Any) -> bool:
    """Ours, or the one with which transformers looks ours up."""
    written_in = getattr(getattr(forward, "__code__", None), "co_qualname", "")
    return written_in.startswith("use_experts_implementation.") or _origin(forward).startswith("moe_mx.")


@constant_when_compiled
def wraps_ours(forward: Any) -> bool:
    return _is_known(forward) or _is_known(inspect.unwrap(forward, stop=_is_known))


def _forward_of(module: nn.Module) -> Any:
    forward = module.forward
    return forward.__func__ if isinstance(forward, MethodType) else forward


def _refusal(forward: Any) -> RuntimeError:
    return RuntimeError(
        f"{_origin(forward)}.{getattr(forward, '__qualname__', type(forward).__name__)} has replaced the forward of a "
        "module that moe_mx converted, so it would not run in MXFP8. Tell that library to leave the module alone (for "
        'Liger, pass swiglu=False, or liger_kernel_config={"swiglu": False} to a Trainer), or call moe_mx.unconvert.'
    )


def _check_forward(module: Any, inputs: object) -> None:
    forward = _forward_of(module)
    # The compiler can hand only a plain function to code that it does not trace.
    if torch.compiler.is_compiling() and not isinstance(forward, FunctionType):
        return
    if wraps_ours(forward) or forward is plain_attribute(module, "moe_mx_passed"):
        return
    if _origin(forward).startswith("liger_kernel."):  # which would fail on codes before its trial ends
        raise _refusal(forward)
    if not hasattr(module, "moe_mx_on_trial"):
        module.register_forward_hook(_end_trial)
    module.moe_mx_on_trial = True


def note_call(module: Any) -> None:
    """Each converted forward calls this."""
    if plain_attribute(module, "moe_mx_on_trial"):
        module.moe_mx_passed = _forward_of(module)


def _end_trial(module: Any, *_: object) -> None:
    if module.moe_mx_on_trial:
        module.moe_mx_on_trial = False
        if plain_attribute(module, "moe_mx_passed") is not _forward_of(module):
            raise _refusal(_forward_of(module))


def watch(module: nn.Module, converted: bool) -> None:
    remove_hooks(module, _check_forward, _end_trial)
    for name in ("moe_mx_on_trial", "moe_mx_passed"):
        vars(module).pop(name, None)
    if converted:
        module.register_forward_pre_hook(_check_forward)
