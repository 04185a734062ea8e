// The tiles of the converting GEMM, in the order in which they are handed out.
//
// A group's rows are cut into slabs of 64, and those into as few passes as will do, of even lengths. The blocks of a
// cluster take neighbouring columns of one pass. A few passes take each column together, and share its weights in L2.
#pragma once
#include "common/types.cuh"

constexpr int SLAB = 64;

struct Pass {
  int group;
  int row, rows;
  int slab;  // the first one, counted in halves of chunks
  int column;
};

// A whole warp works as one, on 32 groups at a time.
template <int BLOCKS>
struct PassSchedule {
  static constexpr u32 BAND = 8;

  Groups groups;
  int n, most_slabs;
  int first_group = 0;
  u32 passes_before = 0;

  DEVICE u32 across() const { return ceil_div(n, BLOCKS * TILE); }
  DEVICE u32 rows_of(int group) const {
    return group < groups.num_groups ? __ldg(groups.starts + group + 1) - __ldg(groups.starts + group) : 0;
  }
  DEVICE u32 passes_of(int group) const { return (rows_of(group) + most_slabs * SLAB - 1) / (most_slabs * SLAB); }

  DEVICE u32 count() const {
    u32 passes = 0;
    _Pragma("unroll 4") for (int group = threadIdx.x % 32; group < groups.num_groups; group += 32)
      passes += passes_of(group);
    return __reduce_add_sync(ALL_LANES, passes) * across();
  }

  DEVICE Pass tile_at(u32 index, u32 rank) {
    const u32 lane = threadIdx.x % 32, ordinal = index / across();
    u32 own;
    for (;; first_group += 32) {
      own = passes_of(first_group + lane);
      const u32 through = passes_before + __reduce_add_sync(ALL_LANES, own);
      if (ordinal < through) break;
      passes_before = through;
    }
    u32 through = own;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const u32 below = __shfl_up_sync(ALL_LANES, through, distance);
      if (lane >= distance) through += below;
    }
    through += passes_before;
    const int found = __popc(__ballot_sync(ALL_LANES, through <= ordinal)), group = first_group + found;
    const u32 passes = __shfl_sync(ALL_LANES, own, found);
    const u32 in_group = index - (__shfl_sync(ALL_LANES, through, found) - passes) * across();

    const u32 top = in_group / (BAND * across()) * BAND, in_band = in_group - top * across();
    const u32 height = min(BAND, passes - top), pass = top + in_band % height;
    const u32 rows = rows_of(group), slabs = ceil_div(rows, SLAB), each = slabs / passes, longer = slabs % passes;
    const u32 first = pass * each + min(pass, longer), length = each + (pass < longer);
    return {group, int(__ldg(groups.starts + group) + first * SLAB), int(min(length * SLAB, rows - first * SLAB)),
            int(2 * __ldg(groups.chunk_starts + group) + first), int((in_band / height * BLOCKS + rank) * TILE)};
  }
};
