// The weighted activation and its derivative, quantized before they reach memory.
// The result is [rows, width], and 8 divides the width. h is twice as wide if the activation is gated.
#include "common/activation.cuh"
#include "common/sums.cuh"

template <Gating GATING>
constexpr int PARTS = GATING == Gating::NONE ? 1 : 2;

// The inputs of a row's value j. Interleaved, `first` holds the pairs of values 0 to 3, and `second` the others.
template <Gating GATING, class T>
DEVICE float2 gate_and_up(const Eight<T>& first, const Eight<T>& second, int j) {
  if constexpr (GATING == Gating::NONE) return {first[j], 0.0f};
  else if constexpr (GATING == Gating::HALVES) return {first[j], second[j]};
  else return j < 4 ? float2{first[2 * j], first[2 * j + 1]} : float2{second[2 * j - 8], second[2 * j - 7]};
}

template <class T>
struct ActivateArgs {
  const T* h;
  RowWeights weights;
  const Chunk* chunks;
  Operand out;
  Shape shape;
  int width, rceil;
};

// The grid is [chunks * tiles of the width].
template <class T, Function FUNCTION, Gating GATING, bool SHAPED, Region REGION>
__global__ __launch_bounds__(TILE_THREADS, same<T, bf16> && !SHAPED ? 3 : resident_blocks<T>(2))
void activate(const __grid_constant__ ActivateArgs<T> args) {
  constexpr bool INTERLEAVED = GATING == Gating::INTERLEAVED;
  const Activation<FUNCTION, GATING, SHAPED> activation{args.shape};
  const int width = args.width, tiles = ceil_div(width, TILE), tile = blockIdx.x % tiles, index = blockIdx.x / tiles;
  const Chunk chunk = args.chunks[index];
  const int row = chunk.first_row + patch_row(), column = tile * TILE + patch_column();
  const int rows = column < width ? chunk.rows - patch_row() : 0;

  const int own = patch_row() + threadIdx.x % 8;
  const int slot = own < chunk.rows ? args.weights.slot(chunk.first_row + own) : 0;
  Patch<T> patch, second;
  const T* next = args.h + i64(row) * PARTS<GATING> * width + (INTERLEAVED ? 2 * column : column);
  UNROLL for (int i = 0; i < 8; ++i, next += PARTS<GATING> * width) {
    patch[i] = Eight<T>::load(next, i < rows);
    if constexpr (GATING != Gating::NONE) second[i] = Eight<T>::load(next + (INTERLEAVED ? 8 : width), i < rows);
  }
  const float own_weight = args.weights.values && own < chunk.rows ? args.weights.values[slot] : 1.0f;
  UNROLL for (int i = 0; i < 8; ++i) {
    // Past the last column, a weight that is not finite would spoil the padding.
    const float of_row = __shfl_sync(ALL_LANES, own_weight, i, 8), weight = column < width ? of_row : 1.0f;
    float v[8];
    UNROLL for (int j = 0; j < 8; ++j) {
      const float2 in = gate_and_up<GATING>(patch[i], second[i], j);
      v[j] = activation(in.x, in.y, weight, 0.0f).result;
    }
    patch[i] = Eight<T>::of(v);
  }
  write_quantized<REGION, false>(patch, rowwise_target(args.out, index, chunk, tile, tiles), args.rceil);
}

// Which tile a block of `activate_backward` takes.
//
// If ALIGNED, it takes a tile of the activation, and writes the one or two whole tiles of dh that go with it.
// Halves whose width 128 does not divide have no such tiles, so a block writes one tile of dh. Blocks then alternate
// between dh's two halves, so that the second to read an input finds it in L2.
template <bool ALIGNED>
struct Turn {
  int chunk, tile;

  DEVICE Turn(u32 block, int width) {
    const u32 tiles = ceil_div(width, TILE), blocks = ALIGNED ? tiles : ceil_div(2 * width, TILE);
    const u32 turn = block % blocks;
    chunk = block / blocks, tile = ALIGNED ? turn : turn / 2 + turn % 2 * tiles;
  }
};

