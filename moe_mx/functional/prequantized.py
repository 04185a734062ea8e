"""Turning an `MXTensor` into an operand of `grouped_mm`."""

import dataclasses

import torch
from torch import Tensor

from moe_mx.config import Config
from moe_mx.formats.tensor import MXTensor, quantize


def config_for(x: Tensor | MXTensor, w: Tensor | MXTensor, config: Config) -> Config:
    """Sharing would change values whose scales are not shared already, so "auto" keeps those strict."""
    unshared = (isinstance(x, MXTensor) and x.region == "block") or (isinstance(w, MXTensor) and w.region != "tile")
    return dataclasses.replace(config, scales="strict") if unshared and config.scales == "auto" else config


def values_of(x: MXTensor) -> Tensor:
    """bfloat16 holds every format's values, so this rounds nothing above 2^-133."""
    return x.dequantize(torch.bfloat16)


def parts_of(x: Tensor | MXTensor, region: str | None = None) -> tuple[Tensor, Tensor | None]:
    """Floats and None, or e4m3 codes and scales as uint8, which are shared across `region` if one is given."""
    if isinstance(x, Tensor):
        return x, None
    if x.format != "e4m3" or region not in (None, x.region):
        x = quantize(values_of(x), x.dim, region=region or x.region)
    return x.data.view(torch.uint8), x.scales.view(torch.uint8)
