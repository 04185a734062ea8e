// Which tile of the result each block computes, and in what order.
//
// The two blocks of a cluster take two tiles, one above the other, so that they can share the loads of B.
// Clusters sweep down a band of a few tile columns before they start the next, which keeps that band of B in L2.
#pragma once
#include "types.cuh"

struct Tile {
  int group;
  int row, rows;  // in A and in the result; a block left over at the end has no rows
  int row_tile;   // in A's scales
  int column;
  int first_batch, batches;  // the matrices of B to sum over: one expert's weights, or its chunks
  bool shares_b;
};

// Forward and dgrad multiply chunks of A [m, depth] by their group's B [groups, n, depth].
// WGRAD sums A [chunks, m, depth] times B [chunks, n, depth] over each group's chunks.
template <bool WGRAD, int COLUMNS>
struct Schedule {
  const int* chunk_starts;
  const Chunk* chunks;
  int groups, m, n, band;

  // A whole warp must call it.
  template <class Work>
  DEVICE void for_each_tile(Work work) const {
    const u32 row_tiles = WGRAD ? ceil_div(m, TILE) : uniform(chunk_starts[groups]);
    const u32 pairs = (row_tiles + 1) / 2, across = ceil_div(n, COLUMNS);
    const u32 count = pairs * across * (WGRAD ? groups : 1);
    for (u32 index = blockIdx.x / 2; index < count; index += gridDim.x / 2) {
      const u32 group = WGRAD ? index / (pairs * across) : 0, in_group = index - group * pairs * across;
      const u32 left = in_group / (pairs * band) * band, in_band = in_group - left * pairs;
      const u32 width = min(u32(band), across - left);
      work(tile_at(group, in_band / width * 2 + blockIdx.x % 2, row_tiles - 1, (left + in_band % width) * COLUMNS));
    }
  }

  DEVICE Tile tile_at(int group, int row_tile, int last, int column) const {
    const int real = min(row_tile, last);
    if constexpr (WGRAD) {
      const int first = uniform(chunk_starts[group]), batches = uniform(chunk_starts[group + 1]) - first;
      return {group, real * TILE, max(0, min(m - row_tile * TILE, TILE)), real, column, first, batches, true};
    } else {
      const Chunk own = chunks[real];
      const int own_group = uniform(own.group), other_group = uniform(chunks[min(row_tile ^ 1, last)].group);
      const int rows = uniform(row_tile <= last ? own.rows : 0);
      return {own_group, uniform(own.first_row), rows, real, column, own_group, 1, own_group == other_group};
    }
  }
};
