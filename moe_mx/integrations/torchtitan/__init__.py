"""Overrides for torchtitan: `fused_experts` replaces 0.3's routed experts, and `experts` the GEMMs of 0.3 or 0.4."""

import functools
from dataclasses import dataclass
from typing import Any

import spmd_types
from torch import Tensor
from torchtitan.config.override import derive, override
from torchtitan.models.common import linear, moe

import moe_mx
from moe_mx.functional.projection import GroupedMM

# Tells torchtitan's checker of shardings that the product involves no other rank.
spmd_types.register_local_autograd_function(GroupedMM)


class _QuantizedExperts:
    """Replaces the product of 0.3's `GroupedExperts`."""

    moe_mx_config: moe_mx.Config

    def _grouped_mm(self, *, A: Tensor, B_t: Tensor, offs: Tensor) -> Tensor:
        return moe_mx.grouped_mm(A, B_t, offs=offs, config=self.moe_mx_config)


class _QuantizedLinear:
    """Replaces the product of 0.4's `GroupedLinear`."""

    moe_mx_config: moe_mx.Config

    def _grouped_mm(self, *, input_RI: Tensor, weight_EOI: Tensor, offsets_E: Tensor) -> Tensor:
        return moe_mx.grouped_mm(input_RI, weight_EOI.bfloat16().mT, offs=offsets_E, config=self.moe_mx_config)


STOCK, _MIXIN = (
    (linear.GroupedLinear, _QuantizedLinear)
    if hasattr(linear, "GroupedLinear")
    else (moe.GroupedExperts, _QuantizedExperts)
)


@functools.cache
def subclass(mixin: type, parent: Any) -> Any:
    """`parent` may be a model's own subclass of the stock module, as gpt-oss's with biases is."""

    class Ours(mixin, parent):  # type: ignore[misc]
        @dataclass(kw_only=True, slots=True)
        class Config(parent.Config):  # type: ignore[misc]
            moe_mx_config: moe_mx.Config

        def __init__(self, config: Config) -> None:
            super().__init__(config)
            self.moe_mx_config = config.moe_mx_config

    Ours.__name__ = Ours.__qualname__ = f"MoeMx{parent.__name__}"
    Ours.Config.__qualname__ = f"{Ours.__name__}.Config"
    return Ours


@override(target=STOCK.Config, description="Expert GEMMs in MXFP8, by moe_mx")
def experts(cfg: Any, **options: Any) -> Any:
    """`options` are the fields of `moe_mx.Config`, which the command line takes as JSON after the override's name."""
    if cfg._owner._grouped_mm is not STOCK._grouped_mm:
        raise ValueError(
            f"{cfg._owner.__name__} has a grouped GEMM of its own, which moe_mx would replace: "
            "remove the converter or override that put it in the recipe"
        )
    return derive(cfg, subclass(_MIXIN, cfg._owner).Config, moe_mx_config=moe_mx.Config(**options))


@override(target=moe.RoutedExperts.Config, description="Routed experts as the fused MXFP8 layer of moe_mx")
def fused_experts(cfg: Any, **options: Any) -> Any:
    """Takes the `options` of `experts`."""
    if _MIXIN is not _QuantizedExperts:
        raise NotImplementedError("fused_experts is written for torchtitan 0.3: use the override `experts`")
    from moe_mx.integrations.torchtitan.fused import fused_config

    return fused_config(cfg, moe_mx.Config(**options))
