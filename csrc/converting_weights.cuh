// Reading a 128 x 128 tile of weights from shared memory, as the register operand of the tensor cores.
//
// The tile lies in boxes of 128 rows by 128 bytes, side by side. Its rows are the result's columns, or if TRANSPOSED
// the depth. Every read is free of bank conflicts.
#pragma once
#include "gemm.cuh"
#include "patch.cuh"

// A warp has 16 of the result's columns, and a lane two of those: 2 (l / 4) and the next if NEIGHBOURS, and else
// l / 4 and the one 8 further. Each source takes whichever it can read directly.
template <class W, bool TRANSPOSED>
constexpr bool NEIGHBOURS = (sizeof(W) == 2) != TRANSPOSED;

template <bool NEIGHBOURS>
DEVICE u32 column_in_warp(int which) {
  const u32 quad = threadIdx.x % 32 / 4;
  return NEIGHBOURS ? 2 * quad + which : quad + 8 * which;
}

// The largest magnitude that `thread`, one of `READERS`, finds in its share of the tile, as the bits of a float32.
template <class W, int READERS>
DEVICE u32 largest_magnitude(u32 tile, u32 thread) {
  constexpr int VECTORS = sizeof(W) * TILE_BYTES / 16 / READERS, AHEAD = 5;
  uint4 v[VECTORS];
  u32 words[2] = {};
  UNROLL for (int i = -AHEAD; i < VECTORS; ++i) {
    if (i >= 0) {
      words[0] = larger_magnitudes<W>(words[0], larger_magnitudes<W>(v[i].x, v[i].y));
      words[1] = larger_magnitudes<W>(words[1], larger_magnitudes<W>(v[i].z, v[i].w));
    }
    if (i + AHEAD < VECTORS) v[i + AHEAD] = load_shared_vector(tile + 16 * (thread + (i + AHEAD) * READERS));
  }
  const u32 word = larger_magnitudes<W>(words[0], words[1]);
  if constexpr (same<W, float>) return word & 0x7FFFFFFF;
  else return __float_as_uint(to_float(W{u16(max(word & 0x7FFF, word >> 16 & 0x7FFF))})) & 0x7FFFFFFF;
}

// The codes of two pairs of 16-bit floats. `inverses` is the scale's inverse twice, in bf16.
template <class W>
DEVICE u32 encode(u32 a, u32 b, u32 inverses) {
  const Eight<W> x{{a, b}};
  float v[4];
  UNROLL for (int pair = 0; pair < 2; ++pair) scale_pair(x, pair, inverses, v[2 * pair], v[2 * pair + 1]);
  return pack_e4m3(v[0], v[1], v[2], v[3]);
}

DEVICE u32 encode(u32 a, u32 b, u32 c, u32 d, u32 inverses) {
  const auto scaled = [&](u32 bits) { return __uint_as_float(bits) * __uint_as_float(inverses << 16); };
  return pack_e4m3(scaled(a), scaled(b), scaled(c), scaled(d));
}

// Fills the operands of a step's four products. swizzled() is linear in exclusive or, so that one address gives all.
template <class W, bool TRANSPOSED>
DEVICE void load_codes(u32 (&a)[4][4], u32 tile, u32 inverses, u32 warp) {
  const u32 lane = threadIdx.x % 32, quad = lane / 4, in_quad = lane % 4;
  // Transposed, a lane reads its four depths from four rows. Lanes 2 and 3 of a quad take the last two rows first.
  const u32 in_order = in_quad < 2 ? 0x3210 : 0x1032;
  const u32 named_depth = lane / 16 * 16 + lane % 8 / 2 * 4 + lane % 2 + (lane / 8 % 2 ^ lane % 8 / 4) * 2;

  if constexpr (sizeof(W) == 1 && !TRANSPOSED) {
    const u32 first = tile + swizzled(16 * warp + lane % 16, lane / 16);
    UNROLL for (int k = 0; k < 4; ++k) {
      const uint4 v = load_matrices<false>(first ^ swizzled(0, 2 * k));
      a[k][0] = v.x, a[k][1] = v.y, a[k][2] = v.z, a[k][3] = v.w;
    }
  } else if constexpr (sizeof(W) == 1) {
    const u32 even = in_quad < 2 ? 0x6420 : 0x2064, odd = even + 0x1111;
    UNROLL for (int k = 0; k < 4; ++k) {
      const uint4 v = load_matrices<true>(tile + swizzled(named_depth, warp) + k * 32 * 128);
      a[k][0] = __byte_perm(v.x, v.y, even), a[k][1] = __byte_perm(v.x, v.y, odd);
      a[k][2] = __byte_perm(v.z, v.w, even), a[k][3] = __byte_perm(v.z, v.w, odd);
    }
  } else if constexpr (sizeof(W) == 2 && !TRANSPOSED) {
    const u32 first = tile + swizzled(16 * warp + 2 * quad, in_quad / 2) + in_quad % 2 * 8;
    uint2 v[16];
    UNROLL for (int i = 0; i < 16; ++i)
      v[i] = load_shared_pair((first ^ swizzled(i % 2, i / 2 % 4 * 2)) + i / 8 * TILE_BYTES);
    UNROLL for (int i = 0; i < 16; ++i) a[i / 4][i % 4] = encode<W>(v[i].x, v[i].y, inverses);
  } else if constexpr (sizeof(W) == 2) {
    const u32 first = tile + warp / 4 * TILE_BYTES + swizzled(named_depth, warp % 4 * 2);
    uint4 v[8];
    UNROLL for (int i = 0; i < 8; ++i) v[i] = load_matrices<true>((first ^ swizzled(0, i % 2)) + i / 2 * 32 * 128);
    UNROLL for (int i = 0; i < 8; ++i) {
      a[i / 2][i % 2] = __byte_perm(encode<W>(v[i].x, v[i].y, inverses), 0, in_order);
      a[i / 2][i % 2 + 2] = __byte_perm(encode<W>(v[i].z, v[i].w, inverses), 0, in_order);
    }
  } else if constexpr (!TRANSPOSED) {
    const bool odd = quad % 2;  // reads its second 16 depths first
    const u32 first = tile + swizzled(16 * warp + quad, 4 * odd + in_quad);
    UNROLL for (int i = 0; i < 8; ++i) {
      u32 codes[2];
      UNROLL for (int j = 0; j < 2; ++j) {
        const uint4 v = load_shared_vector((first ^ swizzled(0, 4 * j)) + i / 2 * TILE_BYTES + i % 2 * 8 * 128);
        codes[j] = encode(v.x, v.y, v.z, v.w, inverses);
      }
      a[i / 2][i % 2] = odd ? codes[1] : codes[0], a[i / 2][i % 2 + 2] = odd ? codes[0] : codes[1];
    }
  } else {
    const u32 row = 4 * in_quad + (in_quad & 2);
    const u32 first = tile + warp / 2 * TILE_BYTES + swizzled(row, warp % 2 * 4 + quad / 2) + quad % 2 * 8;
    UNROLL for (int i = 0; i < 8; ++i) {
      uint2 v[4];
      UNROLL for (int j = 0; j < 4; ++j) v[j] = load_shared_pair((first ^ swizzled(j, 0)) + i * 16 * 128);
      a[i / 2][i % 2 * 2] = __byte_perm(encode(v[0].x, v[1].x, v[2].x, v[3].x, inverses), 0, in_order);
      a[i / 2][i % 2 * 2 + 1] = __byte_perm(encode(v[0].y, v[1].y, v[2].y, v[3].y, inverses), 0, in_order);
    }
  }
}
