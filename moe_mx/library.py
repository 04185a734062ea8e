"""Defines `torch.ops.moe_mx`. To `torch.compile` an operator is opaque, so kernels are chosen at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from moe_mx.kernels.plans import UNUSUAL

# `torch.library.custom_op` would be shorter, but costs about six times as much a call.
_library = torch.library.Library("moe_mx", "FRAGMENT")


def some_of(results: Sequence[Tensor | None]) -> Any:
    """An operator's results, with None for those that are not wanted. Its caller may get empty tensors for them."""
    return tuple(results)


def _without_none(run: Callable[..., Any]) -> Callable[..., Any]:
    def filled(*args: Any, **options: Any) -> Any:
        results = run(*args, **options)
        return tuple([args[0].new_empty(0) if x is None else x for x in results]) if type(results) is tuple else results

    return filled


def define(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    mutates: tuple[str, ...] = (),
    flops: Callable[..., int] | None = None,
) -> Any:
    """Makes an operator of `run`, whose annotations give the schema. `fake` returns empty results of the same form.

    flops: the floating-point operations of a call, from its arguments.
    """
    schema = torch.library.infer_schema(run, mutates_args=mutates)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, _without_none(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_mx::{name}", _without_none(fake), lib=_library)
    packet = getattr(torch.ops.moe_mx, name)
    if flops:
        register_flop_formula(packet, get_raw=True)(lambda *args, **_: flops(*args))
    return packet.default


def _are_ordinary(values: Sequence[Any]) -> bool:
    """Whether every tensor is plain memory, unlike a meta, fake, batched or distributed one."""
    for value in values:
        if value is None or type(value) in (str, bool, torch.dtype):
            continue
        if type(value) is list:
            if not _are_ordinary(value):
                return False
        elif torch._C._dispatch_keys(value).raw_repr() & UNUSUAL:
            return False
    return True


def direct(op: Any, run: Callable[..., Any]) -> Callable[..., Any]:
    """Calls `run` in place of its operator where nothing is watching. The dispatcher is a third of a replay's time."""

    def call(*args: Any) -> Any:
        watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or not _are_ordinary(args)
        return op(*args) if watched else run(*args)

    return call
