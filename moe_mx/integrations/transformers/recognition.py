"""Finds the `Activation` that experts of transformers compute, so that they can run fused.

Only code of torch and transformers qualifies. Any other may read something that changes unseen, so it is called itself.
"""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from types import MethodType, SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
from transformers import activations

from moe_mx.kernels.activations import Activation
from moe_mx.nn.frozen import plain_attribute
from moe_mx.torch_internals import has_forward_hooks

Curve = tuple[Any, float]  # an Activation's function and alpha
Numbers = tuple[tuple[str, float], ...]

CURVES = {
    ("silu", 1.0): (F.silu, nn.SiLU.forward, activations.SiLUActivation.forward),
    ("silu", 1.702): (activations.QuickGELUActivation.forward,),
    ("gelu", 1.0): (F.gelu,),
    ("gelu_tanh", 1.0): (activations.NewGELUActivation.forward, activations.FastGELUActivation.forward),
    ("relu", 1.0): (F.relu, nn.ReLU.forward),
    ("relu2", 1.0): (activations.ReLUSquaredActivation.forward,),
}
# What a gate may read of its module, beside `act_fn`.
ATTRIBUTES = ("alpha", "limit", "swiglu_alpha", "swiglu_limit")
NO_MATCH = "the activation matches no moe_mx.Activation, or is not a function of torch or transformers"
# These allow for a function that works in float32. The two GELUs differ by 5e-4.
RELATIVE, ABSOLUTE = 1e-5, 2e-6


def _curve(function: Any) -> Curve | None:
    if isinstance(function, nn.Module) and not has_forward_hooks(function):
        # accelerate's wrapper around forward only moves tensors between devices.
        module, function = function, plain_attribute(function, "_old_forward") or function.forward
        function = function.__func__ if isinstance(function, MethodType) else None
        if function is activations.GELUActivation.forward or function is activations.GELUTanh.forward:
            function = module.act
    if isinstance(function, functools.partial) and function.func is F.gelu and not function.args:
        return "gelu_tanh" if function.keywords.get("approximate") == "tanh" else "gelu", 1.0
    return next((curve for curve, known in CURVES.items() for each in known if function is each), None)


class _StandIn(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError, for which `getattr` with a default would go on with another value than the module's.
        raise LookupError(name)


def _samples() -> Tensor:
    """Both signs, closely spaced up to 12, and thinly from 1e-3 to 1e12. None is round, so none lies on a kink."""
    generator = torch.Generator().manual_seed(0)
    near, far, side = torch.rand(3, 128, 16, generator=generator, dtype=torch.float64)
    sizes = torch.where(side * 4 % 1 < 0.5, 12 * near, 10 ** (15 * far - 3))
    return torch.where(side < 0.5, -sizes, sizes)


def _gradient(function: Callable[[Tensor], Tensor], h: Tensor) -> Tensor:
    h = h.clone().requires_grad_()
    return torch.autograd.grad(function(h.clone()).sum(), h)[0]  # a clone, as the function may work in place


def _agrees(candidate: Activation, h: Tensor, y: Tensor, dh: Tensor) -> bool:
    """In the gradient too, as a straight-through clamp has the values of a plain one."""
    slack = ABSOLUTE * (1 + candidate.of_up(candidate.split(h)[1]).abs())

    def close(ours: Tensor, theirs: Tensor) -> bool:
        return ours.shape == theirs.shape and bool(((ours - theirs).abs() <= RELATIVE * ours.abs() + slack).all())

    return close(candidate(h), y) and all(map(close, candidate.split(_gradient(candidate, h)), candidate.split(dh)))


def _search(gate: Any, curve: Curve | None, numbers: Numbers) -> Activation | None:
    """Compares the gate with each `Activation` that its numbers could make, on sample values."""
    act_fn = curve and Activation(curve[0], gated=False, alpha=curve[1])
    if gate is None:
        return act_fn
    if not gate.__globals__["__name__"].startswith("transformers."):
        return None
    function, h = functools.partial(gate, _StandIn(act_fn=act_fn, **dict(numbers))), _samples()
    try:
        y, dh = function(h.clone()), _gradient(function, h)
    except (LookupError, TypeError):  # it needs more than the stand-in has
        return None
    positive = [value for _, value in numbers if 0 < value < math.inf]
    curves: list[Curve] = [*filter(None, [curve]), *(("silu", alpha) for alpha in (1.0, *positive))]
    options = product((0.0, 1.0), (None, *positive), (False, True), curves)
    found = (Activation(name, True, mixed, alpha, limit, offset) for offset, limit, mixed, (name, alpha) in options)
    return next((candidate for candidate in found if _agrees(candidate, h, y, dh)), None)


class _Verdicts:
    """Holds each verdict as an attribute. `torch.compile` can use an object that it finds here, but not one that is
    returned to it as a constant."""


@functools.lru_cache(256)
def _search_once(gate: Any, curve: Curve | None, numbers: Numbers) -> str:
    # A new thread is outside the caller's autocast, checkpointing, default device, grad mode and dispatch modes.
    with ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(_search, gate, curve, numbers).result()
    setattr(_Verdicts, name := f"of_{repr(verdict).encode().hex()}", verdict)
    return name


@torch.compiler.assume_constant_result
def _name_of_verdict(gate: Any, curve: Curve | None, numbers: Numbers) -> str:
    return _search_once(gate, curve, numbers)


def recognise(module: Any) -> Activation | None:
    """The equal of the experts' own function as it is now. Only the first call with such a function computes."""
    gate = None
    if module.has_gate:
        method = module._apply_gate
        if not isinstance(method, MethodType) or method.__self__ is not module:
            return None
        gate = method.__func__
    values = [(name, plain_attribute(module, name)) for name in ATTRIBUTES]
    # torch.compile would otherwise make a number symbolic.
    numbers = tuple([(name, guard_scalar(value)) for name, value in values if isinstance(value, (int, float))])
    return getattr(_Verdicts, _name_of_verdict(gate, _curve(getattr(module, "act_fn", None)), numbers))
