// A block of 256 threads holds a 128 x 128 tile in registers, as patches of 8 x 8, and quantizes it from there.
#pragma once
#include "floats.cuh"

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
DEVICE Target rowwise_target(u8* codes, u8* scales, int chunk_index, Chunk chunk, int tile, int tiles) {
  const int pitch = tiles * TILE;
  return {codes + i64(chunk.first_row) * pitch + tile * TILE, pitch, chunk.rows, TILE,
          scales + (i64(chunk_index) * tiles + tile) * TILE_SCALES, 0};
}

DEVICE Target colwise_target(u8* codes, u8* scales, int chunk_index, int tile, int width) {
  return {codes + (i64(chunk_index) * width + tile * TILE) * TILE, TILE, width - tile * TILE, TILE,
          scales + (i64(chunk_index) * ceil_div(width, TILE) + tile) * TILE_SCALES, 0};
}

// A peak stands for a largest magnitude. It is a bf16, rounded to odd, which leaves the choice of scale unchanged.
// Peaks travel two to a register.

template <class T>
DEVICE u32 peak_pair(const Eight<T>& x, int pair) {
  if constexpr (same<T, bf16>) return x.words[pair];
  const u32 a = __float_as_uint(x[2 * pair]), b = __float_as_uint(x[2 * pair + 1]);
  return __byte_perm(a, b, 0x7632) | __vminu2(__byte_perm(a, b, 0x5410), 0x00010001);
}

// The scale bytes of two peaks, each in its half of a register, and their inverses as bf16.
struct ScalePair { u32 bytes, inverses; };

DEVICE ScalePair choose_scales(u32 peaks, bool rceil) {
  constexpr u32 BOTH = 0x00010001;
  peaks &= 0x7FFF * BOTH;
  // 448 is 1.75 * 2^8, so rceil adds 1 to the exponent if the 7-bit mantissa is above 0x60.
  const u32 exponents = (peaks + (rceil ? 0x1F * BOTH : 0)) >> 7 & 0x1FF * BOTH;
  const u32 bytes = __vmaxu2(exponents, 8 * BOTH) - 8 * BOTH;
  const u32 not_finite = ((peaks + 0x80 * BOTH) >> 15 & BOTH) * 0x7FFF;
  return {bytes | not_finite, (254 * BOTH - bytes) << 7 | not_finite};
}

DEVICE u32 twice(u32 pair, int half) { return __byte_perm(pair, 0, half ? 0x3232 : 0x1010); }

// Values 2 * pair and the next, times two powers of two. What bf16 would round, e4m3 flushes to zero anyway.
template <class T>
DEVICE void scale_pair(const Eight<T>& x, int pair, u32 inverses, float& low, float& high) {
  const u32 word = same<T, bf16> ? multiply_bf16_pairs(x.words[pair], inverses) : inverses;
  low = __uint_as_float(word << 16), high = __uint_as_float(word & 0xFFFF0000);
  if constexpr (!same<T, bf16>) low *= x[2 * pair], high *= x[2 * pair + 1];
}

struct Exchange {
  uint4 peaks[8][16];
  u32 scales[TILE];
};

template <class T>
DEVICE void row_peaks(const Patch<T>& patch, int lanes, u32 (&peaks)[4]) {
  UNROLL for (int pair = 0; pair < 4; ++pair) {
    u32 rows[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const Eight<T>& x = patch[2 * pair + i];
      rows[i] = larger_magnitudes(larger_magnitudes(peak_pair(x, 0), peak_pair(x, 1)),
                                  larger_magnitudes(peak_pair(x, 2), peak_pair(x, 3)));
    }
    peaks[pair] = larger_magnitudes(__byte_perm(rows[0], rows[1], 0x5410), __byte_perm(rows[0], rows[1], 0x7632));
    UNROLL for (int lane = 1; lane < lanes; lane *= 2)
      peaks[pair] = larger_magnitudes(peaks[pair], __shfl_xor_sync(ALL_LANES, peaks[pair], lane));
  }
}

template <class T>
DEVICE void own_column_peaks(const Patch<T>& patch, u32 (&peaks)[4]) {
  UNROLL for (int pair = 0; pair < 4; ++pair) {
    peaks[pair] = peak_pair(patch[0], pair);
    UNROLL for (int row = 1; row < 8; ++row) peaks[pair] = larger_magnitudes(peaks[pair], peak_pair(patch[row], pair));
  }
}

// A warp holds 16 rows.
template <class T>
DEVICE void column_peaks(const Patch<T>& patch, int warps, Exchange& exchange, u32 (&peaks)[4]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  own_column_peaks(patch, peaks);
  UNROLL for (u32& pair : peaks) pair = larger_magnitudes(pair, __shfl_xor_sync(ALL_LANES, pair, 16));
  if (lane < 16) exchange.peaks[warp][lane] = uint4{peaks[0], peaks[1], peaks[2], peaks[3]};
  __syncthreads();
  UNROLL for (int other = 1; other < warps; ++other) {
    const uint4 v = exchange.peaks[warp ^ other][lane % 16];
    const u32 theirs[4] = {v.x, v.y, v.z, v.w};
    UNROLL for (int pair = 0; pair < 4; ++pair) peaks[pair] = larger_magnitudes(peaks[pair], theirs[pair]);
  }
}

