// Loading and multiplying one tile of a GEMM, on e4m3 with shared scales or on bf16.
//
// A persistent block computes tiles of 128 rows by one or two halves of 128 columns. One warp loads 128 bytes of depth
// a step into a ring of stages, and two warpgroups multiply 64 rows each. FP8 tensor cores sum in about 14 bits and
// know no scales, so each step's product is scaled and added in fp32, while the other warpgroup has the tensor cores.
#pragma once
#include "gemm_queue.cuh"
#include "gemm_schedule.cuh"
#include "gemm_store.cuh"

using Tiles = TileQueue<Tile, 2>;

// The layout of shared memory, and one thread's position in the ring.
template <int HALVES>
struct Ring {
  static constexpr int STAGES = HALVES == 1 ? 4 : 3;
  static constexpr int CODE_BYTES = (1 + HALVES) * TILE_BYTES, SCALE_BYTES = TILE_SCALES + 16 * HALVES;
  static constexpr int STAGING = STAGES * CODE_BYTES, SCALES = STAGING + MATH_WARPS * STAGING_BYTES;
  static constexpr int BARRIERS = SCALES + STAGES * SCALE_BYTES, QUEUE = BARRIERS + STAGES * 16;
  static_assert(HALVES == 1 || HALVES == 2, "a thread has registers for the sums of two halves");
  static_assert(CODE_BYTES % SWIZZLE_BYTES == 0 && PIECE_BYTES % SWIZZLE_BYTES == 0, "boxes start where swizzles do");
  static_assert(SCALE_BYTES % 16 == 0, "TMA copies whole vectors");
  static_assert(QUEUE + Tiles::BYTES <= SHARED_BYTES);

  u32 base, stage = 0, parity = 0;

