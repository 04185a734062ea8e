// A block of 256 threads holds a 128 x 128 tile in registers, as patches of 8 x 8, and quantizes it from there.
#pragma once
#include "common/floats.cuh"

constexpr int TILE_THREADS = 256;

// Half a warp lies along a row of the tile.
DEVICE int patch_row() { return threadIdx.x / 16 * 8; }
DEVICE int patch_column() { return threadIdx.x % 16 * 8; }

template <class T>
using Patch = Eight<T>[8];

enum class Region { NONE, BLOCK, ROW, TILE };

// Where one quantized tile goes. Its lines are the tile's rows, or its columns if it is written transposed.
struct Target {
  u8* codes;
  i64 pitch;
  int lines, depth;  // codes past these are not written; 8 divides the depth
  u8* scales;
  i64 scale_pitch;  // 0 for the blocked layout
};

// Tile `tile` of the `tiles` along a chunk, in a rowwise operand.
DEVICE Target rowwise_target(Operand to, int chunk_index, Chunk chunk, int tile, int tiles) {
  const int pitch = tiles * TILE;
  return {to.codes + i64(chunk.first_row) * pitch + tile * TILE, pitch, chunk.rows, TILE,
          to.scales + (i64(chunk_index) * tiles + tile) * TILE_SCALES, 0};
}

DEVICE Target colwise_target(Operand to, int chunk_index, int tile, int width) {
  return {to.codes + (i64(chunk_index) * width + tile * TILE) * TILE, TILE, width - tile * TILE, TILE,
          to.scales + (i64(chunk_index) * ceil_div(width, TILE) + tile) * TILE_SCALES, 0};
}

// A peak stands for a largest magnitude. It is a bf16, rounded to odd, which leaves the choice of scale unchanged.
// Peaks travel two to a register.

template <class T>
DEVICE u32 peak_pair(const Eight<T>& x, int pair) {
  if constexpr (same<T, bf16>) return x.words[pair];
  const u32 a = __float_as_uint(x[2 * pair]), b = __float_as_uint(x[2 * pair + 1]);
  return __byte_perm(a, b, 0x7632) | __vminu2(__byte_perm(a, b, 0x5410), 0x00010001);
}

// The scales of two peaks, each in its half of a register: their bytes, and their inverses as bf16.
struct ScalePair {
  u32 bytes, inverses;

  DEVICE u8 byte(int half) const { return bytes >> 16 * half; }
  DEVICE float inverse(int half) const { return __uint_as_float(half ? inverses & 0xFFFF0000 : inverses << 16); }
};

DEVICE ScalePair choose_scales(u32 peaks, bool rceil) {
  constexpr u32 BOTH = 0x00010001;
  peaks &= 0x7FFF * BOTH;
  // 448 is 1.75 * 2^8, so rceil adds 1 to the exponent if the 7-bit mantissa is above 0x60.
  const u32 exponents = (peaks + (rceil ? 0x1F * BOTH : 0)) >> 7 & 0x1FF * BOTH;
  const u32 bytes = __vmaxu2(exponents, 8 * BOTH) - 8 * BOTH;
  const u32 not_finite = ((peaks + 0x80 * BOTH) >> 15 & BOTH) * 0x7FFF;
  return {bytes | not_finite, (254 * BOTH - bytes) << 7 | not_finite};
}

// Value j times a scale's inverse. What bf16 would round, e4m3 flushes to zero anyway.
template <class T>
DEVICE float scaled(const Eight<T>& x, int j, float inverse) {
  if constexpr (same<T, bf16>) return widened_product(x.words[j / 2], j % 2, inverse);
  else return x[j] * inverse;
}

// Quantizes 128 values under one scale, of which 16 / COUNT neighbouring lanes hold COUNT eights each. Returns the
// scale's byte. The whole warp must call it.
template <class T, int COUNT>
DEVICE u8 encode_row(const Eight<T> (&x)[COUNT], bool rceil, uint2 (&codes)[COUNT]) {
  u32 peaks = peak_pair(x[0], 0);
  UNROLL for (int i = 1; i < 4 * COUNT; ++i) peaks = larger_magnitudes(peaks, peak_pair(x[i / 4], i % 4));
  peaks = larger_magnitudes(peaks, __byte_perm(peaks, 0, 0x1032));
  UNROLL for (int lane = 1; lane < 16 / COUNT; lane *= 2)
    peaks = larger_magnitudes(peaks, __shfl_xor_sync(ALL_LANES, peaks, lane));
  const ScalePair scale = choose_scales(peaks, rceil);
  UNROLL for (int i = 0; i < COUNT; ++i) {
    float v[8];
    UNROLL for (int j = 0; j < 8; ++j) v[j] = scaled(x[i], j, scale.inverse(0));
    codes[i] = {pack_e4m3(v[0], v[1], v[2], v[3]), pack_e4m3(v[4], v[5], v[6], v[7])};
  }
  return scale.byte(0);
}

