// The shared memory of the converting GEMM.
#pragma once
#include "gemm/converting_store.cuh"
#include "gemm/decode.cuh"
#include "gemm/queue.cuh"

constexpr int BLOCKS = 2;  // of a cluster, which share the loads of tokens
constexpr int MOST_SLABS = 5;
constexpr int SLAB_BYTES = SLAB * 128;
static_assert(2 * SLAB == TILE, "a slab's scales lie in one chunk");

using Passes = TileQueue<Pass, BLOCKS>;

template <int COUNT>
struct Turn {
  u32 index = 0, parity = 0;

  DEVICE void advance() {
    if (++index == COUNT) index = 0, parity ^= 1;
  }
};

// The layout of shared memory, and one thread's position in its three rings.
//
// A stage holds a tile of weights and the tokens' scales, and is free once the weights are in registers. A slot holds
// a slab of tokens. A sheet holds a step's factors. It needs no barrier: there is one more than there are stages, and
// a warp lets go of a stage only after it has finished the step before.
template <class W>
struct Rings {
  static constexpr bool PACKED = same<W, e2m1>;
  static constexpr int LOAD_WARPS = PACKED ? 2 : 1, SCALE_WARPS = 3 - LOAD_WARPS;
  static constexpr int STAGES = PACKED ? 8 : sizeof(W) == 4 ? 2 : sizeof(W) == 2 ? 3 : 4, SHEETS = STAGES + 1;
  static constexpr int WEIGHT_BYTES = PACKED ? TILE_BYTES / 2 : sizeof(W) * TILE_BYTES;
  static constexpr int DROP_BYTES = PACKED * TILE_SCALES, SCALE_BYTES = (MOST_SLABS / 2 + 1) * TILE_SCALES + DROP_BYTES;
  static constexpr int SHEET_BYTES = 16 + MOST_SLABS * SLAB * 4;

  static constexpr int STAGING = STAGES * WEIGHT_BYTES, WIDENED = STAGING + 2 * STAGING_BYTES;
  static constexpr int TOKENS = WIDENED + PACKED * MATH_WARPS * WIDENED_BYTES;
  static constexpr int TAIL = Passes::BYTES + PACKED * TABLES_BYTES;
  static constexpr int SMALL_BYTES = STAGES * (SCALE_BYTES + 32) + SHEETS * SHEET_BYTES + TAIL;
  static constexpr int SLOTS = (SHARED_BYTES - TOKENS - SMALL_BYTES) / (SLAB_BYTES + 16);
  static constexpr int SCALES = TOKENS + SLOTS * SLAB_BYTES, FACTORS = SCALES + STAGES * SCALE_BYTES;
  static constexpr int STAGE_BARRIERS = FACTORS + SHEETS * SHEET_BYTES, SLOT_BARRIERS = STAGE_BARRIERS + STAGES * 32;
  static constexpr int QUEUE = SLOT_BARRIERS + SLOTS * 16;
  static_assert(SLOTS > MOST_SLABS, "a step's tokens must load while the last step's are multiplied");
  static_assert(STAGING % SWIZZLE_BYTES == 0 && TOKENS % SWIZZLE_BYTES == 0, "boxes start where swizzles do");
  static_assert(QUEUE % 16 == 0 && QUEUE + TAIL <= SHARED_BYTES);

  u32 base;
  Turn<STAGES> stage;
  Turn<SHEETS> sheet;
  Turn<SLOTS> slot;

  DEVICE u32 weights() const { return base + stage.index * WEIGHT_BYTES; }
  DEVICE u32 token_scales() const { return base + SCALES + stage.index * SCALE_BYTES; }
  DEVICE u32 drops() const { return token_scales() + SCALE_BYTES - DROP_BYTES; }
  DEVICE u32 stage_loaded() const { return base + STAGE_BARRIERS + stage.index * 32; }
  DEVICE u32 stage_scaled() const { return stage_loaded() + 8; }
  DEVICE u32 stage_empty() const { return stage_loaded() + 16; }

  // The inverse of the weights' scale, the part of that scale which is in no factor, and each scale warp's amax.
  DEVICE u32 header() const { return base + FACTORS + sheet.index * SHEET_BYTES; }
  DEVICE u32 amaxes() const { return header() + 8; }
  DEVICE u32 factors(int slab) const { return header() + 16 + slab * SLAB * 4; }

  DEVICE u32 tokens() const { return base + TOKENS + slot.index * SLAB_BYTES; }
  // For the tensor cores: in units of 16 bytes, and without the block's rank in the cluster.
  DEVICE u32 tokens16() const { return ((base & 0x3FFFF) + TOKENS) / 16 + slot.index * (SLAB_BYTES / 16); }
  DEVICE u32 slot_loaded() const { return base + SLOT_BARRIERS + slot.index * 16; }
  DEVICE u32 slot_empty() const { return slot_loaded() + 8; }
  // One block fills a slot in all of them, so only its barrier counts the warps that have let go.
  DEVICE u32 slot_owner() const { return slot.index % BLOCKS; }
  DEVICE bool owns_slot() const { return slot_owner() == blockIdx.x % BLOCKS; }

  DEVICE u32 staging(int warp) const { return base + STAGING + warp / 4 * STAGING_BYTES; }
  DEVICE u32 widened(int warp) const { return base + WIDENED + warp * WIDENED_BYTES; }
  DEVICE u32 tables() const { return base + QUEUE + Passes::BYTES; }

  DEVICE void init() const {
    Rings each{base};
    for (; !each.stage.parity; each.stage.advance()) {
      barrier_init(each.stage_loaded(), 1);
      barrier_init(each.stage_scaled(), SCALE_WARPS);
      barrier_init(each.stage_empty(), MATH_WARPS);
    }
    for (; !each.slot.parity; each.slot.advance()) {
      barrier_init(each.slot_loaded(), 1);
      barrier_init(each.slot_empty(), BLOCKS * MATH_WARPS);
    }
  }
};
