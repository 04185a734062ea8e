"""Adding an update to weights that are codes already, with as little new rounding as their format allows."""

import torch
from torch import Tensor

from moe_mx.formats.codes import REGIONS, Codes
from moe_mx.kernels.formats import FORMATS


def _step(size: Tensor, format: str) -> Tensor:
    """The distance between the format's values around each magnitude."""
    least = 2.0 ** (1 - FORMATS[format].bias)
    power = (size.clamp(min=least).view(torch.int32) & 0x7F800000).view(torch.float32)
    return power / (1 << FORMATS[format].mantissa_bits)


def merged(base: Codes, update: Tensor, noise: torch.Generator | None) -> Codes:
    """base + update, rounded to the nearest value, or stochastically with `noise`.

    A region keeps its scale, so a weight that the update does not move keeps its value. The scale doubles only when
    clipping would move the largest weight further than rounding can.
    """
    total, largest = base.values() + update, FORMATS[base.format].largest
    amax = torch.nn.functional.max_pool2d(total.abs(), REGIONS[base.format].value, ceil_mode=True)
    limit = largest + _step(torch.tensor(largest), base.format).item() / 2
    scales = base.float_scales().double().clamp(min=2.0**-127)
    scales = (scales * (amax / (scales * limit)).log2().ceil().clamp(min=0).exp2()).float()

    scaled = total / base.spread(scales)
    step = _step(scaled.abs(), base.format)
    steps = scaled / step
    if noise is None:
        steps = steps.round()
    else:
        # float32 scales leave a weight a few bits off its own code, which must not count as a part of the update.
        steps = torch.where((steps - steps.round()).abs() < 1e-5, steps.round(), steps)
        steps = steps.floor() + (torch.rand(steps.shape, generator=noise, device=steps.device) < steps - steps.floor())
    rounded = (steps * step).clamp(-largest, largest)
    if base.format == "e2m1":
        return Codes.of(rounded * base.spread(scales), "e2m1")
    scales = scales if base.scales.is_floating_point() else scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return Codes(rounded.to(torch.float8_e4m3fn).view(torch.uint8), scales, "e4m3")


def stochastic_bfloat16(x: Tensor, noise: torch.Generator) -> Tensor:
    """float32 values, each rounded to one of its two neighbours so that the mean is exact."""
    below = torch.randint(1 << 16, x.shape, generator=noise, device=x.device, dtype=torch.int32)
    return ((x.view(torch.int32) + below) & -(1 << 16)).view(torch.float32).bfloat16()


NEAR_CODES = 0.18  # steps. Floats that never were codes are a quarter of a step from one, on average.


def steps_from_codes(w: Tensor, format: str) -> float:
    """How far floats lie from the format's nearest values under any power of two, on average."""
    w = w.float().abs()
    steps = w.frexp().mantissa * (2 << FORMATS[format].mantissa_bits)
    return (steps - steps.round()).abs()[w > w.mean()].mean().item()  # an update moves the small weights by many steps
