"""The weight operand: one projection of every expert, however it is stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.formats.codes import Codes
from moe_mx.kernels import ops
from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.operands import TILE, TILE_SCALES, Operand, Region, StoredWeights, ceil_div


class LowRank(NamedTuple):
    """An update `b @ a` of each expert's matrix, which is multiplied beside it and never added to it."""

    a: Tensor  # floats [E, rank, in]; kernels read it without a copy if it is contiguous
    b: Tensor  # [E, out, rank], in a's dtype; likewise if its transpose is


class Slots(NamedTuple):
    """A `Weight`'s tensors as they cross the border of an operator, or one thing about each, such as its gradient."""

    master: Any = None
    bias: Any = None
    lora_a: Any = None
    lora_b: Any = None
    codes: Any = None
    scales: Any = None

    def without_bias(self) -> "Slots":
        return Slots(self.master, None, *self[2:])

    def wanted(self) -> tuple[bool, bool, bool]:
        """Of flags: whether the gradients of the master, of the bias and of the factors are."""
        return self.master, self.bias, self.lora_a or self.lora_b


class Weight(NamedTuple):
    """Matrices [E, out, in], of any strides. GEMMs multiply the codes if there are any, and else the master."""

    master: Tensor | None  # floats, which get the gradient
    bias: Tensor | None = None  # [E, out]
    main_grad: Tensor | None = None  # float32 [E, out, in]: receives the gradient in the master's place
    codes: Tensor | None = None  # uint8; e2m1 packs two a byte along `in`
    scales: Tensor | None = None  # one for each tile, e8m0 or float32, or e8m0 for each block of 32 along `in`
    format: str = "e4m3"  # of the codes; with a scale for each tile, always e4m3
    low_rank: LowRank | None = None

    @classmethod
    def of(cls, slots: Sequence[Any], format: str, main_grad: Tensor | None = None) -> "Weight":
        """The inverse of `slots`."""
        master, bias, a, b, codes, scales = slots
        return cls(master, bias, main_grad, codes, scales, format, None if a is None else LowRank(a, b))

    def slots(self) -> Slots:
        a, b = self.low_rank or (None, None)
        return Slots(self.master, self.bias, a, b, self.codes, self.scales)

    @property
    def data(self) -> Tensor:
        """The tensor that GEMMs read."""
        data = self.master if self.codes is None else self.codes
        assert data is not None
        return data

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, out, width = (self.data if self.master is None else self.master).shape
        return experts, out, width if self.master is not None else width * 8 // FORMATS[self.format].bits

    @property
    def by_tile(self) -> bool:
        experts, out, width = self.shape
        tiles = experts, ceil_div(out, TILE), ceil_div(width, TILE)
        return self.format == "e4m3" and self.scales is not None and self.scales.shape == tiles

    def values(self) -> Tensor:
        """As floats. bfloat16 holds every MX value, but for bits below 2^-133."""
        if self.codes is None or self.scales is None:
            return self.data
        if self.by_tile:
            return Codes(self.codes, self.scales, self.format).values()
        return ops.dequantize(self.codes, self.scales, self.shape[2], self.format, torch.bfloat16, "auto")

    def stored(self, transposed: bool, s: Settings) -> StoredWeights:
        """[E, out, in] for forward, or transposed for dgrad."""
        if self.reads_codes(s):
            w = StoredWeights(self.data, self.scales, None if self.by_tile else 2)
        else:
            w = StoredWeights(self.values())
        return w.transposed() if transposed else w

    def reads_codes(self, s: Settings) -> bool:
        """Whether GEMMs read the codes as they are, in either orientation."""
        return self.by_tile or (self.format == "e2m1" and s.tile is Region.TILE)

    def operand(self, transposed: bool, s: Settings) -> Operand | None:
        """Forward's operand, for codes with a scale for each block. A GEMM reads all others as they are `stored`."""
        if self.scales is None or transposed or self.reads_codes(s):
            return None
        if self.format != "e4m3" or s.tile is not Region.BLOCK:
            # Under rceil, quantizing values that are MX already changes none but by sharing their scales.
            return ops.quantize_weights(self.values(), s.tile, "rceil", s.backend)
        experts, out, width = self.shape
        tiles = experts, ceil_div(out, TILE), ceil_div(width, TILE), TILE_SCALES
        return Operand.of_codes(self.data, ops.to_blocked(self.scales, s.backend).view(tiles), Region.BLOCK)

    def empty_gradient(self) -> Tensor:
        """Room for the master's gradient in its own layout, which autograd then keeps without a copy."""
        assert self.master is not None
        experts, out, width = self.master.shape
        if self.master.stride(1) < self.master.stride(2):
            return self.master.new_empty((experts, width, out)).mT
        return self.master.new_empty((experts, out, width))


def prepared(slots: Sequence[Any], format: str, s: Settings, transposed: bool = False) -> tuple[Sequence[Any], str]:
    """`Slots` and their format for a pass: with a float32 bias, and with codes if the master is multiplied in MXFP4.

    transposed: the master is [E, in, out].
    """
    master, bias, a, b, codes, scales = slots
    if s.weights != "e4m3" and codes is None:
        backend, format = "auto" if s.backend == "cuda" else s.backend, "e2m1"  # CUDA has no quantizer for e2m1
        codes, scales = ops.quantize(master.mT if transposed else master, Region.BLOCK, s.rounding, backend, format)
    return (master, None if bias is None else bias.float().contiguous(), a, b, codes, scales), format
