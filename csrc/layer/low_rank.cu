// The products of a low-rank path. A factor is [E, rank, width], and t is [chunks, 128, rank].
//
// Memory bounds all three, so each warp reads its operands straight into the registers of `mma.sync`. A product sums
// over its depth in any order, so a thread may hold eight consecutive values of depth where the instruction has others.
#include "common/floats.cuh"

constexpr int THREADS = 256, RANKS = 16, STRIP = 64;

// A lane's place in a fragment: `line` is a row of A and a column of B, and `quad` picks a quarter of the depth.
DEVICE int line() { return threadIdx.x % 32 / 4; }
DEVICE int quad() { return threadIdx.x % 4; }

// sums [16, 8] += A [16, 32] B [32, 8]. A lane gives depths 8 quad to 8 quad + 7, of the rows line and line + 8 of A
// and of column line of B. It gets the columns 2 quad and 2 quad + 1 of the upper row, and then of the lower.
template <class T>
DEVICE void multiply(float (&sums)[4], const Eight<T>& upper, const Eight<T>& lower, const Eight<T>& b) {
  if constexpr (same<T, float>) {
    // Each value is the sum of two in bf16, and the product of the two low parts is too small to count.
    Eight<bf16> high[3], low[3];
    UNROLL for (int i = 0; i < 3; ++i) {
      float v[8];
      UNROLL for (int j = 0; j < 8; ++j) v[j] = i == 0 ? upper[j] : i == 1 ? lower[j] : b[j];
      high[i] = Eight<bf16>::of(v);
      UNROLL for (int j = 0; j < 8; ++j) v[j] -= high[i][j];
      low[i] = Eight<bf16>::of(v);
    }
    multiply(sums, low[0], low[1], high[2]);
    multiply(sums, high[0], high[1], low[2]);
    multiply(sums, high[0], high[1], high[2]);
  } else {
    UNROLL for (int i = 0; i < 4; i += 2)
      mma_16x8x16<T>(sums, upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1], b.words[i],
                     b.words[i + 1]);
  }
}

// Eight values of one row of a chunk that has rows, or zeros. With CODES, x is a rowwise operand, padded with zeros.
template <class T, bool CODES, bool VECTOR>
DEVICE Eight<T> load_row(const void* x, const u8* scales, int chunk, int first_row, int rows, int row, int column,
                         int width) {
  if constexpr (CODES) {
    // Past the last row it reads that one and masks it, since loads in branches would wait for each other.
    const int steps = ceil_div(width, TILE), read = min(row, rows - 1);
    const u32 mask = row < rows ? ~0u : 0u;
    const u8* from = static_cast<const u8*>(x) + i64(first_row + read) * steps * TILE + column;
    const u8* tile = scales + (i64(chunk) * steps + column / TILE) * TILE_SCALES;
    const uint2 codes = *reinterpret_cast<const uint2*>(from);
    return dequantize<T>(uint2{codes.x & mask, codes.y & mask}, tile[scale_offset(read) + column / 32 % 4] & mask);
  } else {
    const T* from = static_cast<const T*>(x) + i64(first_row + row) * width + column;
    return Eight<T>::template load<VECTOR>(from, 1, row < rows ? width - column : 0);
  }
}

template <class T>
struct ToRankArgs {
  const void* x;
  const u8* scales;
  const T* factor;
  const Chunk* chunks;
  T* t;
  int rank, width;
};

// The grid is [chunks * parts of the rank], and a warp takes 16 rows. VECTOR: floats can be read eight at a time.
template <class T, bool CODES, bool VECTOR>
__global__ __launch_bounds__(THREADS)
void to_rank(const __grid_constant__ ToRankArgs<T> args) {
  const int rank = args.rank, width = args.width;
  const int parts = ceil_div(rank, RANKS), index = blockIdx.x / parts, first = blockIdx.x % parts * RANKS;
  const Chunk chunk = args.chunks[index];
  const int top = threadIdx.x / 32 * 16, row = top + line();
  float sums[2][4] = {};
  for (int left = 0; top < chunk.rows && left < width; left += TILE) {
    UNROLL for (int block = 0; block < 4; ++block) {
      const int column = left + 32 * block + 8 * quad();
      Eight<T> a[2];
      UNROLL for (int i = 0; i < 2; ++i)
        a[i] = load_row<T, CODES, VECTOR>(args.x, args.scales, index, chunk.first_row, chunk.rows, row + 8 * i,
                                          column, width);
      UNROLL for (int half = 0; half < 2; ++half) {
        const int r = first + 8 * half + line();
        const T* from = args.factor + (i64(chunk.group) * rank + r) * width + column;
        multiply(sums[half], a[0], a[1], Eight<T>::template load<VECTOR>(from, 1, r < rank ? width - column : 0));
      }
    }
  }
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int own = row + i / 2 * 8, r = first + 8 * half + 2 * quad() + i % 2;
      if (r < rank)
        args.t[(i64(index) * TILE + own) * rank + r] = from_float<T>(own < chunk.rows ? sums[half][i] : 0.0f);
    }
  }
}

template <class T, class Base, class Out>
struct FromRankArgs {
  const T *t, *factor;
  const Chunk* chunks;
  const Base* base;
  Out* out;
  int rank, width;
};

