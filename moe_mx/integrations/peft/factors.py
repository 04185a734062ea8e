"""Reads the LoRA factors of each expert from the two matrices in which PEFT keeps them."""

import copy
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moe_mx.formats.weight import LowRank


def active_adapters(wrapper: Any) -> list[str]:
    """Those whose update is not in the weights, and is to be added to them."""
    if wrapper.disable_adapters or wrapper.merged:
        return []
    return [name for name in wrapper.active_adapters if name in wrapper.lora_A]


def _by_expert(wrapper: Any, name: str) -> tuple[Tensor, Tensor]:
    a = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1)) * wrapper.scaling[name]
    return a, wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 1, 0)


def find_orientation(wrapper: Any) -> None:
    """Whether PEFT adds B A to the parameter, or its transpose. Its update for a pair of tiny factors shows which."""
    tiny, experts = copy.copy(wrapper), wrapper.num_experts
    a, b = (torch.arange(2.0 * experts * width, device="cpu") % 7 for width in (3, 5))
    vars(tiny).update(
        lora_A={"": SimpleNamespace(weight=a.view(-1, 3))},
        lora_B={"": SimpleNamespace(weight=b.view(5, -1))},
        scaling={"": 2.0},
        get_param=lambda: a,
    )
    (rows, columns), theirs = _by_expert(tiny, ""), tiny.get_delta_weight("").squeeze(0).tolist()
    ours = (columns.mT @ rows).squeeze(0)
    if theirs not in (ours.tolist(), ours.mT.tolist()):
        raise NotImplementedError("this PEFT lays out the LoRA factors of experts in a new way: upgrade moe_mx")
    wrapper.moe_mx_adds_ba = theirs == ours.tolist()


def factors(wrapper: Any, names: list[str], transposed: bool, dtype: torch.dtype) -> LowRank:
    """Several adapters are one, of the sum of their ranks. transposed: the weights are [E, in, out]."""
    pairs = []
    if not hasattr(wrapper, "moe_mx_adds_ba"):
        find_orientation(wrapper)
    out_by_in = wrapper.moe_mx_adds_ba != transposed
    for name in names:
        a, b = _by_expert(wrapper, name)
        # Both are [E, rank, width], so that a kernel reads either along its rows.
        pairs.append([x.to(dtype, memory_format=torch.contiguous_format).contiguous() for x in (a, b)])
    a, b = pairs[0] if len(pairs) == 1 else (torch.cat(parts, 1) for parts in zip(*pairs, strict=True))
    return LowRank(a, b.mT) if out_by_in else LowRank(b, a.mT)
