"""The objects that kernels exchange. Every back end reads and writes the same layouts, so back ends can be mixed.

A GEMM operand is a matrix of `rows` by `depth`, and the product sums over the depth.
"""

from enum import Enum
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # values under one MX scale
TILE = 128  # side of the largest shared region, and the most rows in a chunk
TILE_SCALES = TILE * TILE // BLOCK  # scale bytes of a 128 x 128 tile, contiguous in the blocked layout

UNUSED_SLOT = -1  # in Routing.rows: the slot's expert id is the sentinel, num_experts
BAD_SLOT = -2  # in Routing.rows: the slot's expert id is out of range


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def max_chunks(rows: int, num_groups: int) -> int:
    """The most chunks that any offsets can cut `rows` into."""
    return (rows + (TILE - 1) * num_groups) // TILE


def aligned(x: Tensor) -> Tensor:
    """A contiguous x at a multiple of 16 bytes. Only a view into someone else's buffer needs the copy."""
    return x if x.is_contiguous() and not x.data_ptr() % 16 else x.new_empty(x.shape).copy_(x)


class Counted(int):
    """A kernel's argument that is proportional to the token count, so that a launch plan can scale it."""


class Region(Enum):
    """The rows x depth of an operand that share one scale."""

    BLOCK = (1, BLOCK)
    ROW = (1, TILE)
    TILE = (TILE, TILE)

    __hash__ = object.__hash__  # Enum's own runs in Python, and kernels are looked up by region on every call


class Groups(NamedTuple):
    """Group offsets, checked and cut into chunks: runs of up to 128 rows that restart at each group's first row.

    If the offsets decrease or leave 0..rows, every group is empty and `fill` is NaN.
    """

    starts: Tensor  # int32 [E + 1]: each group's first row, then the number of rows in use
    chunk_starts: Tensor  # int32 [E + 1]: each group's first chunk, then the number of chunks in use
    chunks: Tensor  # int32 [max_chunks, 4]: group, first row, number of rows, 0; all zero if not in use
    fill: Tensor  # float32 [1]: the result for rows of no group and for groups of no rows
    tickets: Tensor  # int32 [1]: a GEMM's count of the tiles that it has handed out; 0 before and after each
    rows: int

    @property
    def num_groups(self) -> int:
        return self.starts.shape[0] - 1

    @property
    def num_chunks(self) -> int:
        return self.chunks.shape[0]


class Tokens(NamedTuple):
    """The rows that a quantizer reads."""

    values: Tensor  # [tokens, width], any strides: floats, or uint8 e4m3 codes if `scales` is given
    scales: Tensor | None = None  # uint8 [tokens, ceil(width / 32)], contiguous
    gather: Tensor | None = None  # int32 [rows]: row r is token gather[r]; without it, token r


class RoutedTokens(Tokens):
    """Gathered tokens that also know their rows. That is no field, since a user's kernel may unpack the three."""

    places: Tensor | None = None  # `Routing.rows`, where `gather` is `Routing.tokens`; it changes no result

    @classmethod
    def of(cls, x: Tokens, gather: Tensor | None, places: Tensor | None) -> Self:
        routed = cls(x.values, x.scales, gather)
        routed.places = places
        return routed


class Operand(NamedTuple):
    """An e4m3 operand: the quantization of matrices padded with zeros to whole tiles, less the padding rows' codes.

    what             codes                     scales
    weights          [E, rows, padded depth]   [E, row tiles, depth tiles, 512]
    rowwise tokens   [rows, padded width]      [chunks, depth tiles, 512]; rows of no group hold anything
    colwise tokens   [chunks, width, 128]      [chunks, row tiles, 1, 512]; a chunk's tokens are the depth

    The colwise codes of a chunk that is not in use are zeros, and a kernel may rely on that.
    The scale of a tile's row r and block c is its byte (r % 32) * 16 + (r // 32) * 4 + c.
    """

    codes: Tensor  # uint8, contiguous
    scales: Tensor  # uint8, contiguous
    region: Region

    @classmethod
    def empty(cls, batch: int, rows: int, depth: int, region: Region, device: torch.device) -> Self:
        """Room for weights."""
        steps = ceil_div(depth, TILE)
        codes = torch.empty((batch, rows, steps * TILE), dtype=torch.uint8, device=device)
        return cls(codes, codes.new_empty((batch, ceil_div(rows, TILE), steps, TILE_SCALES)), region)

    @classmethod
    def of_codes(cls, codes: Tensor, tiles: Tensor, region: Region) -> Self:
        """Weights from codes [E, rows, depth] and blocked scales. Contiguous, aligned, whole tiles are not copied."""
        padding = -codes.shape[2] % TILE
        return cls(aligned(F.pad(codes, (0, padding)) if padding else codes), tiles, region)

    @classmethod
    def empty_rowwise(cls, groups: Groups, width: int, region: Region) -> Self:
        steps = ceil_div(width, TILE)
        codes = groups.chunks.new_empty((groups.rows, steps * TILE), dtype=torch.uint8)
        return cls(codes, codes.new_empty((groups.num_chunks, steps, TILE_SCALES)), region)

    @classmethod
    def empty_colwise(cls, groups: Groups, width: int, region: Region) -> Self:
        return cls.empty(groups.num_chunks, width, TILE, region, groups.chunks.device)


class StoredWeights(NamedTuple):
    """Weights [E, rows, depth] as their owner keeps them: floats, e4m3 codes with one scale for each tile, or MXFP4.

    MXFP4 has two codes a byte and an e8m0 scale for every 32 along the dimension `packed`. It is multiplied as the
    e4m3 that `ops.widen` makes of it.
    """

    values: Tensor  # any strides: floats, or uint8 codes if `scales` is given
    scales: Tensor | None = None  # any strides; for e4m3 [E, row tiles, depth tiles]: uint8 e8m0, or any float32
    packed: int | None = None  # 1 or 2 for MXFP4

    def transposed(self) -> "StoredWeights":
        packed = self.packed and 3 - self.packed
        return StoredWeights(self.values.mT, None if self.scales is None else self.scales.mT, packed)


class Routing(NamedTuple):
    """The slots (token, choice), stably sorted by expert into rows. Unused and bad slots come last."""

    offs: Tensor  # int32 [E]: each expert's end row
    slots: Tensor  # int32 [tokens * k]: each row's slot, token * k + choice
    tokens: Tensor  # int32 [tokens * k]: each row's token
    rows: Tensor  # int32 [tokens, k]: each slot's row, UNUSED_SLOT or BAD_SLOT


class RowWeights(NamedTuple):
    """The routing weight of each row."""

    values: Tensor | None = None  # float32 [rows], contiguous; without it, every weight is 1
    slots: Tensor | None = None  # `Routing.slots`: row r has the weight values[slots[r]]; without it, values[r]
    # With `slots`, there may be more weights than rows. The slots past the last row are in no group.

    def by_row(self, like: Tensor) -> Tensor:
        """float32 [rows, 1], for the rows of `like`."""
        if self.values is None:
            return like.new_ones((len(like), 1), dtype=torch.float32)
        return (self.values if self.slots is None else self.values[self.slots[: len(like)]])[:, None]


class ActivationGradients(NamedTuple):
    """What the backward pass of `weight * activation(h)` hands to the GEMMs around it."""

    rowwise: Operand | None  # dh, for dgrad
    colwise: Operand | None  # dh, for wgrad
    activated: Operand | None  # the forward result again, colwise, for the next projection's wgrad
    weights: Tensor | None  # float32, like `RowWeights.values`
    sums: Tensor | None  # float32 [E, h's width]: `group_sums` of dh, the gradient of a bias in h