// Blocks that hold three tiles are too few to keep memory busy, so each fetches a later one's inputs while it
// quantizes. It looks 12 MB ahead: twice as far, they leave L2 before they are used.
template <class T>
constexpr u32 BLOCKS_AHEAD = (12 << 20) / (3 * TILE * TILE * sizeof(T));

template <Gating GATING, class T>
DEVICE void prefetch_inputs(const T* grad, const T* h, Chunk chunk, int tile, int width) {
  const int row = threadIdx.x % TILE, part = threadIdx.x / TILE, column = tile * TILE;
  if (row >= chunk.rows || column >= width) return;
  const i64 start = i64(chunk.first_row + row) * width;
  const int count = min(TILE, width - column);
  const int place = GATING == Gating::INTERLEAVED ? 2 * column + part * count : part * width + column;
  if (part < PARTS<GATING>) prefetch(h + PARTS<GATING> * start + place, count);
  if (part == 0) prefetch(grad + start + column, count);
}

// Four values from `from`, and four from half a tile further on.
template <class T>
DEVICE Eight<T> load_split(const T* from, bool first_wanted, bool second_wanted) {
  Eight<T> x;
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int i = 0; i < sizeof(T) / 2; ++i) {
      const uint2* at = reinterpret_cast<const uint2*>(from + half * TILE / 2) + i;
      const uint2 v = (half ? second_wanted : first_wanted) ? __ldg(at) : uint2{};
      x.words[half * sizeof(T) + 2 * i] = v.x, x.words[half * sizeof(T) + 2 * i + 1] = v.y;
    }
  }
  return x;
}

template <class T>
struct ActivateBackwardArgs {
  const T *grad, *h;
  RowWeights weights;
  const Chunk* chunks;
  Operand rowwise, colwise, activated;
  float *partial_dweights, *partial_sums;
  Shape shape;
  int rows, width, rceil;
};

// Writes dh rowwise and colwise, and the activation colwise. Each tile's part of the weights' gradients goes to
// `partial_dweights` [tiles of the width, rows], and if SUMS, each chunk's sums of dh to `partial_sums` [chunks, h's].
template <class T, Function FUNCTION, Gating GATING, bool SHAPED, bool ALIGNED, Region ROWWISE, Region COLWISE,
          Region ACTIVATED, bool SUMS>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<T>(3))
