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

DEVICE u32 block_place(u32 row, u32 block) { return row * 64 + (block ^ row / 2 % 4) * 16; }

// A lane's share of a tile, in three parts that other work can go between. Only `to_codes` writes the operand.
// Were that a mere copy, ptxas would use its registers for the parts before, and wait after every product.
//
// Here blocks run along the depth, so that a register's four codes are one halfword under one table.
template <bool TRANSPOSED>
struct Decoder {
  u32 offsets[8], halves[16];
  LookUp found[16];

  DEVICE void read(u32 codes, u32 drops, u32 warp) {
    const u32 lane = threadIdx.x % 32, row = 16 * warp + lane / 4;
    const u32 first = codes + block_place(row, 0) + lane % 4 * 2, first_drop = drops + drop_place(row, 0);
    UNROLL for (int i = 0; i < 8; ++i) offsets[i] = load_shared_byte(first_drop + drop_place(i % 2 * 8, i / 2));
    UNROLL for (int i = 0; i < 16; ++i)
      halves[i] = load_shared_half((first ^ i / 4 * 16) + i % 2 * 8 * 64 + (i & 2) * 4);
  }

  DEVICE void widen(u32 tables, u32) {
    uint2 own[8];
    UNROLL for (int i = 0; i < 8; ++i) own[i] = load_shared_pair(tables + offsets[i]);
    UNROLL for (int i = 0; i < 16; ++i) found[i] = LookUp::of(halves[i], own[i / 4 * 2 + i % 2]);
  }

  DEVICE void to_codes(u32 (&a)[4][4]) const {
    UNROLL for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = found[i].bytes();
  }
};

// Blocks run across the depth, where a register's codes would need four tables. So a lane widens the warp's 16 columns
// at four depths, and the warp transposes them through `widened`, its own part of shared memory.
template <>
struct Decoder<true> {
  u32 offsets[4];
  uint2 packed[4];
  Fragment<e4m3, true> fragments[4];

  DEVICE void read(u32 codes, u32 drops, u32 warp) {
    const u32 row = named_depth();
    const u32 first = codes + block_place(row, warp / 2) + warp % 2 * 8, first_drop = drops + drop_place(row, warp / 2);
    UNROLL for (int k = 0; k < 4; ++k) offsets[k] = load_shared_byte(first_drop + drop_place(32 * k, 0));
    UNROLL for (int k = 0; k < 4; ++k) packed[k] = load_shared_pair(first + k * 32 * 64);
  }

  DEVICE void widen(u32 tables, u32 widened) {
    const u32 own_vector = widened + threadIdx.x % 32 * 16;
    uint2 own[4];
    UNROLL for (int k = 0; k < 4; ++k) own[k] = load_shared_pair(tables + offsets[k]);
    UNROLL for (int k = 0; k < 4; ++k) store_shared_vector(own_vector + k * 32 * 16, look_up(packed[k], own[k]));
    __syncwarp();
    UNROLL for (int k = 0; k < 4; ++k) fragments[k].set(0, 2, load_matrices<true>(own_vector + k * 32 * 16));
  }

  DEVICE void to_codes(u32 (&a)[4][4]) const {
    UNROLL for (int k = 0; k < 4; ++k) fragments[k].to_codes(a[k], 0);
  }
};
