"""The codes that an export holds for one projection, and what rounding does to an adapter's update."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from moe_mx.formats.codes import Codes, batches
from moe_mx.formats.merging import merged
from moe_mx.formats.weight import LowRank
from moe_mx.integrations.quantizing import config_of, floats_of
from moe_mx.nn.frozen import codes_of, frozen_of


@dataclass
class Survival:
    """Compares an adapter's update with the change that merging it made to the exported values."""

    update: float = 0.0  # its squared norm
    along: float = 0.0  # its dot product with the change
    change: float = 0.0  # the change's squared norm

    @property
    def share(self) -> float:
        return self.along / self.update if self.update else 1.0

    @property
    def noise(self) -> float:
        """The rest of the change, relative to the update."""
        return (max(self.change - self.share * self.along, 0.0) / self.update) ** 0.5 if self.update else 0.0

    def __add__(self, other: "Survival") -> "Survival":
        return Survival(self.update + other.update, self.along + other.along, self.change + other.change)


def _in_format(codes: Codes, format: str) -> Codes:
    return codes if codes.format == format else Codes.of(codes.values(), format)


def rounded(
    module: nn.Module, name: str, format: str, update: LowRank | None, noise: Any
) -> Iterator[tuple[Codes, Survival]]:
    """A few experts at a time. noise: the seed of stochastic rounding, or None to round to nearest."""
    frozen, config = frozen_of(module), config_of(module)
    device = module.get_parameter(name).device
    generator = None if noise is None else torch.Generator(device).manual_seed(noise)
    if frozen and update:
        update = frozen.pad_factors(name, update)

    def from_floats(w: torch.Tensor) -> Codes:
        first = "e2m1" if config.weights == "e2m1" else format
        return _in_format(Codes.of(w, first, config.rounding), format)

    for experts in batches(frozen.stored_shape(name) if frozen else floats_of(module, name).shape):
        master = None if frozen else floats_of(module, name)[experts]
        base = _in_format(codes_of(module, name).part(experts), format) if master is None else from_floats(master)
        if update is None:
            yield base, Survival()
            continue
        with torch.autocast(device.type, enabled=False):
            delta = update.b[experts] @ update.a[experts]
        if not delta.isfinite().all():
            raise ValueError(f"the adapter of {name} holds NaN or Inf, so it cannot be merged")
        # Master weights lie anywhere between two codes, so the nearest code of their sum keeps the update on average.
        result = merged(base, delta, generator) if master is None or generator else from_floats(master + delta)
        change = result.values() - base.values()
        pairs = (delta, delta), (delta, change), (change, change)
        yield result, Survival(*((x * y).sum(dtype=torch.float64).item() for x, y in pairs))
