// The math warps of the converting GEMM: the sums of one pass.
#pragma once
#include "gemm/converting_rings.cuh"

constexpr int MOST_SLABS_AHEAD = 3;  // whose sums leave registers for a second tile of MXFP4

template <int SUMS>
DEVICE void start_product(float (&d)[SUMS], const u32 (&a)[4][4], u32 tokens16) {
  pin(d);
  mma_begin();
  UNROLL for (int k = 0; k < 4; ++k) mma_e4m3(d, a[k], tokens16 + 2 * k, k > 0);
  mma_commit();
}

template <int SUMS, class W>
DEVICE void finish_product(float (&d)[SUMS], const Rings<W>& rings) {
  mma_wait();
  pin(d);
  if (elect_one()) barrier_arrive_in_block(rings.slot_empty(), rings.slot_owner());
}

// A lane's eight sums of 16 tokens.
DEVICE void add_scaled(float* sum, const float* d, float first, uint4 factors) {
  const u32 four[4] = {factors.x, factors.y, factors.z, factors.w};
  UNROLL for (int i = 0; i < 8; ++i) sum[i] = fmaf(d[i] * first, __uint_as_float(four[i / 4 * 2 + i % 2]), sum[i]);
}

// While one warpgroup scales a product, the other has the tensor cores.
template <int SLABS, bool SPLIT, class W>
DEVICE void multiply_step(Rings<W>& rings, const u32 (&a)[4][4], float first, float (&sum)[MOST_SLABS][32]) {
  constexpr int EARLY = SLABS < MOST_SLABS ? 4 : SPLIT ? 1 : 2;  // vectors of factors that there are registers for
  UNROLL for (int slab = 0; slab < SLABS; ++slab, rings.slot.advance()) {
    barrier_wait(rings.slot_loaded(), rings.slot.parity);
    float d[32];
    start_product(d, a, rings.tokens16());
    if (slab == 0 && elect_one()) barrier_arrive(rings.stage_empty());
    const u32 own = rings.factors(slab) + threadIdx.x % 4 * 16;
    uint4 factors[4];
    UNROLL for (int j = 0; j < EARLY; ++j) factors[j] = load_shared_vector(own + 64 * j);
    finish_product(d, rings);
    UNROLL for (int j = 0; j < 4; ++j) {
      add_scaled(sum[slab] + 8 * j, d + 8 * j, SPLIT ? first : 1, factors[j]);
      if (j + EARLY < 4) factors[j + EARLY] = load_shared_vector(own + 64 * (j + EARLY));
    }
  }
}

template <bool TRANSPOSED>
DEVICE void decode(const Rings<e2m1>& rings, int warp, u32 (&a)[4][4]) {
  Decoder<TRANSPOSED> decoder;
  decoder.read(rings.weights(), rings.drops(), warp);
  decoder.widen(rings.tables(), rings.widened(warp));
  decoder.to_codes(a);
}

template <int SLABS, class W, bool TRANSPOSED>
DEVICE void multiply(Rings<W>& rings, int warp, int steps, const float (&bias)[2], float (&sum)[MOST_SLABS][32]) {
  UNROLL for (int i = 0; i < SLABS * 32; ++i) sum[i / 32][i % 32] = bias[i / 2 % 2];
  _Pragma("unroll 1") do {
    barrier_wait(rings.stage_scaled(), rings.stage.parity);
    const uint2 header = load_shared_pair(rings.header());
    const float first = __uint_as_float(header.y);
    u32 a[4][4];
    if constexpr (Rings<W>::PACKED) {
      decode<TRANSPOSED>(rings, warp, a);
    } else {
      const Boxes boxes{rings.weights(), rings.weights() + 2 * TILE_BYTES};
      Fragment<W, TRANSPOSED> fragments[4];
      constexpr int AHEAD = sizeof(W) == 4 ? 1 : 4;  // as many as there are registers for
      UNROLL for (int k = -AHEAD; k < 4; ++k) {
        if (k >= 0) fragments[k].to_codes(a[k], __uint_as_float(header.x));
        if (k + AHEAD < 4) fragments[k + AHEAD].read(boxes, k + AHEAD, warp);
      }
    }
    pin(a);
    if (__all_sync(ALL_LANES, first == 1)) multiply_step<SLABS, false>(rings, a, first, sum);
    else multiply_step<SLABS, true>(rings, a, first, sum);
    rings.stage.advance(), rings.sheet.advance();
  } while (--steps);
  UNROLL for (int i = SLABS * 32; i < MOST_SLABS * 32; ++i) sum[i / 32][i % 32] = 0;
}

