// The warps that multiply, on e4m3 with shared scales or on bf16.
//
// FP8 tensor cores sum in about 14 bits and know no scales, so each step's product is scaled and added in fp32, while
// the other warpgroup has the tensor cores.
#pragma once
#include "gemm/ring.cuh"

// What a thread reads for one step: its mark, and the scale bytes of its two rows and of each half.
template <int USED>
struct Step {
  u32 mark, rows[2], halves[USED];

  DEVICE bool is_usual() const { return max(oddness(halves[0]), oddness(halves[USED - 1])) <= USUAL_ODDNESS; }
  DEVICE bool is(u32 wanted) const { return mark == wanted && is_usual(); }
};

template <int USED, int HALVES>
DEVICE Step<USED> read_step(const Ring<HALVES>& ring, int warp) {
  const u32 own = ring.a_scales() + scale_offset(16 * warp + threadIdx.x % 32 / 4);
  Step<USED> step{ring.read_mark(warp)};
  UNROLL for (int half = 0; half < USED; ++half) step.halves[half] = load_shared_byte(ring.b_scale(half));
  UNROLL for (int i = 0; i < 2; ++i) step.rows[i] = load_shared_byte(own + scale_offset(8 * i));
  return step;
}

DEVICE void start_products(float (&d)[64], u32 a16, u32 b16) {
  pin(d);
  mma_begin();
  UNROLL for (int k = 0; k < 4; ++k) mma_e4m3(d, a16 + 2 * k, b16 + 2 * k, k > 0);
  mma_commit();
}

// Between two of its batches of products, a warpgroup has only as long as one batch of the other's takes. So all that
// can be is done while its own run: reading the next step, and on a CHAIN's first step staging the last tile.
template <bool CHAIN, int USED, int HALVES, class Writer>
DEVICE void multiply_usual(Ring<HALVES>& ring, Writer& writer, int warp, Step<USED>& next, float (&sum)[HALVES][64]) {
  const Step<USED> step = next;
  const Ring<HALVES> current = ring;
  ring.advance();
  UNROLL for (int half = 0; half < USED; ++half) {
    float d[64];
    start_products(d, current.a16(warp), current.b16(half));
    float factors[2];
    UNROLL for (int i = 0; i < 2; ++i)
      factors[i] = finite_scale(step.rows[i]) * __uint_as_float(step.halves[half] << 23);
    if constexpr (CHAIN) pin(sum[half]), writer.stage(sum[half], half);
    if (half == USED - 1) ring.wait_until_full(), next = read_step<USED>(ring, warp);
    mma_wait();
    pin(d);
    if (half == USED - 1) current.release();
    UNROLL for (int i = 0; i < 64; ++i)
      sum[half][i] = fmaf(d[i], factors[i / 2 % 2], CHAIN ? 0.0f : sum[half][i]);
    if constexpr (CHAIN) pin(sum[half]);  // or these move past the next products, and spill
  }
}

// On usual scales, this gives the same bits.
template <int USED, int HALVES>
DEVICE void multiply_unusual(Ring<HALVES>& ring, int warp, float (&sum)[HALVES][64]) {
  const Step<USED> step = read_step<USED>(ring, warp);
  UNROLL for (int half = 0; half < USED; ++half) {
    float d[64];
    start_products(d, ring.a16(warp), ring.b16(half));
    const SplitScale scale = split(finite_scale(step.halves[half]));
    const float factors[2] = {scale.factor(finite_scale(step.rows[0])), scale.factor(finite_scale(step.rows[1]))};
    mma_wait();
    pin(d);
    UNROLL for (int i = 0; i < 64; ++i) sum[half][i] = fmaf(d[i] * scale.first, factors[i / 2 % 2], sum[half][i]);
  }
  __syncwarp();
  ring.release(), ring.advance();
}

