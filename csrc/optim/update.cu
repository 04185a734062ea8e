// The optimizer's step. A block reads a tile's gradient and weights once, and writes the weights once.
// kernels/updates.py describes the state, and the code and remainder of a trainable weight.
#include "common/sums.cuh"

constexpr int WARPS = TILE_THREADS / 32;
constexpr float LEAST_SQUARES = 1e-30f, TINY = 1e-36f, WORD_UNIT = 0x1p120f;
constexpr u32 SIGN = 0x80000000, LARGEST_CODE = 0x43E00000;

struct UpdateArgs {
  const void* grad;
  void* weights;
  u8* remainder;
  void *scales, *velocity;
  float* moments;
  int* steps;
  const int* seeds;
  u64* skipped;
  int rows, columns;
  float lr, decay, momentum, momentum_gain, log2_momentum, beta, gain, log2_beta;
};

DEVICE u32 mix(u32 x) {
  x *= 0x2C1B3C6D;
  x = (x ^ x >> 15) * 0x297A2D39;
  return x ^ x >> 15;
}

DEVICE float warp_sum(float x) {
  UNROLL for (int lane = 1; lane < 32; lane *= 2) x += __shfl_xor_sync(ALL_LANES, x, lane);
  return x;
}

// 1 - beta^steps, whose two terms would cancel.
DEVICE float share_seen(int steps, float log2_beta) { return -expm1f(steps * log2_beta * 0.69314718f); }

template <int COUNT>
DEVICE float sum_of(const float* values) {
  float sum = 0;
  UNROLL for (int i = 0; i < COUNT; ++i) sum += values[i];
  return sum;
}

// Thread t keeps the state of line t: the tile's rows, and then its columns.
struct Lines {
  alignas(16) float factors[2 * TILE];
  alignas(16) float noise[2 * TILE];  // 16 random bits each

  DEVICE static Eight<float> of_rows(const float* lines) { return eight(lines + patch_row()); }
  DEVICE static Eight<float> of_columns(const float* lines) { return eight(lines + TILE + patch_column()); }
  DEVICE static Eight<float> eight(const float* at) {
    const uint4 a = reinterpret_cast<const uint4*>(at)[0], b = reinterpret_cast<const uint4*>(at)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

// The sum of g^2 along this thread's line.
template <class G>
DEVICE float line_squares(const Patch<G>& g) {
  __shared__ __align__(16) float column_parts[16][TILE];
  float columns[8] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    float row = 0;
    UNROLL for (int j = 0; j < 8; ++j) {
      const float x = g[i][j];
      row = fmaf(x, x, row), columns[j] = fmaf(x, x, columns[j]);
    }
    row_parts()[patch_row() + i][threadIdx.x % 16] = row;
  }
  Eight<float>::of(columns).store(&column_parts[threadIdx.x / 16][patch_column()]);
  __syncthreads();
  if (threadIdx.x < TILE) return sum_of<16>(row_parts()[threadIdx.x]);
  float sum = 0;
  UNROLL for (const auto& part : column_parts) sum += part[threadIdx.x - TILE];
  return sum;
}

// A thread's patch of the weights. `step` holds what is to be taken from each, and `at` is the first one's index.
template <class W, class Scale>
struct Weights {
  Patch<W> patch;

  DEVICE void load(const UpdateArgs& args, i64 at, int rows) {
    const W* next = static_cast<const W*>(args.weights) + at;
    UNROLL for (int i = 0; i < 8; ++i, next += args.columns) patch[i] = Eight<W>::load(next, i < rows);
  }

  // The next float32 is taken as often as what rounding to the nearest has lost is a share of the way there.
  DEVICE static float rounded(float w, float step, u32 noise) {
    const float nearest = w - step;
    const u32 bits = __float_as_uint(nearest);
    if constexpr (same<W, bf16>) return __uint_as_float(bits + noise & 0xFFFF0000);
    const float lost = w - nearest - step;
    const float other = __uint_as_float((__float_as_uint(lost) ^ bits) & SIGN ? bits - 1 : bits + 1);
    return (noise + 0.5f) * 0x1p-16f * fabsf(other - nearest) < fabsf(lost) ? other : nearest;
  }

