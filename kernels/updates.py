"""What the optimizer's kernels exchange, and the two-byte form of a trainable weight.

That form is an e4m3 code and a signed byte, the remainder, in 256ths of a step between codes. The code's 7 bits of
magnitude times 256, plus the remainder, are the bits of a float with e4m3's exponent and 11 bits of mantissa.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WORD_SHIFT = 12  # moves those 15 bits to their place in a float32, subnormals included
WORD_UNIT = 2.0**120  # what that float32 lacks, as its exponent has another bias
LEAST_SQUARES = 1e-30  # a tile rests unless its gradient's squares sum to more
TINY = 1e-36  # under a root, for a row or column that has never had a gradient
MIX = 0x2C1B3C6D, 0x297A2D39  # the multipliers of the hash that makes the rounding noise


class Trained(NamedTuple):
    """Matrices and their optimizer state, tile by tile. All are contiguous, and only the order of elements counts."""

    weights: Tensor  # float32, bfloat16, or uint8 codes
    remainder: Tensor | None  # int8, for each code
    scales: Tensor | None  # for each tile of codes: e8m0, or float32
    velocity: Tensor | None  # like weights that are floats: the running mean of their updates, if they have momentum
    moments: Tensor  # float32, 256 a tile: running means of the sum of g^2 over each row, and then over each column
    steps: Tensor  # int32, for each tile: the updates that it has had
    seeds: Tensor  # int32, for each tile
    skipped: Tensor  # int64 [1]: counts the tiles whose gradient was not finite


class Rates(NamedTuple):
    lr: float
    weight_decay: float
    momentum: float
    beta: float

    def for_kernels(self) -> dict[str, float]:
        """Worked out in float64. decay is the share of a weight that goes, and a gain is 1 less its beta."""
        lr, weight_decay, momentum, beta = self
        return {
            "lr": lr,
            "decay": lr * weight_decay,
            "momentum": momentum,
            "momentum_gain": 1 - momentum,
            "log2_momentum": math.log2(momentum) if momentum else -1e3,
            "beta": beta,
            "gain": 1 - beta,
            "log2_beta": math.log2(beta) if beta else -1e3,
        }


def joined(codes: Tensor, remainder: Tensor) -> Tensor:
    """Their float32 values, before the tile's scale."""
    wide = codes.int()
    size = (((wide & 0x7F) << 8) + remainder) << WORD_SHIFT
    return (size | (wide >> 7 << 31)).view(torch.float32) * WORD_UNIT


def words(scaled: Tensor, noise: Tensor | int) -> Tensor:
    """The 15 bits of each float32's magnitude, rounded down once `noise` 4096ths of the last bit are added."""
    return ((scaled.abs() / WORD_UNIT).view(torch.int32) + noise) >> WORD_SHIFT


def mantissas(scales: Tensor) -> Tensor:
    """Of float32 scales, from 1 up to 2. Training changes only a scale's exponent, which rounds nothing."""
    return (scales.view(torch.int32) & 0x7FFFFF | 127 << 23).view(torch.float32)