// Multiplies the first USED halves of a tile, and goes on through the tiles that are chained to it.
template <int USED, int HALVES, class Writer>
DEVICE void multiply_e4m3(Ring<HALVES>& ring, Writer& writer, int warp, float (&sum)[HALVES][64]) {
  constexpr bool CHAINS = USED == HALVES && Writer::STAGES;
  Step<USED> next = read_step<USED>(ring, warp);
  next.mark = SAME;
  _Pragma("unroll 1") for (;;) {
    _Pragma("unroll 1") while (next.is(SAME)) multiply_usual<false>(ring, writer, warp, next, sum);
    if (!CHAINS || !next.is(CHAINED)) break;
    multiply_usual<CHAINS>(ring, writer, warp, next, sum);
  }
  if (next.mark != SAME) return;
  // From the first unusual scale to the tile's end.
  _Pragma("unroll 1") do multiply_unusual<USED>(ring, warp, sum);
  while (ring.wait_for_mark(warp) == SAME);
}

template <int USED, int HALVES>
DEVICE void multiply_bf16(Ring<HALVES>& ring, int warp, float (&sum)[HALVES][64]) {
  _Pragma("unroll 1") do {
    pin(sum);
    mma_begin();
    UNROLL for (int k = 0; k < 4; ++k)
      UNROLL for (int half = 0; half < USED; ++half)
        mma_bf16(sum[half], ring.a16(warp) + 2 * k, ring.b16(half) + 2 * k);
    mma_commit();
    mma_wait();
    pin(sum);
    ring.release(), ring.advance();
  } while (ring.wait_for_mark(warp) == SAME);
}

template <bool SCALED, int USED, int HALVES, class Writer>
DEVICE void multiply(Ring<HALVES>& ring, Writer& writer, int warp, float (&sum)[HALVES][64]) {
  if constexpr (SCALED) multiply_e4m3<USED>(ring, writer, warp, sum);
  else multiply_bf16<USED>(ring, warp, sum);
}

// A warpgroup with no rows still takes its turns at the barriers.
template <int HALVES>
DEVICE void pass(Ring<HALVES>& ring, int warp) {
  _Pragma("unroll 1") do __syncwarp(), ring.release(), ring.advance();
  while (ring.wait_for_mark(warp) == SAME);
}

template <bool PAIRED, int HALVES>
DEVICE void load_bias(float (&sum)[HALVES][64], const float* bias, int tile_column, int n) {
  UNROLL for (int half = 0; half < HALVES; ++half) {
    const int first = result_column<PAIRED>(tile_column + half * TILE, n);
    UNROLL for (int i = 0; i < 64; ++i)
      if (PAIRED || sum_column(i) < n - first) sum[half][i] = __ldg(bias + first + sum_column(i));
  }
}

// `other` may take a tile that is no product, and returns whether it did.
template <bool WGRAD, bool SCALED, bool PAIRED = false, int HALVES, class Writer, class Other>
DEVICE void compute_tiles(Ring<HALVES>& ring, Writer& writer, int warp, int n, const float* bias, const float* fill,
                          Other other) {
  ring.join();
  _Pragma("unroll 1") for (u32 mark; (mark = ring.wait_for_mark(warp)) != END;) {
    const Place tile = ring.read_label();
    if (other(tile)) continue;
    if (warp / 4 * 64 >= tile.rows) {
      pass(ring, warp);
      continue;
    }
    float sum[HALVES][64] = {};
    if (!WGRAD && bias) load_bias<PAIRED>(sum, bias + i64(tile.batch) * n, tile.column, n);
    if (mark == EMPTY) {
      ring.release(), ring.advance();
      if constexpr (WGRAD) UNROLL for (auto& half : sum) UNROLL for (float& x : half) x = *fill;
    } else if (HALVES == 1 || PAIRED || tile.column + TILE < n) {
      multiply<SCALED, HALVES>(ring, writer, warp, sum);
    } else {
      multiply<SCALED, 1>(ring, writer, warp, sum);
    }
    writer.write(sum, {WGRAD ? tile.batch : 0, tile.row + 16 * warp, tile.rows - 16 * warp, tile.column});
  }
  ring.release();
}
