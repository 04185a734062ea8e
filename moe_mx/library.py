"""Defines `torch.ops.moe_mx`. To `torch.compile` an operator is opaque, so kernels are chosen at run time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

# `torch.library.custom_op` would be shorter, but costs about six times as much a call.
_library = torch.library.Library("moe_mx", "FRAGMENT")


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
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"moe_mx::{name}", fake, lib=_library)
    packet = getattr(torch.ops.moe_mx, name)
    if flops:
        register_flop_formula(packet, get_raw=True)(lambda *args, **_: flops(*args))
    return packet.default