// A step of MXFP4 on up to ROWS rows. If there is MORE, it decodes the next step's `a` and `first` around its last
// product, which hides the waits for shared memory.
template <int ROWS, bool TRANSPOSED, bool MORE>
DEVICE void step_ahead(Rings<e2m1>& rings, int warp, u32 (&a)[4][4], float& first, float (&sum)[MOST_SLABS][32]) {
  constexpr int SLABS = (ROWS + SLAB - 1) / SLAB, SUMS = ROWS / SLABS / 2;
  const Rings<e2m1> now = rings;
  const float own_first = first;
  const bool is_split = !__all_sync(ALL_LANES, first == 1);
  rings.stage.advance(), rings.sheet.advance();
  UNROLL for (int slab = 0; slab < SLABS; ++slab, rings.slot.advance()) {
    const bool decodes = MORE && slab == SLABS - 1;
    Decoder<TRANSPOSED> next;
    barrier_wait(rings.slot_loaded(), rings.slot.parity);
    if (decodes) {
      barrier_wait(rings.stage_scaled(), rings.stage.parity);
      next.read(rings.weights(), rings.drops(), warp);
      first = __uint_as_float(load_shared_pair(rings.header()).y);
    }
    float d[SUMS];
    start_product(d, a, rings.tokens16());
    if (slab == 0 && elect_one()) barrier_arrive(now.stage_empty());
    if (decodes) next.widen(rings.tables(), rings.widened(warp));
    uint4 factors[SUMS / 8];
    UNROLL for (int j = 0; j < SUMS / 8; ++j)
      factors[j] = load_shared_vector(now.factors(slab) + threadIdx.x % 4 * 16 + 64 * j);
    finish_product(d, rings);
    if (is_split) {
      UNROLL for (float& x : d) x *= own_first;
      pin(d), __syncwarp();  // or the compiler multiplies in every step, and selects
    }
    UNROLL for (int j = 0; j < SUMS / 8; ++j) add_scaled(sum[slab] + 8 * j, d + 8 * j, 1, factors[j]);
    if (decodes) next.to_codes(a), pin(a);
  }
}

template <int ROWS, bool TRANSPOSED>
DEVICE void multiply_ahead(Rings<e2m1>& rings, int warp, int steps, const float (&bias)[2],
                           float (&sum)[MOST_SLABS][32]) {
  UNROLL for (int i = 0; i < ROWS / 2; ++i) sum[i / 32][i % 32] = bias[i / 2 % 2];
  barrier_wait(rings.stage_scaled(), rings.stage.parity);
  float first = __uint_as_float(load_shared_pair(rings.header()).y);
  u32 a[4][4];
  decode<TRANSPOSED>(rings, warp, a);
  pin(a);
  _Pragma("unroll 1") while (--steps) step_ahead<ROWS, TRANSPOSED, true>(rings, warp, a, first, sum);
  step_ahead<ROWS, TRANSPOSED, false>(rings, warp, a, first, sum);
  UNROLL for (int i = ROWS / 2; i < MOST_SLABS * 32; ++i) sum[i / 32][i % 32] = 0;
}

template <class W, bool TRANSPOSED, int SLABS = MOST_SLABS>
DEVICE void multiply_rows(int rows, Rings<W>& rings, int warp, int steps, const float (&bias)[2],
                          float (&sum)[MOST_SLABS][32]) {
  if constexpr (SLABS > 1) {
    if (rows <= (SLABS - 1) * SLAB) return multiply_rows<W, TRANSPOSED, SLABS - 1>(rows, rings, warp, steps, bias, sum);
  }
  if constexpr (Rings<W>::PACKED && SLABS == 1) {
    if (rows <= 32) return multiply_ahead<32, TRANSPOSED>(rings, warp, steps, bias, sum);
    if (rows <= 48) return multiply_ahead<48, TRANSPOSED>(rings, warp, steps, bias, sum);
  }
  if constexpr (Rings<W>::PACKED && SLABS <= MOST_SLABS_AHEAD)
    multiply_ahead<SLABS * SLAB, TRANSPOSED>(rings, warp, steps, bias, sum);
  else multiply<SLABS, W, TRANSPOSED>(rings, warp, steps, bias, sum);
}