// Each of these finds a region's scales, and gives a thread the inverses for its eight lines.

// The lane with `bit` set keeps the second peaks, its neighbour the first, and each gets the other's.
DEVICE u32 trade_peaks(u32 first, u32 second, int bit) {
  const bool high = threadIdx.x & bit;
  return larger_magnitudes(high ? second : first, __shfl_xor_sync(ALL_LANES, high ? first : second, bit));
}

// A lane chooses the scales of two rows, in its block of columns.
template <Region REGION, class T>
DEVICE void scale_rows(const Patch<T>& patch, bool rceil, u8 (&bytes)[TILE][4], float (&inverses)[8]) {
  u32 pairs[4];
  UNROLL for (int pair = 0; pair < 4; ++pair) {
    u32 rows[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const Eight<T>& x = patch[2 * pair + i];
      rows[i] = larger_magnitudes(larger_magnitudes(peak_pair(x, 0), peak_pair(x, 1)),
                                  larger_magnitudes(peak_pair(x, 2), peak_pair(x, 3)));
    }
    pairs[pair] = larger_magnitudes(__byte_perm(rows[0], rows[1], 0x5410), __byte_perm(rows[0], rows[1], 0x7632));
  }
  u32 peaks = trade_peaks(trade_peaks(pairs[0], pairs[1], 1), trade_peaks(pairs[2], pairs[3], 1), 2);
  UNROLL for (int lane = 4; lane < 16 && REGION == Region::ROW; lane *= 2)
    peaks = larger_magnitudes(peaks, __shfl_xor_sync(ALL_LANES, peaks, lane));
  const ScalePair own = choose_scales(peaks, rceil);
  UNROLL for (int i = 0; i < 2; ++i) bytes[patch_row() + threadIdx.x % 4 * 2 + i][patch_column() / 32] = own.byte(i);
  UNROLL for (int i = 0; i < 8; ++i) inverses[i] = __shfl_sync(ALL_LANES, own.inverse(i % 2), i / 2, 4);
}

template <class T>
DEVICE uint4 column_peaks(const Patch<T>& patch) {
  u32 peaks[4];
  UNROLL for (int pair = 0; pair < 4; ++pair) {
    peaks[pair] = peak_pair(patch[0], pair);
    UNROLL for (int row = 1; row < 8; ++row) peaks[pair] = larger_magnitudes(peaks[pair], peak_pair(patch[row], pair));
  }
  return {peaks[0], peaks[1], peaks[2], peaks[3]};
}

// The line of a patch's column j. If SPLIT, its columns are two runs of four, half a tile apart.
template <bool SPLIT>
DEVICE u32 line_of(u32 first, u32 j) {
  return SPLIT ? first / 2 + j / 4 * (TILE / 2) + j % 4 : first + j;
}

// A thread chooses the scales of two columns, in one block of rows. Padding keeps the blocks in different banks.
template <Region REGION, bool SPLIT, class T>
DEVICE void scale_columns(const Patch<T>& patch, bool rceil, u8 (&bytes)[TILE][4], float (&inverses)[8]) {
  __shared__ __align__(16) u32 parts[4][4 * TILE / 2 + 8];
  __shared__ __align__(16) float chosen[4][TILE + 8];
  const u32 block = threadIdx.x % 4, pair = threadIdx.x / 4;
  reinterpret_cast<uint4*>(parts[threadIdx.x / 64])[threadIdx.x % 64] = column_peaks(patch);
  __syncthreads();
  u32 peaks = parts[block][pair];
  UNROLL for (int i = 1; i < 4; ++i) peaks = larger_magnitudes(peaks, parts[block][i * TILE / 2 + pair]);
  UNROLL for (int lane = 1; lane < 4 && REGION == Region::ROW; lane *= 2)
    peaks = larger_magnitudes(peaks, __shfl_xor_sync(ALL_LANES, peaks, lane));
  const ScalePair own = choose_scales(peaks, rceil);
  UNROLL for (int i = 0; i < 2; ++i) bytes[line_of<SPLIT>(pair / 4 * 8, pair % 4 * 2) + i][block] = own.byte(i);
  reinterpret_cast<float2*>(chosen[block])[pair] = float2{own.inverse(0), own.inverse(1)};
  __syncthreads();
  UNROLL for (int i = 0; i < 8; i += 4) {
    const float4 v = *reinterpret_cast<const float4*>(&chosen[threadIdx.x / 64][patch_column() + i]);
    inverses[i] = v.x, inverses[i + 1] = v.y, inverses[i + 2] = v.z, inverses[i + 3] = v.w;
  }
}