template <class T>
DEVICE u32 tile_peaks(const Patch<T>& patch, Exchange& exchange) {
  u32 peaks[4];
  own_column_peaks(patch, peaks);
  const u32 pair = larger_magnitudes(larger_magnitudes(peaks[0], peaks[1]), larger_magnitudes(peaks[2], peaks[3]));
  const u32 of_warp = __reduce_max_sync(ALL_LANES, max(pair & 0x7FFF, pair >> 16 & 0x7FFF));
  if (threadIdx.x % 32 == 0) exchange.peaks[0][threadIdx.x / 32].x = of_warp;
  __syncthreads();
  return twice(__reduce_max_sync(ALL_LANES, exchange.peaks[0][threadIdx.x % 8].x), 0);
}

DEVICE Exchange& shared_exchange() {
  __shared__ Exchange exchange;
  return exchange;
}

// Room to transpose a tile of codes. Eight codes at place p of line l lie at [l][p ^ l / 8], clear of bank conflicts.
DEVICE uint2 (&shared_codes())[TILE][16] {
  __shared__ uint2 codes[TILE][16];
  return codes;
}

// Quantizes the tile along its rows, or along its columns if TRANSPOSE. The whole block must call it.
// If SPLIT, a patch's columns are two runs of four, half a tile apart.
template <Region REGION, bool TRANSPOSE, bool SPLIT = false, class T>
DEVICE void write_quantized(const Patch<T>& patch, const Target& to, bool rceil) {
  static_assert(TRANSPOSE || !SPLIT, "a row's codes must be in order");
  if constexpr (REGION != Region::NONE) {
    Exchange& exchange = shared_exchange();
    const u32 first_line = TRANSPOSE ? patch_column() : patch_row();
    const u32 place = (TRANSPOSE ? patch_row() : patch_column()) / 8;
    // Either way, a thread stores eight lines from patch_row() on.
    u8* next = to.codes + patch_row() * to.pitch + patch_column();
    const int lines = patch_column() < to.depth ? to.lines - patch_row() : 0;
    const auto store = [&](int i, uint2 codes) {
      if (i < lines) __stcs(reinterpret_cast<uint2*>(next), codes);  // leaves L2 to the inputs
      next += to.pitch;
    };
    __syncthreads();  // an earlier call may still be reading shared memory

    u32 peaks[4];
    if constexpr (REGION == Region::TILE) peaks[0] = peaks[1] = peaks[2] = peaks[3] = tile_peaks(patch, exchange);
    else if constexpr (TRANSPOSE) column_peaks(patch, REGION == Region::BLOCK ? 2 : 8, exchange, peaks);
    else row_peaks(patch, REGION == Region::BLOCK ? 4 : 16, peaks);

    UNROLL for (int pair = 0; pair < 4; ++pair) {
      const ScalePair scales = choose_scales(peaks[pair], rceil);
      float v[2][8];
      UNROLL for (int j = 0; j < 8; ++j) {
        const int half = j / 4, at = j % 4 * 2;
        if constexpr (TRANSPOSE) scale_pair(patch[j], pair, scales.inverses, v[0][j], v[1][j]);
        else scale_pair(patch[2 * pair + half], j % 4, twice(scales.inverses, half), v[half][at], v[half][at + 1]);
      }
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 line = (SPLIT ? first_line / 2 + pair / 2 * TILE / 2 + pair % 2 * 2 : first_line + 2 * pair) + half;
        const float* x = v[half];
        const uint2 codes{pack_e4m3(x[0], x[1], x[2], x[3]), pack_e4m3(x[4], x[5], x[6], x[7])};
        if constexpr (TRANSPOSE) shared_codes()[line][place ^ (SPLIT ? line : first_line) / 8] = codes;
        else store(2 * pair + half, codes);
        if (place % 4 == pair) reinterpret_cast<u8*>(exchange.scales)[4 * line + place / 4] = scales.bytes >> 16 * half;
      }
    }
    __syncthreads();

    if constexpr (TRANSPOSE) {
      UNROLL for (int i = 0; i < 8; ++i) store(i, shared_codes()[patch_row() + i][place ^ first_line / 8]);
    }
    if (threadIdx.x < TILE) {
      const int line = threadIdx.x / 4 + threadIdx.x % 4 * 32;
      if (!to.scale_pitch || line < to.lines)
        *reinterpret_cast<u32*>(to.scales + (to.scale_pitch ? line * to.scale_pitch : 4 * threadIdx.x)) =
            exchange.scales[line];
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
  return words <= 32 ? 4 : words <= 96 ? 2 : 1;
}