  // Takes updates at a rate of 1, and leaves their running means times `rate`.
  DEVICE static void add_momentum(const UpdateArgs& args, i64 at, int rows, float (&step)[8][8], const Lines& lines,
                                  float rate) {
    const Eight<float> of_columns = lines.of_columns(lines.noise);
    W* next = static_cast<W*>(args.velocity) + at;
    UNROLL for (int i = 0; i < 8; ++i, next += args.columns) {
      const Eight<W> old = Eight<W>::load(next, i < rows);
      const u32 of_row = __float_as_uint(lines.noise[patch_row() + i]);
      float kept[8];
      UNROLL for (int j = 0; j < 8; ++j) {
        const float mean = fmaf(args.momentum, old[j], args.momentum_gain * step[i][j]);
        kept[j] = same<W, bf16> ? rounded(mean, 0, of_row ^ of_columns.words[j]) : mean;
        step[i][j] = mean * rate;
      }
      if (i < rows) Eight<W>::of(kept).store(next);
    }
  }

  DEVICE void update(const UpdateArgs& args, i64 at, int rows, float (&step)[8][8], const Lines& lines) {
    const Eight<float> of_rows = lines.of_rows(lines.noise), of_columns = lines.of_columns(lines.noise);
    W* next = static_cast<W*>(args.weights) + at;
    UNROLL for (int i = 0; i < 8; ++i, next += args.columns) {
      float w[8];
      UNROLL for (int j = 0; j < 8; ++j)
        w[j] = rounded(patch[i][j], fmaf(patch[i][j], args.decay, step[i][j]), of_rows.words[i] ^ of_columns.words[j]);
      if (i < rows) Eight<W>::of(w).store(next);
    }
  }
};

template <class Scale>
struct Weights<e4m3, Scale> {
  uint2 codes[8], remainders[8];
  float scale;

  DEVICE void load(const UpdateArgs& args, i64 at, int rows) {
    UNROLL for (int i = 0; i < 8; ++i, at += args.columns) {
      codes[i] = i < rows ? __ldcs(reinterpret_cast<const uint2*>(static_cast<const u8*>(args.weights) + at)) : uint2{};
      remainders[i] = i < rows ? __ldcs(reinterpret_cast<const uint2*>(args.remainder + at)) : uint2{};
    }
    if constexpr (same<Scale, float>) scale = static_cast<const float*>(args.scales)[blockIdx.x];
    else scale = __uint_as_float(u32(static_cast<const u8*>(args.scales)[blockIdx.x]) << 23);
  }

  // Value j of a row, before the scale. Two values' 16 bits lie side by side, and no borrow passes between them.
  DEVICE float value(int i, int j) const {
    const u32 high = j < 4 ? codes[i].x : codes[i].y, low = (j < 4 ? remainders[i].x : remainders[i].y) ^ 0x80808080;
    const u32 pair = __byte_perm(low, high, j % 4 < 2 ? 0x5140 : 0x7362) - 0x00800080;
    return __uint_as_float(int(j % 2 ? pair : pair << 16) >> 4 & 0x87FFF000) * WORD_UNIT;
  }

  DEVICE void update(const UpdateArgs& args, i64 at, int rows, float (&w)[8][8], const Lines& lines) {
    __shared__ u32 of_warps[WARPS];
    float largest = 0;
    UNROLL for (int i = 0; i < 8; ++i)
      UNROLL for (int j = 0; j < 8; ++j) {
        const float v = value(i, j);
        w[i][j] = fmaf(v, scale, -fmaf(v, args.decay * scale, w[i][j]));
        largest = fmaxf(largest, fabsf(w[i][j]));
      }
    of_warps[threadIdx.x / 32] = __reduce_max_sync(ALL_LANES, __float_as_uint(largest));
    __syncthreads();
    largest = __uint_as_float(__reduce_max_sync(ALL_LANES, of_warps[threadIdx.x % WARPS]));

    const float mantissa = same<Scale, float> ? __uint_as_float(__float_as_uint(scale) & 0x7FFFFF | 127 << 23) : 1.0f;
    const int exponent = max((int(__float_as_uint(largest / mantissa) - LARGEST_CODE + 0x7FFFFF) >> 23) + 127, 1);
    const float next_scale = __uint_as_float(exponent << 23) * mantissa;
    const float inverse = same<Scale, float> ? 1 / next_scale : __uint_as_float(254 - exponent << 23);
    if (threadIdx.x == 0) {
      if constexpr (same<Scale, float>) static_cast<float*>(args.scales)[blockIdx.x] = next_scale;
      else static_cast<u8*>(args.scales)[blockIdx.x] = exponent;
    }

    // Half a code is added with the noise, so that the high byte is the nearest code.
    const Eight<float> of_rows = lines.of_rows(lines.noise), of_columns = lines.of_columns(lines.noise);
    UNROLL for (int i = 0; i < 8; ++i, at += args.columns) {
      u32 words[8], high[2], low[2];
      UNROLL for (int j = 0; j < 8; ++j) {
        const u32 noise = (of_rows.words[i] >> 4 | 128 << 12) ^ of_columns.words[j] >> 4;
        const u32 bits = __float_as_uint(w[i][j] * inverse * (1 / WORD_UNIT)) + noise;
        words[j] = bits << 4 | bits & SIGN;
      }
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32* four = words + 4 * half;
        const u32 first = __byte_perm(four[0], four[1], 0x7362), second = __byte_perm(four[2], four[3], 0x7362);
        high[half] = __byte_perm(first, second, 0x7632), low[half] = __byte_perm(first, second, 0x5410) ^ 0x80808080;
      }
      if (i < rows) {
        __stcs(reinterpret_cast<uint2*>(static_cast<u8*>(args.weights) + at), uint2{high[0], high[1]});
        __stcs(reinterpret_cast<uint2*>(args.remainder + at), uint2{low[0], low[1]});
      }
    }
  }
};

