"""What a user can choose about the numerics and the kernels."""

import functools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from moe_mx.checks import check_choice
from moe_mx.kernels.operands import Region
from moe_mx.kernels.registry import arch_of

BACKENDS = ("auto", "cuda", "triton", "torch")
ROUNDINGS = ("rceil", "floor")
# These have FP8 tensor cores that know no block scales.
SHARING_ARCHS = ("sm_89", "sm_90")


@dataclass(frozen=True)
class Config:
    """How expert GEMMs are quantized and run.

    scales: "strict" gives each 32 values their own scale. "shared" gives a region of them the largest of those,
        which is what makes Hopper fast. "auto" is "shared" on sm_89 and sm_90 and "strict" elsewhere.
    rounding: "rceil" picks the smallest scale that clips nothing; "floor" is the OCP rule.
    wgrad: "high" computes the weight gradient from unquantized operands.
    backend: "auto" takes the best kernel that can run. Any other raises if it cannot.
    saved: "mxfp8" saves the fused layer's pre-activation for backward in MXFP8, at about half the bytes.
    weights: "e2m1" rounds the weights to MXFP4 for forward and dgrad. Their gradient passes straight through.
    """

    scales: Literal["auto", "strict", "shared"] = "auto"
    rounding: Literal["rceil", "floor"] = "rceil"
    wgrad: Literal["mxfp8", "high"] = "mxfp8"
    backend: Literal["auto", "cuda", "triton", "torch"] = "auto"
    saved: Literal["high", "mxfp8"] = "high"
    weights: Literal["e4m3", "e2m1"] = "e4m3"

    def __post_init__(self) -> None:
        check_choice("scales", self.scales, ("auto", "strict", "shared"))
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("wgrad", self.wgrad, ("mxfp8", "high"))
        check_choice("backend", self.backend, BACKENDS)
        check_choice("saved", self.saved, ("high", "mxfp8"))
        check_choice("weights", self.weights, ("e4m3", "e2m1"))


DEFAULT = Config()


@dataclass(frozen=True, repr=False)
class Unquantized(Config):
    """Takes the place of `before` in experts whose merged adapters a quantized pass would round away."""

    before: Config = DEFAULT
    wgrad: Literal["high"] = "high"  # which takes the generic route, and sends floats between ranks

    def __repr__(self) -> str:
        return "unquantized"


def config_or_default(config: Config | None) -> Config:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config is a {type(config).__name__}, but must be a moe_mx.Config or None")
    return DEFAULT if config is None else config


def config_to_hold(config: Config | None) -> Config:
    """A module's own copy. `torch.compile` takes an attribute that is also a global for that global, with no guard."""
    return replace(config_or_default(config))


def encode(config: Config) -> str:
    """A Config as a string, which a torch operator can take."""
    return f"{config.scales},{config.rounding},{config.wgrad},{config.backend},{config.saved},{config.weights}"


class Settings(NamedTuple):
    """A Config as it applies to one device."""

    row: Region  # of x in forward, and of dy in dgrad and wgrad
    tile: Region  # of the weights, and of x in wgrad
    rounding: str
    high_wgrad: bool
    backend: str
    saves_codes: bool
    weights: str  # the format that master weights are rounded to


@functools.cache
def resolve(encoded: str, device: torch.device) -> Settings:
    scales, rounding, wgrad, backend, saved, weights = encoded.split(",")
    shared = scales == "shared" or (scales == "auto" and arch_of(device) in SHARING_ARCHS)
    row, tile = (Region.ROW, Region.TILE) if shared else (Region.BLOCK, Region.BLOCK)
    return Settings(row, tile, rounding, wgrad == "high", backend, saved == "mxfp8", weights)
