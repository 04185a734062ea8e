// Reading a 128 x 128 tile of weights from shared memory, as the register operand of the tensor cores.
//
// The tile lies in boxes of 128 rows by 128 bytes, side by side. Its rows are the result's columns, or if TRANSPOSED
// the depth. Every read is free of bank conflicts.
#pragma once
#include "common/patch.cuh"
#include "gemm/gemm.cuh"

// A warp has 16 of the result's columns, and a lane two of those: 2 (l / 4) and the next if NEIGHBOURS, and else
// l / 4 and the one 8 further. Each source takes whichever it can read directly.
template <class W, bool TRANSPOSED>
constexpr bool NEIGHBOURS = (sizeof(W) == 2) != TRANSPOSED;

template <bool NEIGHBOURS>
DEVICE u32 column_in_warp(u32 which, u32 quad = threadIdx.x % 32 / 4) {
  return NEIGHBOURS ? 2 * quad + which : quad + 8 * which;
}

// Where the boxes lie. The first two are side by side, and so are the last two.
struct Boxes {
  u32 first, third;

  DEVICE u32 operator[](u32 box) const { return (box < 2 ? first : third) + box % 2 * TILE_BYTES; }
};

// The scales of stored codes: e8m0 bytes, or else floats.
struct TileScales {
  const u8* bytes;
  const float* floats;
  i64 group_stride, column_stride, step_stride;

  DEVICE i64 place(int group, int column, int step) const {
    return group * group_stride + column / TILE * column_stride + step * step_stride;
  }
};

// A warp's amax, as the bits of a float32, from each lane's larger_magnitudes.
template <class W>
DEVICE u32 warp_amax(u32 word) {
  if constexpr (!same<W, float>) word = __float_as_uint(to_float(W{u16(max(word & 0x7FFF, word >> 16 & 0x7FFF))}));
  return __reduce_max_sync(ALL_LANES, word & 0x7FFFFFFF);
}

// In the first half of the pair.
DEVICE ScalePair scale_for(u32 amax, bool rceil) { return choose_scales(amax >> 16 | min(amax & 0xFFFF, 1u), rceil); }

// The codes of four floats.
template <class W>
DEVICE u32 encode(const u32* words, float inverse) {
  Eight<W> x{};
  UNROLL for (int i = 0; i < sizeof(W); ++i) x.words[i] = words[i];
  return pack_e4m3(scaled(x, 0, inverse), scaled(x, 1, inverse), scaled(x, 2, inverse), scaled(x, 3, inverse));
}

// The row that a lane names to `load_matrices`, among 32 of transposed weights.
DEVICE u32 named_depth() {
  const u32 lane = threadIdx.x % 32;
  return lane / 16 * 16 + lane % 8 / 2 * 4 + lane % 2 + (lane / 8 % 2 ^ lane % 8 / 4) * 2;
}

// A lane's share of the weights for one of a step's four products, as they are stored.
template <class W, bool TRANSPOSED>
struct Fragment {
  u32 words[4 * sizeof(W)];

  DEVICE void set(int at, int stride, uint2 v) { words[at] = v.x, words[at + stride] = v.y; }
  DEVICE void set(int at, int stride, uint4 v) { set(at, 1, uint2{v.x, v.y}), set(at + stride, 1, uint2{v.z, v.w}); }

  // swizzled() is linear in exclusive or, so one address gives all the others.
  // Transposed, a lane reads its four depths from four rows. Lanes 2 and 3 of a quad take the last two rows first.
  DEVICE void read(Boxes boxes, int k, u32 warp) {
    const u32 lane = threadIdx.x % 32, quad = lane / 4, in_quad = lane % 4;
    if constexpr (sizeof(W) == 1 && !TRANSPOSED) {
      set(0, 2, load_matrices<false>((boxes[0] + swizzled(16 * warp + lane % 16, lane / 16)) ^ swizzled(0, 2 * k)));
    } else if constexpr (sizeof(W) == 1) {
      set(0, 2, load_matrices<true>(boxes[0] + swizzled(named_depth(), warp) + k * 32 * 128));
    } else if constexpr (sizeof(W) == 2 && !TRANSPOSED) {
      const u32 first = boxes[0] + swizzled(16 * warp + 2 * quad, in_quad / 2) + in_quad % 2 * 8;
      UNROLL for (int i = 0; i < 4; ++i)
        set(2 * i, 1, load_shared_pair((first ^ swizzled(i % 2, k % 2 * 4 + i / 2 * 2)) + k / 2 * TILE_BYTES));
    } else if constexpr (sizeof(W) == 2) {
      const u32 first = boxes[0] + warp / 4 * TILE_BYTES + swizzled(named_depth(), warp % 4 * 2);
      UNROLL for (int i = 0; i < 2; ++i) set(2 * i, 4, load_matrices<true>((first ^ swizzled(0, i)) + k * 32 * 128));
    } else if constexpr (!TRANSPOSED) {
      const u32 first = boxes[k] + swizzled(16 * warp + quad, quad % 2 * 4 + in_quad);  // odd quads: last 16 first
      UNROLL for (int i = 0; i < 4; ++i)
        set(4 * i, 2, load_shared_vector((first ^ swizzled(0, i / 2 * 4)) + i % 2 * 8 * 128));
    } else {
      const u32 first = boxes[warp / 2] + swizzled(4 * in_quad + (in_quad & 2), warp % 2 * 4 + quad / 2) + quad % 2 * 8;
      UNROLL for (int i = 0; i < 8; ++i)
        set(i / 4 * 8 + i % 4, 4, load_shared_pair((first ^ swizzled(i % 4, 0)) + (2 * k + i / 4) * 16 * 128));
    }
  }

  DEVICE void to_codes(u32 (&a)[4], float inverse) const {
    const bool swapped = threadIdx.x & 2, odd_quad = threadIdx.x & 4;
    u32 codes[4];
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (sizeof(W) == 1) codes[i] = words[i];
      else codes[i] = encode<W>(words + i * sizeof(W), inverse);
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (!TRANSPOSED) a[i] = sizeof(W) == 4 && odd_quad ? codes[i ^ 2] : codes[i];
      else if constexpr (sizeof(W) > 1) a[i] = __byte_perm(codes[i], 0, swapped ? 0x1032 : 0x3210);
      else a[i] = __byte_perm(codes[i & 2], codes[i | 1], (swapped ? 0x2064 : 0x6420) + i % 2 * 0x1111);
    }
  }
};
