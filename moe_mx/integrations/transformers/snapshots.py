"""A model's function as a plain value: its code, and the attributes that it reads.

Two equal snapshots compute the same thing, so whatever was learnt about one holds for the other, in any module and on
any device. Taking one is a few attribute reads, which `torch.compile` turns into guards.
"""

import dis
import functools
from collections.abc import Iterator
from itertools import pairwise
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar

# A number, a string, None, a function, or a tuple that starts with one of these kinds.
Snapshot = Any
METHOD, PARTIAL, OPAQUE = "method", "partial", "opaque"
MOST_DEPTH = 6


class _Absent:
    """What stands for a missing attribute. torch 2.11 cannot compile `is` between an object and a symbolic float."""


_ABSENT = _Absent()


class Unknowable(Exception):
    """The function uses something that its snapshot does not hold."""


@functools.cache
def _own_names(function: FunctionType) -> tuple[str, ...]:
    own, names = function.__code__.co_varnames[:1], []
    for before, step in pairwise(dis.get_instructions(function)):
        # From Python 3.13, one instruction may load two variables.
        loaded = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and loaded == own:
            names.append(step.argval)
    return tuple(dict.fromkeys(names))


@torch.compiler.assume_constant_result
def _names(function: FunctionType) -> tuple[str, ...]:
    """The attributes that a method reads as `self.name`. A stand-in refuses any other."""
    return _own_names(function)


def take(value: Any, depth: int = MOST_DEPTH) -> Snapshot:
    if isinstance(value, nn.Module):
        if value._forward_hooks or value._forward_pre_hooks:
            return OPAQUE, "a module with hooks"
        # accelerate's wrapper around forward only moves tensors between devices.
        value = value._old_forward if "_old_forward" in value.__dict__ else value.forward
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType) and depth:
        owner, state = value.__self__, []
        for name in _names(value.__func__):
            attribute = getattr(owner, name, _ABSENT)
            if not isinstance(attribute, _Absent):
                state.append((name, take(attribute, depth - 1)))
        return METHOD, value.__func__, type(owner), tuple(state)
    if isinstance(value, (int, float)):
        return guard_scalar(value)  # which torch.compile would otherwise make symbolic
    if value is None or isinstance(value, (str, FunctionType, BuiltinFunctionType)):
        return value
    if isinstance(value, functools.partial) and not value.args and depth:
        keywords = [(name, take(argument, depth - 1)) for name, argument in value.keywords.items()]
        return PARTIAL, take(value.func, depth - 1), None, tuple(keywords)
    return OPAQUE, f"a {type(value).__name__}"


class _StandIn:
    """Has a snapshot's attributes and no others, and runs its method when called."""

    def __init__(self, method: Any, kind: type, state: dict[str, Snapshot]) -> None:
        self.__method, self.__kind, self.__state = method, kind, state

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__kind

    def __getattr__(self, name: str) -> Any:
        # Not an AttributeError, for which `getattr` with a default would go on with another value than the model's.
        if name not in self.__state:
            raise Unknowable(f"it reads {name} indirectly")
        return revive(self.__state[name], name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__method(self, *args, **kwargs)


def revive(snapshot: Snapshot, name: str) -> Any:
    """What the snapshot was taken of. It raises Unknowable, now or when called, rather than use anything else."""
    if isinstance(snapshot, FunctionType) and snapshot.__closure__:
        raise Unknowable(f"{name} is a closure, whose values may change unseen")
    if not isinstance(snapshot, tuple):
        return snapshot
    if snapshot[0] == OPAQUE:
        raise Unknowable(f"{name} is {snapshot[1]}")
    kind, function, owner, state = snapshot
    if kind == METHOD:
        return _StandIn(revive(function, name), owner, dict(state))
    return functools.partial(revive(function, name), **{key: revive(value, key) for key, value in state})


def numbers(snapshot: Snapshot) -> Iterator[float]:
    """Those among its attributes, and those written in its code."""
    if isinstance(snapshot, int | float):
        yield float(snapshot)
    elif isinstance(snapshot, tuple | FunctionType):
        for part in snapshot if isinstance(snapshot, tuple) else snapshot.__code__.co_consts:
            yield from numbers(part)