// Returns the scale's byte.
template <class T>
DEVICE u8 scale_tile(const Patch<T>& patch, bool rceil, float (&inverses)[8]) {
  __shared__ u32 of_warps[TILE_THREADS / 32];
  const uint4 peaks = column_peaks(patch);
  const u32 pair = larger_magnitudes(larger_magnitudes(peaks.x, peaks.y), larger_magnitudes(peaks.z, peaks.w));
  of_warps[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, max(pair & 0x7FFF, pair >> 16 & 0x7FFF));
  __syncthreads();
  const ScalePair scale = choose_scales(__reduce_max_sync(ALL_LANES, of_warps[threadIdx.x % 8]), rceil);
  UNROLL for (float& inverse : inverses) inverse = scale.inverse(0);
  return scale.byte(0);
}

template <bool TRANSPOSE>
DEVICE u8 (&shared_scales())[TILE][4] {
  __shared__ __align__(4) u8 bytes[TILE][4];
  return bytes;
}

// Room to transpose a tile of codes. Eight codes at place p of line l lie at [l][p ^ l / 8], clear of bank conflicts.
DEVICE uint2 (&shared_codes())[TILE][16] {
  __shared__ uint2 codes[TILE][16];
  return codes;
}

// Quantizes the tile along its rows, or along its columns if TRANSPOSE. The whole block must call it, and it is a
// barrier. Two calls along rows need another between them, as the first may still be reading shared memory.
template <Region REGION, bool TRANSPOSE, bool SPLIT = false, class T>
DEVICE void write_quantized(const Patch<T>& patch, const Target& to, bool rceil) {
  static_assert(TRANSPOSE || !SPLIT, "a row's codes must be in order");
  if constexpr (REGION != Region::NONE) {
    // Either way, a thread stores eight lines from patch_row() on.
    u8* next = to.codes + patch_row() * to.pitch + patch_column();
    const int lines = patch_column() < to.depth ? to.lines - patch_row() : 0;
    const auto store = [&](int i, uint2 codes) {
      if (i < lines) __stcs(reinterpret_cast<uint2*>(next), codes);  // leaves L2 to the inputs
      next += to.pitch;
    };

    auto& bytes = shared_scales<TRANSPOSE>();
    float inverses[8];
    u32 of_tile = 0;
    if constexpr (REGION == Region::TILE) of_tile = scale_tile(patch, rceil, inverses);
    else if constexpr (TRANSPOSE) scale_columns<REGION, SPLIT>(patch, rceil, bytes, inverses);
    else scale_rows<REGION>(patch, rceil, bytes, inverses);

    UNROLL for (int i = 0; i < 8; ++i) {
      float x[8];
      UNROLL for (int j = 0; j < 8; ++j) x[j] = scaled(patch[TRANSPOSE ? j : i], TRANSPOSE ? i : j, inverses[i]);
      const uint2 codes{pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])};
      const u32 line = line_of<SPLIT>(patch_column(), i);
      if constexpr (TRANSPOSE) shared_codes()[line][threadIdx.x / 16 ^ (SPLIT ? line / 8 : threadIdx.x % 16)] = codes;
      else store(i, codes);
    }
    __syncthreads();

    if constexpr (TRANSPOSE) {
      UNROLL for (int i = 0; i < 8; ++i) store(i, shared_codes()[patch_row() + i][threadIdx.x / 16 ^ threadIdx.x % 16]);
    }
    if (threadIdx.x < TILE) {
      const int line = threadIdx.x / 4 + threadIdx.x % 4 * 32;
      if (!to.scale_pitch || line < to.lines)
        *reinterpret_cast<u32*>(to.scales + (to.scale_pitch ? line * to.scale_pitch : 4 * threadIdx.x)) =
            REGION == Region::TILE ? of_tile * 0x01010101 : *reinterpret_cast<const u32*>(bytes[line]);
    }
  }
}

// The tile of a matrix that starts at `corner`, with zeros past `rows` and `columns`.
template <bool VECTOR, class T>
DEVICE void load_patch(Patch<T>& patch, const T* corner, i64 row_stride, i64 column_stride, int rows, int columns) {
  const T* next = corner + patch_row() * row_stride + patch_column() * (VECTOR ? 1 : column_stride);
  UNROLL for (int i = 0; i < 8; ++i, next += row_stride) {
    const int count = i < rows - patch_row() ? columns - patch_column() : 0;
    patch[i] = Eight<T>::template load<VECTOR>(next, column_stride, count);
  }
}

// How many blocks should share a multiprocessor, given that each thread holds `patches` of T.
template <class T>
constexpr int resident_blocks(int patches) {
  const int words = patches * 16 * sizeof(T);
  return words <= 32 ? (same<T, bf16> ? 5 : 4) : words <= 96 ? 2 : 1;
}
