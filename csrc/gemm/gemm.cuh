// What the GEMMs share. A block has two warpgroups that multiply, and one that serves them.
#pragma once
#include "common/floats.cuh"

constexpr int MATH_WARPS = 8, THREADS = 384, SHARED_BYTES = 227 * 1024;
constexpr int MATH_REGISTERS = 232, OTHER_REGISTERS = 40;
constexpr int TILE_BYTES = TILE * 128, SWIZZLE_BYTES = 1024;
constexpr float LARGEST_FLOAT = 0x1.fffffep127f;

static_assert(THREADS == 32 * MATH_WARPS + 128, "registers are traded between whole warpgroups");
static_assert(2 * MATH_REGISTERS + OTHER_REGISTERS <= 3 * (65536 / THREADS / 8 * 8), "or a warpgroup waits for ever");
static_assert(16 * MATH_WARPS == TILE, "a warp has 16 rows of a product");

// 16 bytes in rows of 128, under TMA's 128-byte swizzle.
DEVICE u32 swizzled(u32 row, u32 vector) { return row * 128 + (vector ^ row % 8) * 16; }

// Scale 255 comes out as Inf here. The codes under it are NaN, and so is their product.
DEVICE float finite_scale(u32 byte) { return fmaxf(__uint_as_float(byte << 23), 0x1p-127f); }

// A product of codes has two scales, of a tile and of a row. Times a usual tile scale, from 2^-22 to 1, any row scale
// gives a factor that float32 holds.
constexpr u32 USUAL_ODDNESS = 22;
DEVICE u32 oddness(u32 exponent) { return 127 - exponent; }

// Any other is split. The product takes `first`, which is as much as it can bear, and the factor takes the rest.
// A factor then leaves float32's range only if the result does, and 0 stays 0.
struct SplitScale {
  float first, rest;

  DEVICE float factor(float row_scale) const { return fminf(row_scale * rest, LARGEST_FLOAT); }
};

DEVICE SplitScale split(float scale) {
  const u32 exponent = __float_as_uint(scale) >> 23 & 255;
  const u32 first = oddness(exponent) <= USUAL_ODDNESS ? 127 : min(max(exponent, 127u - 100), 127u + 100);
  const float rest = scale * __uint_as_float((254 - first) << 23);
  return {exponent == 255 ? not_a_number() : __uint_as_float(first << 23), rest};
}

// Sets the rows of no group. One warp of each block calls it. If VECTOR, rows are aligned to 16 bytes.
template <bool VECTOR, class Out>
DEVICE void fill_spare_rows(Out* out, const Groups& groups, int m, int n) {
  const float value = *groups.fill;
  const i64 first = i64(groups.starts[groups.num_groups]) * n, end = i64(m) * n;
  const i64 thread = blockIdx.x * 32 + threadIdx.x % 32, threads = gridDim.x * 32;
  if constexpr (VECTOR) {
    const u32 word = same<Out, float> ? __float_as_uint(value) : pack<Out>(value, value);
    constexpr int STEP = 16 / sizeof(Out);
    _Pragma("unroll 1") for (i64 i = first + thread * STEP; i < end; i += threads * STEP)
      *reinterpret_cast<uint4*>(out + i) = uint4{word, word, word, word};
  } else {
    _Pragma("unroll 1") for (i64 i = first + thread; i < end; i += threads) out[i] = from_float<Out>(value);
  }
}