  DEVICE u32 a() const { return base + stage * CODE_BYTES; }
  DEVICE u32 b() const { return a() + TILE_BYTES; }
  // For the tensor cores: in units of 16 bytes, and without the block's rank in the cluster.
  DEVICE u32 codes16() const { return (base & 0x3FFFF) / 16 + stage * (CODE_BYTES / 16); }
  DEVICE u32 a16(int warp) const { return codes16() + warp / 4 * (TILE_BYTES / 32); }
  DEVICE u32 b16(int half) const { return codes16() + (1 + half) * (TILE_BYTES / 16); }
  DEVICE u32 a_scales() const { return base + SCALES + stage * SCALE_BYTES; }
  DEVICE u32 b_scale(int half) const { return a_scales() + TILE_SCALES + 16 * half; }
  DEVICE u32 full() const { return base + BARRIERS + stage * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 staging(int warp) const { return base + STAGING + warp * STAGING_BYTES; }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void init() const {
    for (Ring each{base}; each.parity == 0; each.advance()) {
      barrier_init(each.full(), 1);
      barrier_init(each.empty(), 2 * MATH_WARPS);
    }
  }
  DEVICE void wait_until_full() const { barrier_wait(full(), parity); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
  // Either block may load into both, so a stage is empty once the math warps of both have let go of it.
  DEVICE void release() const {
    if (threadIdx.x % 32 < 2) barrier_arrive_in_block(empty(), threadIdx.x % 32);
  }
  // The block must outlive the other block's last arrivals at its barriers.
  DEVICE void drain() {
    for (int i = 0; i < STAGES; ++i, advance()) wait_until_empty();
  }
};

struct Operands {
  const TensorMap &a, &b;
  const u8 *a_scales, *b_scales;
  int a_tiles, b_tiles, depth_steps;
};

template <bool WGRAD, bool SCALED, int HALVES>
DEVICE void load_step(const Ring<HALVES>& ring, const Operands& in, const Tile& tile, int batch, int step) {
  constexpr int BOX_ROWS = HALVES * TILE / 2, BOX_BYTES = BOX_ROWS * 128;
  const u32 full = ring.full(), rank = blockIdx.x % 2;
  barrier_arrive_expecting(full, ring.CODE_BYTES + (SCALED ? ring.SCALE_BYTES : 0));
  load_box(ring.a(), in.a, step * 128, tile.row, WGRAD ? batch : 0, full);
  if (tile.shares_b) {
    load_box_to_cluster<2>(ring.b() + rank * BOX_BYTES, in.b, step * 128, tile.column + rank * BOX_ROWS, batch, full);
  } else {
    UNROLL for (int box = 0; box < 2; ++box)
      load_box(ring.b() + box * BOX_BYTES, in.b, step * 128, tile.column + box * BOX_ROWS, batch, full);
  }
  if constexpr (SCALED) {
    const u32 a_tile = ((WGRAD ? batch * in.a_tiles : 0) + tile.row_tile) * in.depth_steps + step;
    load_bytes(ring.a_scales(), in.a_scales + u64(a_tile) * TILE_SCALES, TILE_SCALES, full);
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const u32 b_tile = (batch * in.b_tiles + min(tile.column / TILE + half, in.b_tiles - 1)) * in.depth_steps + step;
      load_bytes(ring.b_scale(half), in.b_scales + u64(b_tile) * TILE_SCALES, 16, full);
    }
  }
}

// `wait_for_b` is called before each step.
template <bool WGRAD, bool SCALED, int HALVES, class Wait>
DEVICE void load_tile(Ring<HALVES>& ring, const Tiles& tiles, const Operands& in, const Tile& tile, Wait wait_for_b) {
  int left = tile.batches * in.depth_steps;
  if (left <= Tiles::NOTICE) tiles.ask_for_next();
  _Pragma("unroll 1") for (int batch = tile.first_batch; batch < tile.first_batch + tile.batches; ++batch) {
    _Pragma("unroll 1") for (int step = 0; step < in.depth_steps; ++step, ring.advance()) {
      wait_for_b();
      ring.wait_until_empty();
      __syncwarp();
      if (elect_one()) load_step<WGRAD, SCALED>(ring, in, tile, batch, step);
      if (--left == Tiles::NOTICE) tiles.ask_for_next();
    }
  }
}

// What a thread needs for one step: where its operands are, and the factors of its two rows in each half.
// Those hold only if the scales are usual.
template <int USED>
struct Step {
  u32 a16, b16;
  float factors[USED][2];
  u32 oddness;
};

template <int HALVES>
DEVICE float row_scale(const Ring<HALVES>& ring, int warp, int which) {
  const u32 own = ring.a_scales() + scale_offset(16 * warp + threadIdx.x % 32 / 4);
  return finite_scale(load_shared_byte(own + scale_offset(8 * which)));
}

template <int USED, int HALVES>
DEVICE Step<USED> wait_for_step(const Ring<HALVES>& ring, int warp) {
  ring.wait_until_full();
  const float rows[2] = {row_scale(ring, warp, 0), row_scale(ring, warp, 1)};
  Step<USED> step{ring.a16(warp), ring.b16(0)};
  UNROLL for (int half = 0; half < USED; ++half) {
    const u32 byte = load_shared_byte(ring.b_scale(half));
    UNROLL for (int i = 0; i < 2; ++i) step.factors[half][i] = rows[i] * __uint_as_float(byte << 23);
    step.oddness = max(step.oddness, oddness(byte));
  }
  return step;
}

DEVICE void start_products(float (&d)[64], u32 a16, u32 b16) {
  pin(d);
  mma_begin();
  UNROLL for (int k = 0; k < 4; ++k) mma_e4m3(d, a16 + 2 * k, b16 + 2 * k, k > 0);
  mma_commit();
}

// On the first USED halves. Between two of its batches of products, a warpgroup has only as long as one batch of the
// other's takes. So all that can be is done while its own run: sending the last tile, and waiting for the next step.
template <int USED, int HALVES, class Writer>
DEVICE void multiply_e4m3(Ring<HALVES>& ring, Writer& writer, int warp, int steps, float (&sum)[HALVES][64]) {
  Step<USED> next = wait_for_step<USED>(ring, warp);
  _Pragma("unroll 1") while (steps && next.oddness <= USUAL_ODDNESS) {
    const Step<USED> step = next;
    const Ring<HALVES> current = ring;
    ring.advance();
    --steps;
    UNROLL for (int half = 0; half < USED; ++half) {
      float d[64];
      start_products(d, step.a16, step.b16 + half * TILE_BYTES / 16);
      if (half == 0 && (steps + warp / 4) % 2) writer.send_one();  // the warpgroups take turns
      if (half == USED - 1 && steps) next = wait_for_step<USED>(ring, warp);
      mma_wait();
      pin(d);
      if (half == USED - 1) current.release();
      UNROLL for (int i = 0; i < 64; ++i) sum[half][i] = fmaf(d[i], step.factors[half][i / 2 % 2], sum[half][i]);
    }
  }

  // From the first unusual scale on. On usual ones, this gives the same bits as the loop above.
  _Pragma("unroll 1") for (; steps; --steps, ring.advance()) {
    ring.wait_until_full();
    UNROLL for (int half = 0; half < USED; ++half) {
      float d[64];
      start_products(d, ring.a16(warp), ring.b16(half));
      const SplitScale scale = split(finite_scale(load_shared_byte(ring.b_scale(half))));
      const float factors[2] = {scale.factor(row_scale(ring, warp, 0)), scale.factor(row_scale(ring, warp, 1))};
      mma_wait();
      pin(d);
      UNROLL for (int i = 0; i < 64; ++i) sum[half][i] = fmaf(d[i] * scale.first, factors[i / 2 % 2], sum[half][i]);
    }
    __syncwarp();
    ring.release();
  }
}

template <int USED, int HALVES, class Writer>
DEVICE void multiply_bf16(Ring<HALVES>& ring, Writer& writer, int warp, int steps, float (&sum)[HALVES][64]) {
  _Pragma("unroll 1") do {
    writer.send_one();
    ring.wait_until_full();
    pin(sum);
    mma_begin();
    UNROLL for (int k = 0; k < 4; ++k)
      UNROLL for (int half = 0; half < USED; ++half)
        mma_bf16(sum[half], ring.a16(warp) + 2 * k, ring.b16(half) + 2 * k);
    mma_commit();
    mma_wait();
    pin(sum);
    ring.release();
    ring.advance();
  } while (--steps);
}

template <bool SCALED, int USED, int HALVES, class Writer>
DEVICE void multiply(Ring<HALVES>& ring, Writer& writer, int warp, int steps, float (&sum)[HALVES][64]) {
  if constexpr (SCALED) multiply_e4m3<USED>(ring, writer, warp, steps, sum);
  else multiply_bf16<USED>(ring, writer, warp, steps, sum);
}

// A warpgroup with no rows still takes its turns at the barriers.
template <int HALVES>
DEVICE void pass(Ring<HALVES>& ring, int steps) {
  _Pragma("unroll 1") for (; steps > 0; --steps, ring.advance()) {
    ring.wait_until_full();
    __syncwarp();
    ring.release();
  }
}

template <int HALVES>
DEVICE void load_bias(float (&sum)[HALVES][64], const float* bias, int columns) {
  UNROLL for (int half = 0; half < HALVES; ++half) {
    UNROLL for (int i = 0; i < 64; ++i) {
      const int column = half * TILE + sum_column(i);
      if (column < columns) sum[half][i] = __ldg(bias + column);
    }
  }
}

template <bool WGRAD, bool SCALED, int HALVES, class Writer>
DEVICE void compute_tile(Ring<HALVES>& ring, Writer& writer, const Tile& tile, int warp, int depth_steps, int n,
                         const float* bias, const float* fill) {
  const int steps = tile.known<WGRAD>().batches * depth_steps, rows = tile.rows;
  if (steps < BUFFERS) writer.send_all();  // or they would wait for the tile's end
  if (warp / 4 * 64 >= rows) return pass(ring, steps);
  float sum[HALVES][64] = {};
  if (!WGRAD && bias) load_bias(sum, bias + i64(tile.group) * n + tile.column, n - tile.column);
  if (steps > 0) {
    if (HALVES == 1 || tile.column + TILE < n) multiply<SCALED, HALVES>(ring, writer, warp, steps, sum);
    else multiply<SCALED, 1>(ring, writer, warp, steps, sum);
  } else if (WGRAD) {
    UNROLL for (auto& half : sum) UNROLL for (float& x : half) x = *fill;
  }

  if (16 * warp >= rows) return;
  const Place place{WGRAD ? tile.group : 0, tile.row + 16 * warp, rows - 16 * warp, tile.column};
  writer.write(sum, place);
}
