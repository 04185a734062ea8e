"""Weights in the two forms in which they are published and served: block FP8 and MXFP4."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from moe_mx.kernels import ops
from moe_mx.kernels.formats import FORMATS, WIDENED_RANGE
from moe_mx.kernels.operands import BLOCK, TILE, Region, ceil_div

Format = Literal["e4m3", "e2m1"]
REGIONS = {"e4m3": Region.TILE, "e2m1": Region.BLOCK}
VALUES_AT_ONCE = 1 << 26  # bounds the floats that exist beside a stack of codes


def batches(shape: tuple[int, ...]) -> Iterator[slice]:
    """Cuts [E, out, in] into runs of experts that are small enough to hold in float32."""
    step = max(1, VALUES_AT_ONCE // (shape[1] * shape[2]))
    return (slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step))


class Codes(NamedTuple):
    """Matrices [E, out, in].

    format   codes                       scales
    e4m3     uint8 [E, out, in]          [E, out tiles, in tiles]: uint8 e8m0, or any float32
    e2m1     uint8 [E, out, in / 2]      uint8 e8m0 [E, out, in / 32]
    """

    codes: Tensor
    scales: Tensor
    format: str

    @classmethod
    def empty(
        cls, shape: tuple[int, ...], format: str, device: torch.device, scales: torch.dtype = torch.uint8
    ) -> Self:
        (experts, rows, depth), (height, width) = shape, REGIONS[format].value
        codes = torch.empty((experts, rows, FORMATS[format].bytes_for(depth)), dtype=torch.uint8, device=device)
        grid = experts, ceil_div(rows, height), ceil_div(depth, width)
        return cls(codes, codes.new_empty(grid, dtype=scales), format)

    @classmethod
    def of(cls, w: Tensor, format: str, rounding: str = "rceil", backend: str = "auto") -> Self:
        """Floats, rounded as a forward pass under shared scales rounds them."""
        result = cls.empty(w.shape, format, w.device)
        for part in () if w.is_meta else batches(w.shape):
            codes, scales = ops.quantize(w[part].detach(), REGIONS[format], rounding, backend, format)
            result.codes[part] = codes
            result.scales[part] = scales[:, ::TILE, :: TILE // BLOCK] if format == "e4m3" else scales
        return result

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, rows, size = self.codes.shape
        return experts, rows, size * 8 // FORMATS[self.format].bits

    def part(self, experts: slice) -> Self:
        return self._replace(codes=self.codes[experts], scales=self.scales[experts])

    def to(self, device: torch.device) -> Self:
        return self._replace(codes=self.codes.to(device), scales=self.scales.to(device))

    def float_scales(self) -> Tensor:
        return self.scales if self.scales.is_floating_point() else self.scales.view(torch.float8_e8m0fnu).float()

    def spread(self, scales: Tensor) -> Tensor:
        """One number for each scale, repeated for every value under that scale."""
        (_, rows, depth), (height, width) = self.shape, REGIONS[self.format].value
        return scales.repeat_interleave(height, 1)[:, :rows].repeat_interleave(width, 2)[..., :depth]

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        result = self.codes.new_empty(self.shape, dtype=dtype)
        for experts in batches(self.shape):
            part = self.part(experts)
            if self.format == "e2m1":
                result[experts] = ops.dequantize(part.codes, part.scales, self.shape[2], "e2m1", dtype, "auto")
            else:
                result[experts] = part.codes.view(torch.float8_e4m3fn).float() * self.spread(part.float_scales())
        return result

    def exact_in_tiles(self) -> bool:
        """Whether e4m3 under one scale a tile holds every value. This reads the device."""
        if self.format == "e4m3" or self.codes.is_meta:
            return True
        for part in map(self.part, batches(self.shape)):
            scales = part.scales.float()
            grid = TILE, TILE // BLOCK
            largest = torch.nn.functional.max_pool2d(scales, grid, ceil_mode=True)
            largest = largest.repeat_interleave(grid[0], 1).repeat_interleave(grid[1], 2)
            low = largest[:, : scales.shape[1], : scales.shape[2]] - scales > WIDENED_RANGE
            if (part.codes.unflatten(2, (-1, BLOCK // 2))[low] & 0x77).any():  # zeros are exact under any scale
                return False
        return True
