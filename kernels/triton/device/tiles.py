"""Addressing 128 x 128 tiles, their blocked scales and the chunks of `Groups`. Offsets are 64-bit throughout."""

import triton
import triton.language as tl


@triton.jit
def span(tile: tl.tensor, size: tl.constexpr) -> tl.tensor:
    """The indices along one side of a tile."""
    return tile.to(tl.int64) * size + tl.arange(0, size)


@triton.jit
def locate(down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's matrix, row tile and column tile, in a batch of matrices of `down` x `across` tiles."""
    program = tl.program_id(0)
    return (program // across // down).to(tl.int64), program // across % down, program % across


@triton.jit
def scale_places(tile: tl.tensor) -> tl.tensor:
    """[128, 4]: where a tile's scales lie in the blocked layout."""
    row = tl.arange(0, 128)[:, None]
    return tile.to(tl.int64) * 512 + (row % 32 * 16 + row // 32 * 4 + tl.arange(0, 4)[None, :])


@triton.jit
def read_chunk(chunks: tl.tensor, chunk: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A chunk's group, first row and number of rows, or zeros unless it exists."""
    entry = chunks + chunk * 4
    return tl.load(entry, exists, 0), tl.load(entry + 1, exists, 0), tl.load(entry + 2, exists, 0)
