// Decoding a tile of MXFP4 weights from shared memory into the register operand of the tensor cores.
//
// The tile is 128 rows of 64 bytes as they are stored, under TMA's 64-byte swizzle, and a row has four MX blocks.
// `find_drops` has given each block the offset of its table.
#pragma once
#include "common/mxfp4.cuh"
#include "gemm/weights.cuh"

constexpr int TABLES_BYTES = (LAST_DROP + 1) * sizeof(uint2);
constexpr int WIDENED_BYTES = 16 * TILE;  // of a warp

// Among a tile's 512 drops. Sixteen rows of one block are a vector.
DEVICE u32 drop_place(u32 row, u32 block) { return row / 16 * 64 + block * 16 + row % 16; }

DEVICE void write_tables(u32 tables) {
  if (threadIdx.x > LAST_DROP) return;
  const uint2 table = table_for(threadIdx.x);
  store_shared_word(tables + 8 * threadIdx.x, table.x), store_shared_word(tables + 8 * threadIdx.x + 4, table.y);
}

struct PackedTile {
  u32 codes, drops, tables;

  DEVICE u32 vector(u32 row, u32 block) const { return codes + row * 64 + (block ^ row / 2 % 4) * 16; }

  // Blocks run along the depth, so that a register's four codes are one halfword under one table.
  DEVICE void decode(u32 (&a)[4][4], u32 warp) const {
    const u32 lane = threadIdx.x % 32, row = 16 * warp + lane / 4;
    const u32 first = vector(row, 0) + lane % 4 * 2, first_drop = drops + drop_place(row, 0);
    u32 offsets[8];
    uint2 own[8];
    UNROLL for (int i = 0; i < 8; ++i) offsets[i] = load_shared_byte(first_drop + drop_place(i % 2 * 8, i / 2));
    UNROLL for (int k = 0; k < 4; ++k)
      UNROLL for (int i = 0; i < 4; ++i) a[k][i] = load_shared_half((first ^ 16 * k) + i % 2 * 8 * 64 + i / 2 * 8);
    UNROLL for (int i = 0; i < 8; ++i) own[i] = load_shared_pair(tables + offsets[i]);
    UNROLL for (int k = 0; k < 4; ++k)
      UNROLL for (int i = 0; i < 4; ++i) a[k][i] = look_up(a[k][i], own[2 * k + i % 2]);
  }

  // Blocks run across the depth, where a register's codes would need four tables. So a lane widens the warp's 16
  // columns at four depths, and the warp transposes them through `widened`, its own part of shared memory.
  DEVICE void decode_transposed(u32 (&a)[4][4], u32 warp, u32 widened) const {
    const u32 row = named_depth(), own_vector = widened + threadIdx.x % 32 * 16;
    const u32 first = vector(row, warp / 2) + warp % 2 * 8, first_drop = drops + drop_place(row, warp / 2);
    u32 offsets[4];
    uint2 packed[4], own[4];
    UNROLL for (int k = 0; k < 4; ++k) offsets[k] = load_shared_byte(first_drop + drop_place(32 * k, 0));
    UNROLL for (int k = 0; k < 4; ++k) packed[k] = load_shared_pair(first + k * 32 * 64);
    UNROLL for (int k = 0; k < 4; ++k) own[k] = load_shared_pair(tables + offsets[k]);
    UNROLL for (int k = 0; k < 4; ++k) store_shared_vector(own_vector + k * 32 * 16, look_up(packed[k], own[k]));
    __syncwarp();
    Fragment<e4m3, true> fragments[4];
    UNROLL for (int k = 0; k < 4; ++k) fragments[k].set(0, 2, load_matrices<true>(own_vector + k * 32 * 16));
    UNROLL for (int k = 0; k < 4; ++k) fragments[k].to_codes(a[k], 0);
  }
};
