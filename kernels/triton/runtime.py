"""Registers and launches Triton kernels, and turns a machine that cannot build them into `KernelUnavailable`."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moe_mx.kernels import registry
from moe_mx.kernels.archs import BF16, FP8, PROVEN, TMA
from moe_mx.kernels.registry import F, KernelUnavailable, arch_of

# Triton's interpreter runs programs on the CPU. It has no block-scaled product.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_CPU = ("cpu",) if INTERPRETED else ()
FP8_ARCHS, ARCHS = FP8 + _CPU, BF16 + _CPU

_breakage: str | None = None


def missing() -> str | None:
    return _breakage or (None if importlib.util.find_spec("triton") else "Triton is not installed")


def register(op: str, priority: int = 10, archs: tuple[str, ...] = ARCHS, **fields: Any) -> Callable[[F], F]:
    return registry.register(op, "triton", priority, archs=archs, missing=missing, proven=PROVEN, **fields)


@functools.cache
def _program(name: str) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"moe_mx.kernels.triton.device.{module}"), function)


class Tiles:
    """A contiguous matrix that a program reads in tiles of `shape`, through TMA where the card has it."""

    def __init__(self, tensor: Tensor, *shape: int) -> None:
        self.matrix, self.shape = tensor.flatten(0, -2), list(shape)

    def argument(self, arch: str) -> Any:
        matrix = self.matrix if self.matrix.numel() else self.matrix.new_empty(self.shape)
        if arch not in TMA:  # Triton would turn a descriptor into loads of one value each
            return matrix, *matrix.shape
        from triton.tools.tensor_descriptor import TensorDescriptor

        if matrix.data_ptr() % 16:
            matrix = matrix.clone()
        return TensorDescriptor(matrix, list(matrix.shape), [matrix.shape[1], 1], self.shape)


def _run(program: Any, count: int, device: torch.device, args: list[Any], options: dict[str, Any]) -> None:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        program[(count,)](*args, **options)


def _root_cause(error: BaseException) -> str:
    """A compilation error wraps that of each function it was in, and starts with their source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {getattr(error, 'error_message', None) or error}"


def launch(name: str, count: int, device: torch.device, *args: Any, **options: Any) -> None:
    """Runs `count` instances of the program `module.function`."""
    global _breakage
    if not count:
        return
    if "gfx" in (arch := arch_of(device)):
        options.pop("maxnreg", None)
    try:
        _run(_program(name), count, device, [a.argument(arch) if isinstance(a, Tiles) else a for a in args], options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        reason = _root_cause(error)
        if "out of memory" in reason:  # loading a program needs GPU memory too, and may succeed later
            raise torch.OutOfMemoryError(reason) from error
        if type(error).__module__.startswith("triton"):
            raise KernelUnavailable(f"Triton cannot build {name} ({reason})") from error
        # Triton has no error of its own for a missing compiler or a bad cache, and these stop every program.
        _breakage = (
            f"Triton cannot build or load kernels; it needs a C compiler and a sound TRITON_CACHE_DIR ({reason})"
        )
        raise KernelUnavailable(_breakage) from error
