// The shared memory of the GEMM on quantized operands.
//
// A persistent block computes tiles of 128 rows by one or two halves of 128 columns. One warp loads 128 bytes of depth
// a step into a ring of stages, two warpgroups multiply 64 rows each, and another warp sends their sums out.
#pragma once
#include "gemm/queue.cuh"
#include "gemm/schedule.cuh"
#include "gemm/store.cuh"

using Tiles = TileQueue<Tile, 2>;

// What a stage is to a warpgroup. The math warps follow these marks, and never read the queue.
enum Mark : u32 {
  SAME,     // a further step of the same tile
  CHAINED,  // the first step of a plain tile, which needs nothing from its label
  FRESH,    // the first step of any other
  EMPTY,    // a label alone, of a tile that has no steps
  END,
};

// The layout, and one thread's position in the ring.
template <int HALVES>
struct Ring {
  static constexpr int STAGES = HALVES == 1 ? 4 : 3;
  static constexpr int CODE_BYTES = (1 + HALVES) * TILE_BYTES, SCALE_BYTES = TILE_SCALES + 16 * HALVES;
  static constexpr int NOTE_BYTES = SCALE_BYTES + 48;  // the scales, a label, the marks and two barriers
  static constexpr int STAGING = STAGES * CODE_BYTES, NOTES = STAGING + Staging::BYTES;
  static constexpr int QUEUE = NOTES + STAGES * NOTE_BYTES;
  static_assert(HALVES == 1 || HALVES == 2, "a thread has registers for the sums of two halves");
  static_assert(CODE_BYTES % SWIZZLE_BYTES == 0 && PIECE_BYTES % SWIZZLE_BYTES == 0, "boxes start where swizzles do");
  static_assert(NOTES % 16 == 0 && SCALE_BYTES % 16 == 0, "TMA copies whole vectors");
  static_assert(QUEUE + Tiles::BYTES <= SHARED_BYTES);

  u32 base, stage = 0, parity = 0;
  u32 own_empty = 0;  // of a math warp: in lane r, the first stage's barrier in block r, and else 0

  DEVICE u32 a() const { return base + stage * CODE_BYTES; }
  DEVICE u32 b() const { return a() + TILE_BYTES; }
  // For the tensor cores: in units of 16 bytes, and without the block's rank in the cluster.
  DEVICE u32 codes16() const { return (base & 0x3FFFF) / 16 + stage * (CODE_BYTES / 16); }
  DEVICE u32 a16(int warp) const { return codes16() + warp / 4 * (TILE_BYTES / 32); }
  DEVICE u32 b16(int half) const { return codes16() + (1 + half) * (TILE_BYTES / 16); }
  DEVICE u32 a_scales() const { return base + NOTES + stage * NOTE_BYTES; }
  DEVICE u32 b_scale(int half) const { return a_scales() + TILE_SCALES + 16 * half; }
  DEVICE u32 label() const { return a_scales() + SCALE_BYTES; }
  DEVICE u32 marks() const { return label() + 16; }
  DEVICE u32 full() const { return label() + 32; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE Staging staging() const { return {base + STAGING}; }

  DEVICE void write_label(Place at) const {
    store_shared_vector(label(), uint4{u32(at.batch), u32(at.row), u32(at.rows), u32(at.column)});
  }
  DEVICE Place read_label() const {
    const uint4 v = load_shared_vector(label());
    return {int(v.x), int(v.y), int(v.z), int(v.w)};
  }
  DEVICE void write_marks(u32 first, u32 second) const { store_shared_word(marks(), first | second << 8); }
  DEVICE u32 read_mark(int warp) const { return load_shared_byte(marks() + warp / 4); }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE Ring previous() const { return {base, stage ? stage - 1 : STAGES - 1, stage ? parity : parity ^ 1}; }
  DEVICE void init(int staging_readers = 1) const {
    for (Ring each{base}; each.parity == 0; each.advance()) {
      barrier_init(each.full(), 1);
      barrier_init(each.empty(), 2 * MATH_WARPS);
    }
    staging().init(staging_readers);
  }
  DEVICE void wait_until_full() const { barrier_wait(full(), parity); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
  DEVICE u32 wait_for_mark(int warp) const { return wait_until_full(), read_mark(warp); }

  // Either block may load into both, so a stage is empty once the math warps of both have let go of it.
  // A math warp joins before its first step. Without the shuffle, ptxas would work the address out anew in each.
  DEVICE void join() {
    const u32 lane = threadIdx.x % 32;
    own_empty = __shfl_sync(ALL_LANES, lane < 2 ? in_block(empty(), lane) : 0, lane);
  }
  DEVICE void release() const { barrier_arrive_in_cluster(own_empty + stage * NOTE_BYTES, own_empty); }
};