// 8 divides the columns. With two blocks on a multiprocessor, one computes while the other waits for memory.
template <class G, class W, class Scale>
__global__ __launch_bounds__(TILE_THREADS, sizeof(G) > 2 || sizeof(W) > 2 ? 1 : 2)
void update_tiles(const __grid_constant__ UpdateArgs args) {
  __shared__ Lines lines;
  __shared__ __align__(16) float squares_of_warps[WARPS], moments_of_warps[WARPS], updates_of_warps[WARPS];
  const u32 across = ceil_div(args.columns, TILE), down = ceil_div(args.rows, TILE), warp = threadIdx.x / 32;
  const int top = blockIdx.x / across % down * TILE, left = blockIdx.x % across * TILE;
  const int height = min(args.rows - top, TILE), width = min(args.columns - left, TILE);
  const int rows = patch_column() < width ? height - patch_row() : 0;
  const i64 first_row = i64(blockIdx.x / across / down) * args.rows + top + patch_row();
  const i64 at = first_row * args.columns + left + patch_column();

  Patch<G> g;
  UNROLL for (int i = 0; i < 8; ++i)
    g[i] = Eight<G>::load(static_cast<const G*>(args.grad) + at + i64(i) * args.columns, i < rows);
  float* moment_place = args.moments + i64(blockIdx.x) * 2 * TILE + threadIdx.x;
  const float old_moment = *moment_place;
  const int steps = args.steps[blockIdx.x] + 1, seed = args.seeds[blockIdx.x];
  Weights<W, Scale> weights;
  weights.load(args, at, rows);

  const float squares = line_squares(g), moment = args.beta * old_moment + args.gain * squares;
  lines.factors[threadIdx.x] = rsqrtf(moment + TINY);
  lines.noise[threadIdx.x] = __uint_as_float(mix(mix(mix(seed) + steps) + threadIdx.x) >> 16);
  squares_of_warps[warp] = warp_sum(squares), moments_of_warps[warp] = warp_sum(moment);
  __syncthreads();
  const float total = sum_of<WARPS / 2>(squares_of_warps);  // of the rows
  const bool finite = total < __uint_as_float(0x7F800000);
  if (!finite && threadIdx.x == 0) atomicAdd(args.skipped, 1);
  if (!finite || total <= LEAST_SQUARES) return;
  *moment_place = moment;
  if (threadIdx.x == 0) args.steps[blockIdx.x] = steps;

  const float root = sqrtf(sum_of<WARPS / 2>(moments_of_warps));
  const Eight<float> of_rows = lines.of_rows(lines.factors), of_columns = lines.of_columns(lines.factors);
  float step[8][8], updates = 0;
  UNROLL for (int i = 0; i < 8; ++i) {
    float row = 0;
    UNROLL for (int j = 0; j < 8; ++j) step[i][j] = g[i][j] * of_columns[j], row = fmaf(step[i][j], step[i][j], row);
    updates = fmaf(row * (of_rows[i] * root), of_rows[i] * root, updates);
  }
  updates_of_warps[warp] = warp_sum(updates);
  __syncthreads();
  const bool has_momentum = !same<W, e4m3> && args.velocity;
  const float correction = sqrtf(share_seen(steps, args.log2_beta));
  const float clip = fminf(correction, rsqrtf(sum_of<WARPS>(updates_of_warps) / (height * width)));
  const float rate = has_momentum ? clip : args.lr * clip;
  UNROLL for (int i = 0; i < 8; ++i) {
    const float factor = fminf(of_rows[i] * root * rate, 3e38f);  // a row without a gradient has a huge one
    UNROLL for (float& each : step[i]) each *= factor;
  }
  if constexpr (!same<W, e4m3>)
    if (has_momentum) weights.add_momentum(args, at, rows, step, lines, args.lr / share_seen(steps, args.log2_momentum));
  weights.update(args, at, rows, step, lines);
}