void activate_backward(const __grid_constant__ ActivateBackwardArgs<T> args) {
  static_assert(ALIGNED || GATING == Gating::HALVES, "only halves can leave the tiles of dh");
  constexpr bool INTERLEAVED = GATING == Gating::INTERLEAVED;
  __shared__ float row_weights[TILE];
  const Activation<FUNCTION, GATING, SHAPED> activation{args.shape};
  const int width = args.width;
  const Turn<ALIGNED> turn(blockIdx.x, width), later(min(blockIdx.x + BLOCKS_AHEAD<T>, gridDim.x - 1), width);
  const int h_width = PARTS<GATING> * width, tiles = ceil_div(width, TILE), dh_tiles = ceil_div(h_width, TILE);
  const Chunk chunk = args.chunks[turn.chunk], later_chunk = args.chunks[later.chunk];
  const int own_column = turn.tile * TILE + (INTERLEAVED ? patch_column() / 2 : patch_column());
  const bool of_up = !ALIGNED && own_column >= width, all_of_up = !ALIGNED && turn.tile >= tiles;
  const int row = chunk.first_row + patch_row(), column = of_up ? own_column - width : own_column;
  const int rows = column < width ? chunk.rows - patch_row() : 0;

  const bool has_row = threadIdx.x < chunk.rows;
  const int slot = has_row ? args.weights.slot(chunk.first_row + threadIdx.x) : 0;
  // Each input gives its registers to a result: the two patches of h to those of dh, and grad to the activation.
  Patch<T> first, second = {}, third;
  const T *next_h = args.h + i64(row) * h_width + (INTERLEAVED ? 2 * column : column);
  const T* next_grad = args.grad + i64(row) * width + column;
  UNROLL for (int i = 0; i < 8; ++i, next_h += h_width, next_grad += width) {
    first[i] = Eight<T>::load(next_h, i < rows);
    if constexpr (INTERLEAVED) {
      const bool both = i < rows && column + TILE / 2 < width;
      second[i] = Eight<T>::load(next_h + TILE, both);
      third[i] = load_split(next_grad, i < rows, both);
    } else {
      if constexpr (GATING == Gating::HALVES)
        second[i] = Eight<T>::load(next_h + width, i < rows && (SHAPED || !of_up));
      third[i] = Eight<T>::load(next_grad, i < rows);
    }
  }
  if (threadIdx.x < TILE) row_weights[threadIdx.x] = args.weights.values && has_row ? args.weights.values[slot] : 1.0f;
  __syncthreads();
  // Past the last column, a weight that is not finite would spoil the padding.
  const auto terms_of = [&](int i, int j) {
    const bool inside = i < rows && (!INTERLEAVED || j < 4 || column + TILE / 2 < width);
    const float2 in = gate_and_up<GATING>(first[i], second[i], j);
    return activation(in.x, in.y, inside ? row_weights[patch_row() + i] : 0.0f, third[i][j]);
  };

  if (all_of_up) {
    UNROLL for (int i = 0; i < 8; ++i) {
      float dup[8];
      UNROLL for (int j = 0; j < 8; ++j) dup[j] = terms_of(i, j).dup;
      first[i] = Eight<T>::of(dup);
    }
    prefetch_inputs<GATING>(args.grad, args.h, later_chunk, later.tile, width);
  } else {
    UNROLL for (int i = 0; i < 8; ++i) {
      float dweight = 0;
      // Other rows are zeros already. The branch also keeps ptxas from working on all rows at once, and spilling.
      if (i < rows) {
        float dh[2][8], activated[8];
        UNROLL for (int j = 0; j < 8; ++j) {
          const Terms terms = terms_of(i, j);
          if constexpr (INTERLEAVED) dh[j / 4][j % 4 * 2] = terms.dgate, dh[j / 4][j % 4 * 2 + 1] = terms.dup;
          else dh[0][j] = of_up ? terms.dup : terms.dgate, dh[1][j] = terms.dup;
          activated[j] = terms.result;
          dweight += terms.dweight;
        }
        first[i] = Eight<T>::of(dh[0]);
        second[i] = Eight<T>::of(dh[1]);
        third[i] = of_up ? Eight<T>{} : Eight<T>::of(activated);
      }
      row_parts()[patch_row() + i][patch_column() / 8] = of_up ? 0.0f : dweight;
    }
    prefetch_inputs<GATING>(args.grad, args.h, later_chunk, later.tile, width);
    const Target target = colwise_target(args.activated, turn.chunk, turn.tile, width);
    write_quantized<ACTIVATED, true, INTERLEAVED>(third, target, args.rceil);
    if constexpr (ACTIVATED == Region::NONE) __syncthreads();
    if (args.weights.values)
      write_row_sums(args.partial_dweights + i64(turn.tile) * args.rows + chunk.first_row, chunk.rows);
  }

  const auto write_dh = [&](const Patch<T>& dh, int tile) {
    const int index = turn.chunk;
    write_quantized<ROWWISE, false>(dh, rowwise_target(args.rowwise, index, chunk, tile, dh_tiles), args.rceil);
    write_quantized<COLWISE, true>(dh, colwise_target(args.colwise, index, tile, h_width), args.rceil);
    if constexpr (COLWISE == Region::NONE) __syncthreads();
    if constexpr (SUMS) {
      float sums[8] = {};
      UNROLL for (int i = 0; i < 8; ++i) UNROLL for (int j = 0; j < 8; ++j) sums[j] += dh[i][j];
      write_column_sums(sums, args.partial_sums + i64(index) * h_width + tile * TILE, h_width - tile * TILE);
    }
  };
  write_dh(first, INTERLEAVED ? 2 * turn.tile : turn.tile);
  if constexpr (INTERLEAVED) {
    if (2 * turn.tile + 1 < dh_tiles) write_dh(second, 2 * turn.tile + 1);
  } else if constexpr (GATING == Gating::HALVES && ALIGNED) {
    write_dh(second, tiles + turn.tile);
  }
}
