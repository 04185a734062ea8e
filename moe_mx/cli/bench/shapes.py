"""The shapes that the benchmarks run, and the loads on their experts."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

SPREAD = 0.3  # loads lie within this share of their mean


class OpShape(NamedTuple):
    m: int
    k: int
    n: int
    experts: int


class LayerShape(NamedTuple):
    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    activation: str | Callable[[Tensor], Tensor] = "swiglu"
    bias: bool = False

    @property
    def load(self) -> float:
        """The mean number of tokens per expert."""
        return self.tokens * self.top_k / self.experts

    def at_load(self, load: int) -> "LayerShape":
        return self._replace(tokens=max(1, load * self.experts // self.top_k))


class LinearShape(NamedTuple):
    tokens: int
    inputs: int
    outputs: int


LARGE_OPS = {
    "llama4": OpShape(65536, 5120, 8192, 8),
    "dsv3-up": OpShape(65536, 7168, 4096, 8),
    "dsv3-down": OpShape(65536, 2048, 7168, 8),
    "mixtral-up": OpShape(32768, 4096, 28672, 8),
    "qwen3-235b-up": OpShape(131072, 4096, 3072, 16),
}
OPS = LARGE_OPS | {
    "qwen3-30b-up": OpShape(131072, 2048, 1536, 128),
    "gpt-oss-up": OpShape(65536, 2880, 5760, 16),
    "gpt-oss-down": OpShape(131072, 2880, 2880, 16),
    "mixtral-down": OpShape(32768, 14336, 4096, 8),
    "glm4.5-up": OpShape(98304, 5120, 3072, 20),
}
LARGE_LAYERS = {
    "llama4": LayerShape(65536, 5120, 8192, 8, 1),
    "dsv3": LayerShape(8192, 7168, 2048, 8, 8),
    "mixtral": LayerShape(16384, 4096, 14336, 8, 2),
    "qwen3-30b": LayerShape(16384, 2048, 768, 128, 8),
    "gpt-oss": LayerShape(16384, 2880, 2880, 32, 4),
}
LAYERS = LARGE_LAYERS | {
    "gpt-oss-real": LARGE_LAYERS["gpt-oss"]._replace(activation="gpt_oss", bias=True),
    "olmoe": LayerShape(16384, 2048, 1024, 64, 8),
    "qwen3-next": LayerShape(16384, 2048, 512, 512, 10),
    # The rows that reach one rank under expert parallelism.
    "qwen3-30b-rank": LayerShape(16384, 2048, 768, 16, 1),
    "dsv3-rank": LayerShape(8192, 7168, 2048, 8, 1),
}
LINEARS = {"mlp-up": LinearShape(4096, 4096, 14336), "projection": LinearShape(4096, 2048, 4096)}

SWEPT_LAYERS = ("qwen3-30b", "dsv3", "mixtral")
SWEPT_LOADS = (16, 64, 128, 256, 512, 1024)
_BETWEEN = [(load, 0.0) for load in (32, 96, 192, 384, 768)]
_SKEWED = [(load, 0.5) for load in (64, 256, 1024)]
# The (load, skew) points that the sweep leaves out. Every token picks all of dsv3's experts, so it cannot be skewed.
OTHER_POINTS = {
    "olmoe": [(load, 0.0) for load in SWEPT_LOADS],
    "qwen3-next": [(load, 0.0) for load in SWEPT_LOADS],
    "qwen3-30b": _BETWEEN + _SKEWED,
    "dsv3": _BETWEEN,
    "mixtral": _BETWEEN + _SKEWED,
}
CHANGING_LOADS = {"qwen3-30b": (128, 256, 1024), "qwen3-30b-rank": (256, 1024, 4096), "dsv3-rank": (256, 1024, 4096)}
HOST_BOUND = LayerShape(512, 256, 128, 4, 1)  # so small that the GPU always waits


def _shares(experts: int, skew: float) -> Tensor:
    """Each expert's share of the load. With a skew, that is the first one's."""
    shares = 1 + SPREAD * (2 * torch.rand(experts, dtype=torch.float64) - 1)
    if skew and experts > 1:
        shares[1:] *= (1 - skew) / shares[1:].sum()
        shares[0] = skew
    return shares / shares.sum()


def group_ends(shape: OpShape, skew: float) -> Tensor:
    return (_shares(shape.experts, skew).cumsum(0) * shape.m).round().int()


def aligned_ends(ends: Tensor, multiple: int = 128) -> Tensor:
    """The nearest groups that other libraries run best on."""
    return torch.cat([(ends[:-1] + multiple // 2) // multiple * multiple, ends[-1:]]).minimum(ends[-1])


def choices(shape: LayerShape, skew: float, device: torch.device) -> Tensor:
    """[tokens, k] distinct experts, drawn by their shares."""
    shares = _shares(shape.experts, skew).float().clamp(min=1e-20).to(device)
    return torch.multinomial(shares.expand(shape.tokens, -1), shape.top_k)
