"""Defines `torch.ops.moe_mx`. To `torch.compile` an operator is opaque, so kernels are chosen at run time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from moe_mx.torch_internals import has_dispatch_mode, is_plain

Tensors = Sequence[Any]  # each a tensor or None

# `torch.library.custom_op` would be shorter, but costs about six times as much a call.
_library = torch.library.Library("moe_mx", "FRAGMENT")
# An operator that writes to an argument cannot return None, so it returns an empty tensor of this many dimensions.
ABSENT = 5


def _register(schema: str, run: Callable[..., Any], fake: Callable[..., Any], flops: Callable[..., int] | None) -> Any:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_mx::{name}", fake, lib=_library)
    packet = getattr(torch.ops.moe_mx, name)
    if flops:
        register_flop_formula(packet, get_raw=True)(lambda *args, **_: flops(*args))
    return packet.default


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
    return _register(name + torch.library.infer_schema(run, mutates_args=mutates), run, fake, flops)


def tensors_named(names: Sequence[str], prefix: str = "") -> str:
    """Optional tensors, as a schema lists them."""
    return ", ".join(f"Tensor? {prefix}{name}" for name in names)


def operator(
    signature: str,
    results: int,
    run: Callable[..., Tensors],
    fake: Callable[..., Tensors],
    flops: Callable[..., int] | None = None,
) -> Callable[..., Tensors]:
    """Like `define`, for a pass whose results may be None.

    Where nothing is watching, a call goes straight to `run`, as the dispatcher takes a third of a launch plan's time.
    """

    def filled(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
        return lambda *args: tuple([args[0].new_empty((0,) * ABSENT) if x is None else x for x in function(*args)])

    op = _register(f"{signature} -> ({', '.join(['Tensor'] * results)})", filled(run), filled(fake), flops)

    tensors = signature.count("Tensor")  # which come first

    def call(*args: Any) -> Tensors:
        watched = torch.compiler.is_compiling() or has_dispatch_mode()
        if watched or not all([is_plain(x) for x in args[:tensors] if x is not None]):
            return [None if x.ndim == ABSENT else x for x in op(*args)]
        return run(*args)

    return call
