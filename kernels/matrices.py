"""The operands of a dense product, and the traits by which its kernels are chosen."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_mx.kernels.operands import Region

MX_SCALES = "MX scales"
BLOCK_SCALES = "float32 block scales"
TENSOR_SCALES = "one scale a tensor"
NO_SCALES = "no scales"
K_MAJOR = "both contiguous along K"
SIZES_OF_16 = "K and N multiples of 16"
BLOCKS_OF_32 = "blocks a multiple of 32 deep"
SOME_E4M3 = "an e4m3 operand"
TRAITS = (MX_SCALES, BLOCK_SCALES, TENSOR_SCALES, NO_SCALES, K_MAJOR, SIZES_OF_16, BLOCKS_OF_32, SOME_E4M3)


class Matrix(NamedTuple):
    """[rows, depth] values of any strides. The product sums over the depth."""

    data: Tensor  # floats or FP8; for e2m1, uint8 with two values a byte
    format: str  # "e4m3", "e5m2", "e2m1", "bf16", "fp16" or "fp32"
    depth: int
    scales: Tensor | None = None  # uint8 (MX) or float32, one for each block
    block: tuple[int, int] | None = None  # the rows and depth under one scale; None for the whole matrix
    region: Region = Region.BLOCK  # across which MX scales are known to be equal

    @property
    def scaling(self) -> str:
        if self.scales is None:
            return NO_SCALES
        if self.scales.dtype == torch.uint8:
            return MX_SCALES
        return BLOCK_SCALES if self.block else TENSOR_SCALES


def traits_of(a: Matrix, b: Matrix) -> tuple[str, ...]:
    holds = {
        K_MAJOR: a.data.stride(1) == b.data.stride(1) == 1,
        SIZES_OF_16: all(size and size % 16 == 0 for size in (b.depth, len(b.data))),
        BLOCKS_OF_32: a.scaling == BLOCK_SCALES and a.block is not None and a.block[1] % 32 == 0,
        SOME_E4M3: a.scaling == TENSOR_SCALES and "e4m3" in (a.format, b.format),
    }
    return (a.scaling, *(trait for trait, true in holds.items() if true))


def finish(product: Tensor, alpha: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """alpha * product + bias, in place of `product`."""
    if alpha is not None:
        product *= alpha
    if bias is not None:
        product += bias
    return product.to(dtype)
