"""The values that an export holds for one projection, and what rounding does to an adapter's update."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_mx.config import encode, resolve
from moe_mx.formats.codes import Codes
from moe_mx.formats.merging import NEAR_CODES, merged, steps_from_codes, stochastic_bfloat16
from moe_mx.integrations.checkpoints.writing.experts import Projection
from moe_mx.kernels import ops
from moe_mx.kernels.operands import BLOCK, TILE, Region

# Codes [experts, out, in] with their scales, or bfloat16 values with None. Either may have the padding of the module.
Rounded = tuple[Tensor, Tensor | None]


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


def _values(x: Tensor | Codes) -> Tensor:
    return x.values() if isinstance(x, Codes) else x.float()


def _nearest(x: Tensor | Codes, format: str, projection: Projection) -> Tensor | Codes:
    """Floats get the codes that a forward pass under shared scales multiplies. MXFP8 stays in tiles until written."""
    if format == "bf16":
        return x.values(torch.bfloat16) if isinstance(x, Codes) else x.bfloat16()
    element, config = "e2m1" if format == "e2m1" else "e4m3", projection.config
    if not isinstance(x, Codes):
        x = Codes.of(x, "e2m1" if config.weights == "e2m1" else element, config.rounding)
    fits = x.format == element and (format == "e4m3" or not x.scales.is_floating_point())
    return x if fits else Codes.of(x.values(), element)


def _in_blocks(x: Tensor | Codes, projection: Projection) -> Rounded | None:
    """MXFP8 of weights whose forward pass has a scale for each block, which one for a tile might round."""
    config = projection.config
    if isinstance(x, Codes) or config.weights == "e2m1":
        if isinstance(x, Codes) and x.format == "e4m3":
            return None
        return ops.quantize(_values(_nearest(x, "e2m1", projection)), Region.BLOCK, "rceil", "auto")
    strict = resolve(encode(config), x.device).tile is Region.BLOCK
    return ops.quantize(x, Region.BLOCK, config.rounding, "auto") if strict else None


def _written(x: Tensor | Codes, format: str) -> Rounded:
    if not isinstance(x, Codes):
        return x, None
    if format == "mxfp8":
        _, rows, depth = x.shape
        scales = x.scales.repeat_interleave(TILE, 1)[:, :rows].repeat_interleave(TILE // BLOCK, 2)
        return x.codes, scales[..., : depth // BLOCK]
    return x.codes, x.float_scales() if format == "e4m3" else x.scales


def rounded(
    projection: Projection, format: str, stochastic: bool, survival: dict[str, Survival], dtype: torch.dtype
) -> Iterator[tuple[slice, Rounded]]:
    """A few experts at a time. If there is an update, the last step records how much of it survives.

    dtype: of the format "bf16", where nothing is merged.
    """
    update, noise, sums = projection.update(), None, []
    # Codes that leave as they are need no room, and so no runs.
    as_held = projection.frozen and projection.frozen.format == format and update is None and not projection.sharded
    for experts in [slice(0, projection.shape[0])] if as_held else projection.runs():
        source = projection.read(experts)
        floats = not isinstance(source, Codes)
        untouched = update is None and not (stochastic and floats and projection.config.weights != "e2m1")
        if untouched and format == "bf16":
            yield experts, (source.values(dtype) if isinstance(source, Codes) else source.to(dtype), None)
            continue
        if untouched and format == "mxfp8" and (blocks := _in_blocks(source, projection)):
            yield experts, blocks
            continue
        result = base = _nearest(source, format, projection)
        if not untouched:
            before = _values(base)
            if stochastic and noise is None:
                noise = torch.Generator(before.device).manual_seed(zlib.crc32(projection.key.encode()))
            with torch.autocast(before.device.type, enabled=False):
                delta = torch.zeros_like(before) if update is None else update.b[experts] @ update.a[experts]
            result = _with_update(source, base, delta, noise, format, projection)
            change = _values(result) - before
            pairs = (delta, delta), (delta, change), (change, change)
            sums.append(torch.stack([(x * y).sum(dtype=torch.float64) for x, y in pairs]))
            del before, delta, change, pairs
        yield experts, _written(result, format)
    if update is not None:
        survival[projection.key] = Survival(*torch.stack(sums).sum(0).tolist())


def _with_update(
    source: Tensor | Codes,
    base: Tensor | Codes,
    delta: Tensor,
    noise: torch.Generator | None,
    format: str,
    projection: Projection,
) -> Tensor | Codes:
    """base: the source, rounded to nearest."""
    if not isinstance(base, Codes):
        total = _values(source) + delta
        return total.bfloat16() if noise is None else stochastic_bfloat16(total, noise)
    if isinstance(source, Codes):
        return merged(base, delta, noise)
    if noise is None:
        return _nearest(source + delta, format, projection)
    # What floats hold beyond their codes may be an update too, which an earlier merge put there.
    return merged(base, source + delta - base.values(), noise)


def tuned_from_codes(projections: Iterable[Projection], format: str) -> bool:
    """Whether floats lie close to the format's codes but not on them, as after a small tuning of a quantized model.

    Rounding those to nearest gives the old codes back.
    """
    for projection in projections:
        samples = []
        for experts in projection.runs():
            w = projection.read(experts)
            assert isinstance(w, Tensor)
            samples.append(w[:, :16, :256].clone())
        if 0 < steps_from_codes(torch.cat(samples), "e2m1" if format == "e2m1" else "e4m3") < NEAR_CODES:
            return True
    return False
