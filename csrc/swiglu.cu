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
    UNROLL for (int j = 0; j < 8; ++j) v[j] = patch[i][j] * sigmoid(patch[i][j]) * ups[i][j] * weight[i];
    patch[i] = Eight<T>::of(v);
  }
  write_quantized<REGION, false>(patch, rowwise_target(codes, scales, index, chunk, tile, tiles), rceil);
}

// Writes dh rowwise and colwise, the activation colwise, and each tile's part of the weights' gradients,
// to `partial_dweights` [tiles of the width, slots].
//
// If PAIRED, 128 divides the width, and a block writes a tile of dgate and the same tile of dup.
// Otherwise their tiles do not line up, so a block writes one tile of dh. Blocks then alternate between dh's two halves,
// so that the second to read an input finds it in L2.
template <class T, bool PAIRED, Region ROWWISE, Region COLWISE, Region ACTIVATION>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<T>(3))
void swiglu_backward(const T* grad, const T* h, const float* weights, const int* slots, const Chunk* chunks,
                     u8* row_codes, u8* row_scales, u8* column_codes, u8* column_scales, u8* activation_codes,
                     u8* activation_scales, float* partial_dweights, int slot_count, int width, int rceil) {
  __shared__ float row_weights[TILE], row_dweights[TILE];
  const int gate_tiles = ceil_div(width, TILE), dh_tiles = ceil_div(2 * width, TILE);
  const int blocks = PAIRED ? gate_tiles : dh_tiles, index = blockIdx.x / blocks, turn = blockIdx.x % blocks;
  const int tile = PAIRED ? turn : turn / 2 + turn % 2 * gate_tiles;
  const Chunk chunk = chunks[index];
  const int dh_column = tile * TILE + patch_column();
  const bool of_up = !PAIRED && dh_column >= width;
  const int row = chunk.first_row + patch_row(), column = of_up ? dh_column - width : dh_column;
  const int rows = column < width ? chunk.rows - patch_row() : 0;

  const int slot = threadIdx.x < chunk.rows ? slots[chunk.first_row + threadIdx.x] : -1;
  // Each input gives its registers to a result: gate to dh, up to dup and grad to the activation.
  Patch<T> first, second, third;
  UNROLL for (int i = 0; i < 8; ++i) {
    const T* gate = h + i64(row + i) * 2 * width + column;
    first[i] = Eight<T>::load(gate, i < rows);
    second[i] = Eight<T>::load(gate + width, i < rows);
    third[i] = Eight<T>::load(grad + i64(row + i) * width + column, i < rows);
  }
  if (threadIdx.x < TILE) row_weights[threadIdx.x] = slot >= 0 ? weights[slot] : 0.0f;
  __syncthreads();

  UNROLL for (int i = 0; i < 8; ++i) {
    const float weight = i < rows ? row_weights[patch_row() + i] : 0.0f;
    float dh[8], dup[8], activation[8], dweight = 0;
    UNROLL for (int j = 0; j < 8; ++j) {
      const float gate = first[i][j], up = second[i][j], weighted = third[i][j] * weight;
      const float s = sigmoid(gate), silu = gate * s;
      dup[j] = weighted * silu;
      dh[j] = of_up ? dup[j] : weighted * up * (s + silu * (1.0f - s));
      activation[j] = silu * up * weight;
      dweight += silu * up * third[i][j];
    }
    first[i] = Eight<T>::of(dh);
    second[i] = Eight<T>::of(dup);
    third[i] = of_up ? Eight<T>{} : Eight<T>::of(activation);
    if (of_up) dweight = 0;
    UNROLL for (int lane = 1; lane < 16; lane *= 2) dweight += __shfl_xor_sync(ALL_LANES, dweight, lane);
    if (patch_column() == 0) row_dweights[patch_row() + i] = dweight;
  }

  const auto write_dh = [&](const Patch<T>& patch, int at) {
    write_quantized<ROWWISE, false>(patch, rowwise_target(row_codes, row_scales, index, chunk, at, dh_tiles), rceil);
    write_quantized<COLWISE, true>(patch, colwise_target(column_codes, column_scales, index, at, 2 * width), rceil);
  };
  if (PAIRED || tile < gate_tiles) {
    write_quantized<ACTIVATION, true>(third, colwise_target(activation_codes, activation_scales, index, tile, width),
                                      rceil);
    __syncthreads();
    if (slot >= 0) partial_dweights[i64(tile) * slot_count + slot] = row_dweights[threadIdx.x];
  }
  write_dh(first, tile);
  if constexpr (PAIRED) write_dh(second, gate_tiles + tile);
}
