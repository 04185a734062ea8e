// MXFP4 as e4m3 with one scale a tile. kernels/formats.py says when that is exact.
//
// A block's eight magnitudes depend only on its drop, which is how far its scale lies below the largest that the
// tile's scale allows. They fit two registers, so that one permutation of bytes looks four codes up.
#pragma once
#include "common/floats.cuh"

constexpr int WIDENED_SHIFT = 6;
constexpr int LAST_DROP = 19;  // from here on, every value rounds to zero

DEVICE int widened_scale(int largest) { return largest == 255 ? 255 : max(largest - WIDENED_SHIFT, 0); }
DEVICE int drop_of(int block_scale, int tile_scale) { return min(tile_scale + WIDENED_SHIFT - block_scale, LAST_DROP); }

// The codes of the eight negative values.
DEVICE uint2 table_for(int drop) {
  const float f = __uint_as_float((127 + WIDENED_SHIFT - drop) << 23);
  return {pack_e4m3(0.0f, 0.5f * f, f, 1.5f * f) | 0x80808080, pack_e4m3(2 * f, 3 * f, 4 * f, 6 * f) | 0x80808080};
}

// Four e2m1 codes, in the low half of `codes`, on their way to four bytes.
struct LookUp {
  u32 negatives, positive;  // each value's negative, and a 1 for each that is positive

  DEVICE static LookUp of(u32 codes, uint2 table) {
    const u32 ones = 0x01010101 + threadIdx.y;  // which is 0, and keeps ptxas from copying the constant for each use
    return {permute(table.x, table.y, codes & 0x7777), permute(ones, ones, codes)};
  }
  DEVICE u32 bytes() const { return negatives - 0x80 * positive; }
};

DEVICE u32 look_up(u32 codes, uint2 table) { return LookUp::of(codes, table).bytes(); }

DEVICE uint4 look_up(uint2 codes, uint2 table) {
  return {look_up(codes.x, table), look_up(codes.x >> 16, table), look_up(codes.y, table),
          look_up(codes.y >> 16, table)};
}
