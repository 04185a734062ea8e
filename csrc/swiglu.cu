// weight * silu(gate) * up and its derivative, quantized before they reach memory.
// h is [rows, 2 width], gate first, and 8 divides the width.
#include "patch.cuh"

DEVICE float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp2(x * -1.4426950408889634f)); }

// The grid is [chunks * tiles of the width].
template <class T, Region REGION>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<T>(2))
void swiglu(const T* h, const float* weights, const int* slots, const Chunk* chunks, u8* codes, u8* scales, int width,
            int rceil) {
  const int tiles = ceil_div(width, TILE), tile = blockIdx.x % tiles, index = blockIdx.x / tiles;
  const Chunk chunk = chunks[index];
  const int row = chunk.first_row + patch_row(), column = tile * TILE + patch_column();
  const int rows = column < width ? chunk.rows - patch_row() : 0;

  Patch<T> patch, ups;
  float weight[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    const T* gate = h + i64(row + i) * 2 * width + column;
    patch[i] = Eight<T>::load(gate, i < rows);
    ups[i] = Eight<T>::load(gate + width, i < rows);
  }
  int slot[8];
  UNROLL for (int i = 0; i < 8; ++i) slot[i] = i < rows ? slots[row + i] : -1;
  UNROLL for (int i = 0; i < 8; ++i) weight[i] = slot[i] >= 0 ? weights[slot[i]] : 0.0f;
  UNROLL for (int i = 0; i < 8; ++i) {
    float v[8];
    UNROLL for (int j = 0; j < 8; ++j) v[j] = ups[i][j] * (patch[i][j] * sigmoid(patch[i][j]) * weight[i]);
    patch[i] = Eight<T>::of(v);
  }
  write_quantized<REGION, false>(patch, rowwise_target(codes, scales, index, chunk, tile, tiles), rceil);
}

// Which tile of dh a block of `swiglu_backward` writes.
//
// If PAIRED, 128 divides the width, and a block writes a tile of dgate and the same tile of dup.
// Otherwise their tiles do not line up, so a block writes one tile of dh. Blocks then alternate between dh's two
// halves, so that the second to read an input finds it in L2.
template <bool PAIRED>
struct Turn {
  int chunk, tile;

  DEVICE Turn(u32 block, int width) {
    const u32 gate_tiles = ceil_div(width, TILE), blocks = PAIRED ? gate_tiles : ceil_div(2 * width, TILE);
    const u32 turn = block % blocks;
    chunk = block / blocks, tile = PAIRED ? turn : turn / 2 + turn % 2 * gate_tiles;
  }
};

// Blocks that hold three tiles are too few to keep memory busy, so each fetches a later one's inputs while it
// quantizes. It looks 12 MB ahead: twice as far, they leave L2 before they are used.
template <class T>
constexpr u32 BLOCKS_AHEAD = (12 << 20) / (3 * TILE * TILE * sizeof(T));

template <class T>
DEVICE void prefetch_inputs(const T* grad, const T* h, Chunk chunk, int tile, int width) {
  const int row = threadIdx.x % TILE, column = tile * TILE;
  if (row >= chunk.rows || column >= width) return;
  const i64 start = i64(chunk.first_row + row) * width;
  const int count = min(TILE, width - column);
  prefetch(h + 2 * start + threadIdx.x / TILE * width + column, count);
  if (threadIdx.x < TILE) prefetch(grad + start + column, count);
}

