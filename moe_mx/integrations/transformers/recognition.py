"""Finds the `Activation` that a model's own function computes, by comparing the two on sample values."""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import torch
from torch import Tensor

from moe_mx.integrations.transformers import snapshots
from moe_mx.kernels.activations import FUNCTIONS, Activation

# These allow for a function that works in float32. The two GELUs differ by 5e-4.
RELATIVE, ABSOLUTE = 1e-5, 2e-6


def _samples() -> Tensor:
    """Both signs, closely spaced up to 12, and thinly from 1e-3 to 1e12. None is round, so none lies on a kink."""
    generator = torch.Generator().manual_seed(0)
    near, far, side = torch.rand(3, 128, 16, generator=generator, dtype=torch.float64)
    sizes = torch.where(side * 4 % 1 < 0.5, 12 * near, 10 ** (15 * far - 3))
    return torch.where(side < 0.5, -sizes, sizes)


def _candidates(gated: bool, numbers: list[float]) -> Iterator[Activation]:
    """The plainest first."""
    positive = [number for number in numbers if number > 0]
    curves = [(name, 1.0) for name in FUNCTIONS] + [("silu", alpha) for alpha in positive if alpha != 1]
    gates = product([0.0, *numbers], [None, *positive], (False, True)) if gated else [(0.0, None, False)]
    for (offset, limit, interleaved), (function, alpha) in product(gates, curves):
        yield Activation(function, gated, interleaved, alpha, limit, offset)  # type: ignore[arg-type]


def _gradient(function: Callable[[Tensor], Tensor], h: Tensor) -> Tensor:
    h = h.clone().requires_grad_()
    return torch.autograd.grad(function(h.clone()).sum(), h)[0]  # a clone, as the function may work in place


def _agrees(candidate: Activation, h: Tensor, y: Tensor, dh: Tensor) -> bool:
    """In the gradient too, as a straight-through clamp has the values of a plain one."""
    slack = ABSOLUTE * (1 + candidate.of_up(candidate.split(h)[1]).abs()) if candidate.gated else ABSOLUTE

    def close(ours: Tensor, theirs: Tensor) -> bool:
        return ours.shape == theirs.shape and bool(((ours - theirs).abs() <= RELATIVE * ours.abs() + slack).all())

    if not close(candidate(h), y):
        return False
    ours = _gradient(candidate, h)
    return all(map(close, candidate.split(ours), candidate.split(dh))) if candidate.gated else close(ours, dh)


def _search(snapshot: snapshots.Snapshot, gated: bool) -> Activation | str:
    h = _samples()
    try:
        function = snapshots.revive(snapshot, "the function")
        y, dh = function(h.clone()), _gradient(function, h)
    except snapshots.Unknowable as reason:
        return f"the activation cannot be checked once for all calls: {reason}"
    except Exception as error:  # the model's own code, on a device and a dtype that it may not expect
        return f"the activation raises {type(error).__name__} on sample values on the CPU"
    if y.requires_grad:
        return "the activation has parameters of its own"
    numbers = sorted({number for number in snapshots.numbers(snapshot) if number and math.isfinite(number)})
    found = next((candidate for candidate in _candidates(gated, numbers) if _agrees(candidate, h, y, dh)), None)
    return found or "the activation matches no moe_mx.Activation on sample values"


class _Verdicts:
    """Holds each verdict as an attribute. `torch.compile` can use an object that it finds here, but not one that is
    returned to it as a constant."""


@functools.lru_cache(256)
def _search_once(snapshot: snapshots.Snapshot, gated: bool) -> str:
    # A new thread is outside the caller's autocast, checkpointing, default device, grad mode and dispatch modes.
    with ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(_search, snapshot, gated).result()
    name = f"of_{repr(verdict).encode().hex()}"
    setattr(_Verdicts, name, verdict)
    return name


@torch.compiler.assume_constant_result
def _name_of_verdict(snapshot: snapshots.Snapshot, gated: bool) -> str:
    return _search_once(snapshot, gated)


def recognise(function: Callable[[Tensor], Tensor], gated: bool) -> Activation | str:
    """The equal of `function` as it is now, or why there is none. Only the first call with such a function computes."""
    return getattr(_Verdicts, _name_of_verdict(snapshots.take(function), gated))
