// The tiles of the GEMM on quantized operands, in the order in which they are handed out.
//
// The two blocks of a cluster take two tiles, one above the other, so that they can share the loads of B.
// Clusters sweep down a band of a few tile columns before they start the next, which keeps that band of B in L2.
#pragma once
#include "common/types.cuh"

struct Tile {
  int group;
  int row, rows;  // in A and in the result; a block left over at the end has no rows
  int row_tile;   // in A's scales
  int column;
  int first_batch, batches;  // the matrices of B to sum over: one expert's weights, or its chunks
  int shares_b;

  // With constants for the fields that never vary.
  template <bool WGRAD>
  DEVICE Tile known() const {
    return {group, row, rows, row_tile, column, first_batch, WGRAD ? batches : 1, WGRAD || shares_b};
  }
};

// Forward and dgrad multiply chunks of A [m, depth] by their group's B [groups, n, depth].
// WGRAD sums A [chunks, m, depth] times B [chunks, n, depth] over each group's chunks.
template <bool WGRAD, int COLUMNS>
struct Schedule {
  Groups groups;
  int m, n, band;
  u32 row_tiles = WGRAD ? ceil_div(m, TILE) : groups.chunk_starts[groups.num_groups];

  DEVICE u32 count() const { return (row_tiles + 1) / 2 * ceil_div(n, COLUMNS) * (WGRAD ? groups.num_groups : 1); }

  DEVICE Tile tile_at(u32 index, u32 rank) const {
    const u32 pairs = (row_tiles + 1) / 2, across = ceil_div(n, COLUMNS);
    const u32 group = WGRAD ? index / (pairs * across) : 0, in_group = index - group * pairs * across;
    const u32 left = in_group / (pairs * band) * band, in_band = in_group - left * pairs;
    const u32 width = min(u32(band), across - left);
    const int row_tile = in_band / width * 2 + rank, column = (left + in_band % width) * COLUMNS;
    const int last = row_tiles - 1, real = min(row_tile, last);
    if constexpr (WGRAD) {
      const int rows = max(0, min(m - row_tile * TILE, TILE)), first = groups.chunk_starts[group];
      return {int(group), real * TILE, rows, real, column, first, groups.chunk_starts[group + 1] - first, true};
    } else {
      const Chunk own = groups.chunks[real];
      const bool same_group = own.group == groups.chunks[min(row_tile ^ 1, last)].group;
      return {own.group, own.first_row, row_tile <= last ? own.rows : 0, real, column, own.group, 1, same_group};
    }
  }
};
