"""The element formats of MX."""

from typing import NamedTuple

import torch


class Format(NamedTuple):
    bits: int
    mantissa_bits: int
    bias: int
    largest: float
    largest_bits: int  # `largest` as a float32
    nan_code: int  # what a quantizer writes under scale 255
    dtype: torch.dtype  # of `MXTensor.data`

    def bytes_for(self, values: int) -> int:
        return (values * self.bits + 7) // 8


FORMATS = {
    "e4m3": Format(8, 3, 7, 448.0, 0x43E00000, 0x7F, torch.float8_e4m3fn),
    "e5m2": Format(8, 2, 15, 57344.0, 0x47600000, 0x7F, torch.float8_e5m2),
    "e2m1": Format(4, 1, 1, 6.0, 0x40C00000, 0, torch.uint8),
}

# e2m1 values times 2^6 stay below e4m3's largest, and times 2^-8 are still multiples of its least. So a block is exact
# in e4m3, under the largest scale of its tile divided by 2^6, while its own scale is within 2^14 of that largest.
WIDENED_SHIFT, WIDENED_RANGE = 6, 14