// out = base + t factor. The grid is [chunks * runs of 256 columns], and a warp takes 32 columns of a whole chunk.
// Column n of its product j is the warp's column n / 2 * 8 + 2 j + n % 2, so that a lane gets eight in a row.
template <class T, class Base, class Out, bool VECTOR, bool RANK_OF_8>
__global__ __launch_bounds__(THREADS)
void from_rank(const __grid_constant__ FromRankArgs<T, Base, Out> args) {
  const int rank = args.rank, width = args.width;
  const int runs = ceil_div(width, THREADS), index = blockIdx.x / runs;
  const int left = blockIdx.x % runs * THREADS + threadIdx.x / 32 * 32, column = left + 8 * quad();
  const Chunk chunk = args.chunks[index];
  Eight<T> b[4] = {};
  for (int top = 0; left < width && top < chunk.rows; top += 16) {
    const int row = top + line();
    const i64 at = i64(chunk.first_row + row) * width + column;
    Eight<Base> before[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const int count = row + 8 * i < chunk.rows ? width - column : 0;
      before[i] = Eight<Base>::template load<VECTOR>(args.base + at + i64(8 * i) * width, 1, count);
    }
    float sums[4][4] = {};
    for (int part = 0; part < rank; part += 32) {
      const int r = part + 8 * quad();
      if (top == 0 || rank > 32) {
        UNROLL for (int j = 0; j < 4; ++j) {
          const int own = left + line() / 2 * 8 + 2 * j + line() % 2;
          const T* from = args.factor + (i64(chunk.group) * rank + r) * width + own;
          b[j] = Eight<T>::template load<false>(from, width, own < width ? rank - r : 0);
        }
      }
      const T* thin = args.t + (i64(index) * TILE + row) * rank + r;
      const Eight<T> upper = Eight<T>::template load<RANK_OF_8>(thin, 1, rank - r);
      const Eight<T> lower = Eight<T>::template load<RANK_OF_8>(thin + 8 * rank, 1, rank - r);
      UNROLL for (int j = 0; j < 4; ++j) multiply(sums[j], upper, lower, b[j]);
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      float v[8];
      UNROLL for (int j = 0; j < 8; ++j) v[j] = before[i][j] + sums[j / 2][2 * i + j % 2];
      if (row + 8 * i < chunk.rows && column < width)
        store_floats<VECTOR>(args.out + at + i64(8 * i) * width, v, width - column);
    }
  }
}

template <class T>
struct RankWgradArgs {
  const T* t;
  const void* x;
  const u8* scales;
  Groups groups;
  T* out;
  int rank, width;
};

// The grid is [E * parts of the rank * strips of 64 columns]. The rows are the depth, and a block's warps take turns
// at 32 of them, so that an expert with many rows holds up no others. A lane reads 8 x 8 values, and gives its column j
// to product j. The warps' sums are added in order.
template <class T, bool CODES, bool VECTOR>
__global__ __launch_bounds__(THREADS)
void rank_wgrad(const __grid_constant__ RankWgradArgs<T> args) {
  constexpr int WARPS = THREADS / 32;
  __shared__ float partial[WARPS][4][8][32];
  const int rank = args.rank, width = args.width, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int strips = ceil_div(width, STRIP), parts = ceil_div(rank, RANKS), group = blockIdx.x / strips / parts;
  const int left = blockIdx.x % strips * STRIP, r = blockIdx.x / strips % parts * RANKS + line();
  const int start = args.groups.starts[group], rows = args.groups.starts[group + 1] - start;
  const int first_chunk = args.groups.chunk_starts[group], busy = min(ceil_div(rows, 32), WARPS);
  const float fill = *args.groups.fill;
  float sums[8][4] = {};
  for (int top = 32 * warp; top < rows; top += THREADS) {
    const int above = top / TILE * TILE, chunk = first_chunk + top / TILE, row = top - above + 8 * quad();
    Eight<T> patch[8], thin[2];
    const int column = left + 8 * line();
    UNROLL for (int i = 0; i < 2; ++i) {  // past the rank it reads the last one, whose sums are not stored
      const T* from = args.t + (i64(chunk) * TILE + row) * rank + min(r + 8 * i, rank - 1);
      thin[i] = Eight<T>::template load<false>(from, rank, 8);
    }
    UNROLL for (int i = 0; i < 8; ++i)
      patch[i] = load_row<T, CODES, VECTOR>(args.x, args.scales, chunk, start + above, rows - above, row + i, column,
                                            width);
    UNROLL for (int j = 0; j < 8; ++j) {
      float v[8];
      UNROLL for (int i = 0; i < 8; ++i) v[i] = patch[i][j];
      multiply(sums[j], thin[0], thin[1], Eight<T>::of(v));
    }
  }
  if (warp < busy)
    UNROLL for (int i = 0; i < 32; ++i) partial[warp][i % 4][i / 4][lane] = sums[i / 4][i % 4];
  __syncthreads();
  const int own = r + warp / 2 * 8, column = left + 16 * quad() + warp % 2 * 8;
  if (warp >= 4 || own >= rank || column >= width) return;
  float v[8];
  UNROLL for (int j = 0; j < 8; ++j) v[j] = fill;
  for (int other = 0; other < busy; ++other)
    UNROLL for (int j = 0; j < 8; ++j) v[j] += partial[other][warp][j][lane];
  store_floats<VECTOR>(args.out + (i64(group) * rank + own) * width + column, v, width - column);
}