// Writes dh rowwise and colwise, the activation colwise, and each tile's part of the weights' gradients,
// to `partial_dweights` [tiles of the width, slots].
template <class T, bool PAIRED, Region ROWWISE, Region COLWISE, Region ACTIVATION>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<T>(3))
void swiglu_backward(const T* grad, const T* h, const float* weights, const int* slots, const Chunk* chunks,
                     u8* row_codes, u8* row_scales, u8* column_codes, u8* column_scales, u8* activation_codes,
                     u8* activation_scales, float* partial_dweights, int slot_count, int width, int rceil) {
  __shared__ float row_weights[TILE], dweights[TILE][17];  // 16 patches a row, and one more against bank conflicts
  const Turn<PAIRED> turn(blockIdx.x, width), later(min(blockIdx.x + BLOCKS_AHEAD<T>, gridDim.x - 1), width);
  const int gate_tiles = ceil_div(width, TILE), dh_tiles = ceil_div(2 * width, TILE);
  const Chunk chunk = chunks[turn.chunk], later_chunk = chunks[later.chunk];
  const int dh_column = turn.tile * TILE + patch_column();
  const bool of_up = !PAIRED && dh_column >= width, all_of_up = !PAIRED && turn.tile >= gate_tiles;
  const int row = chunk.first_row + patch_row(), column = of_up ? dh_column - width : dh_column;
  const int rows = column < width ? chunk.rows - patch_row() : 0;

  const int slot = threadIdx.x < chunk.rows ? slots[chunk.first_row + threadIdx.x] : -1;
  // Each input gives its registers to a result: gate to dh, up to dup and grad to the activation.
  Patch<T> first, second, third;
  const T *next_h = h + i64(row) * 2 * width + column, *next_grad = grad + i64(row) * width + column;
  UNROLL for (int i = 0; i < 8; ++i, next_h += 2 * width, next_grad += width) {
    first[i] = Eight<T>::load(next_h, i < rows);
    second[i] = Eight<T>::load(next_h + width, i < rows && !of_up);
    third[i] = Eight<T>::load(next_grad, i < rows);
  }
  if (threadIdx.x < TILE) row_weights[threadIdx.x] = slot >= 0 ? weights[slot] : 0.0f;
  __syncthreads();
  const auto weight_of = [&](int i) { return i < rows ? row_weights[patch_row() + i] : 0.0f; };

  if (all_of_up) {
    UNROLL for (int i = 0; i < 8; ++i) {
      float dup[8];
      UNROLL for (int j = 0; j < 8; ++j) dup[j] = third[i][j] * (first[i][j] * sigmoid(first[i][j]) * weight_of(i));
      first[i] = Eight<T>::of(dup);
    }
    prefetch_inputs(grad, h, later_chunk, later.tile, width);
  } else {
    UNROLL for (int i = 0; i < 8; ++i) {
      const float weight = weight_of(i);
      float dh[8], dup[8], activation[8], dweight = 0;
      UNROLL for (int j = 0; j < 8; ++j) {
        const float gate = first[i][j], up = second[i][j], da = third[i][j];
        const float s = sigmoid(gate), silu = gate * s, weighted = silu * weight, da_up = da * up;
        dup[j] = da * weighted;
        dh[j] = of_up ? dup[j] : da_up * weight * fmaf(silu, 1.0f - s, s);
        activation[j] = up * weighted;
        dweight = fmaf(silu, da_up, dweight);
      }
      first[i] = Eight<T>::of(dh);
      second[i] = Eight<T>::of(dup);
      third[i] = of_up ? Eight<T>{} : Eight<T>::of(activation);
      dweights[patch_row() + i][patch_column() / 8] = of_up ? 0.0f : dweight;
    }
    prefetch_inputs(grad, h, later_chunk, later.tile, width);
    const Target target = colwise_target(activation_codes, activation_scales, turn.chunk, turn.tile, width);
    write_quantized<ACTIVATION, true>(third, target, rceil);
    if constexpr (ACTIVATION == Region::NONE) __syncthreads();
    if (slot >= 0) {
      float sum = 0;
      UNROLL for (int patch = 0; patch < 16; ++patch) sum += dweights[threadIdx.x][patch];
      partial_dweights[i64(turn.tile) * slot_count + slot] = sum;
    }
  }

  const auto write_dh = [&](const Patch<T>& dh, int tile) {
    const int index = turn.chunk;
    write_quantized<ROWWISE, false>(dh, rowwise_target(row_codes, row_scales, index, chunk, tile, dh_tiles), rceil);
    write_quantized<COLWISE, true>(dh, colwise_target(column_codes, column_scales, index, tile, 2 * width), rceil);
  };
  write_dh(first, turn.tile);
  if constexpr (PAIRED) write_dh(second, gate_tiles + turn.tile);
}
