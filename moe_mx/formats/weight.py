"""The weight operand: one projection of every expert, however it is stored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_mx.config import Settings
from moe_mx.formats.codes import Codes
from moe_mx.formats.reuse import reused
from moe_mx.kernels import ops
from moe_mx.kernels.formats import FORMATS
from moe_mx.kernels.operands import TILE, TILE_SCALES, Groups, Operand, Region, StoredWeights, ceil_div


class LowRank(NamedTuple):
    """An update `b @ a` of each expert's matrix, which is multiplied beside it and never added to it."""

    a: Tensor  # floats [E, rank, in]; kernels read it without a copy if it is contiguous
    b: Tensor  # [E, out, rank], in a's dtype; likewise if its transpose is


class Weight(NamedTuple):
    """Matrices [E, out, in], of any strides. GEMMs multiply the codes if there are any, and else the master."""

    master: Tensor | None  # floats, which get the gradient
    bias: Tensor | None = None  # [E, out]
    main_grad: Tensor | None = None  # float32 [E, out, in]: receives the gradient in the master's place
    codes: Tensor | None = None  # uint8; e2m1 packs two a byte along `in`
    scales: Tensor | None = None  # one for each tile, e8m0 or float32, or e8m0 for each block of 32 along `in`
    format: str = "e4m3"  # of the codes; with a scale for each tile, always e4m3
    operand: Operand | None = None  # set by `ready`
    low_rank: LowRank | None = None

    @classmethod
    def of(cls, tensors: Sequence[Tensor | None], format: str, main_grad: Tensor | None = None) -> "Weight":
        """The inverse of `tensors`."""
        master, bias, codes, scales, *factors = tensors
        return cls(master, bias, main_grad, codes, scales, format, None, LowRank(*factors) if factors else None)  # type: ignore[arg-type]

    def tensors(self, bias: bool = True) -> list[Tensor | None]:
        """What an operator reads, and autograd saves."""
        return [self.master, self.bias if bias else None, self.codes, self.scales, *(self.low_rank or ())]

    def rest(self) -> "Weight":
        """All but what gets a gradient, which an autograd Function must take as arguments of its own."""
        return Weight(None, None, self.main_grad, self.codes, self.scales, self.format)

    def having(self, master: Tensor | None, bias: Tensor | None) -> "Weight":
        """The inverse of `rest`."""
        return Weight(master, bias, self.main_grad, self.codes, self.scales, self.format)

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

    def stored(self, transposed: bool) -> StoredWeights:
        """[E, out, in] for forward, or transposed for dgrad. One scale for a tile serves either way."""
        values, scales = (self.data, self.scales) if self.by_tile else (self.values(), None)
        if transposed:
            return StoredWeights(values.mT, None if scales is None else scales.mT)
        return StoredWeights(values, scales)

    def widened(self, transposed: bool, groups: Groups, backend: str) -> StoredWeights:
        """e2m1 codes as e4m3 with a scale for each tile, for the experts that have rows."""
        assert self.codes is not None and self.scales is not None
        experts, out, width = self.shape
        values = self.codes.new_empty((experts, out, 2 * self.codes.shape[2]))
        scales = self.codes.new_empty((experts, ceil_div(out, TILE), ceil_div(width, TILE)))
        ops.widen(self.codes.contiguous(), self.scales.contiguous(), groups, StoredWeights(values, scales), backend)
        return Weight(None, codes=values[..., :width], scales=scales).stored(transposed)

    def needs_widening(self, s: Settings) -> bool:
        return self.format == "e2m1" and s.tile is Region.TILE

    def _quantized(self, transposed: bool, s: Settings, rounding: str) -> Operand:
        return ops.quantize_weights(self.stored(transposed).values, s.tile, rounding, s.backend)

    def _in_mxfp4(self, s: Settings) -> Operand:
        backend = "auto" if s.backend == "cuda" else s.backend  # CUDA has no quantizer for e2m1
        return Operand(*ops.quantize(self.data, Region.BLOCK, s.rounding, backend, "e2m1"), Region.BLOCK)

    def kept(self, transposed: bool, s: Settings) -> Operand | None:
        """The master's codes, if they exist before the pass: those that `reuse_weights` keeps, or all in MXFP4."""
        if self.codes is not None:
            return None
        if s.weights == "e2m1":
            return reused(self.data, ("e2m1", s.rounding, s.backend), lambda: self._in_mxfp4(s)) or self._in_mxfp4(s)
        how = transposed, s.tile, s.rounding, s.backend
        return reused(self.data, how, lambda: self._quantized(transposed, s, s.rounding))

    def ready(self, kept: Operand | None, transposed: bool, s: Settings, for_several: bool = False) -> "Weight":
        """For one pass: with a float32 bias, and with its operand if that exists before the GEMM runs.

        for_several: the pass multiplies it more than once, so that quantizing it first pays.
        """
        operand = kept
        if kept and s.weights == "e2m1":
            return self._replace(codes=kept.codes, scales=kept.scales, format="e2m1").ready(None, transposed, s)
        if self.codes is None:
            operand = self._quantized(transposed, s, s.rounding) if for_several and not kept else kept
        elif not (self.by_tile or transposed or self.needs_widening(s)):
            strict = self.format == "e4m3" and s.tile is Region.BLOCK
            # Under rceil, quantizing values that are MX already changes none but by sharing their scales.
            operand = self._blocks(s) if strict else self._quantized(False, s, "rceil")
        bias = None if self.bias is None else ops.cast(self.bias, torch.float32, s.backend)
        return Weight(self.master, bias, self.main_grad, self.codes, self.scales, self.format, operand, self.low_rank)

    def oriented(self, transposed: bool, s: Settings, for_several: bool = False) -> "Weight":
        return self.ready(self.kept(transposed, s), transposed, s, for_several)

    def _blocks(self, s: Settings) -> Operand:
        assert self.scales is not None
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
