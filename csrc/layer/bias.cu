// The second projection's bias, which the routing weight multiplies too, and the gradients of both.
#include "common/sums.cuh"
#include "common/tokens.cuh"

template <class T>
struct AddBiasArgs {
  T* out;
  const float* bias;
  RowWeights weights;
  const Chunk* chunks;
  int width;
};

// out: [rows, width]; bias: [groups, width]. The grid is [chunks * tiles of the width].
template <class T, bool VECTOR>
__global__ __launch_bounds__(TILE_THREADS)
void add_bias(const __grid_constant__ AddBiasArgs<T> args) {
  const int width = args.width;
  const int tiles = ceil_div(width, TILE), left = blockIdx.x % tiles * TILE, column = left + patch_column();
  const Chunk chunk = args.chunks[blockIdx.x / tiles];
  const int row = chunk.first_row + patch_row(), rows = column < width ? chunk.rows - patch_row() : 0;
  if (rows <= 0) return;
  Patch<T> patch;
  load_patch<VECTOR>(patch, args.out + i64(chunk.first_row) * width + left, width, 1, chunk.rows, width - left);
  const auto own = Eight<float>::load<VECTOR>(args.bias + i64(chunk.group) * width + column, 1, width - column);
  float weight[8];
  UNROLL for (int i = 0; i < 8; ++i) weight[i] = args.weights[row + min(i, rows - 1)];
  UNROLL for (int i = 0; i < 8; ++i) {
    float v[8];
    UNROLL for (int j = 0; j < 8; ++j) v[j] = fmaf(weight[i], own[j], patch[i][j]);
    if (i < rows) store_floats<VECTOR>(args.out + i64(row + i) * width + column, v, width - column);
  }
}

template <class In>
struct BiasGradientsArgs {
  Tokens<In> dy;
  Strides strides;
  const float* bias;
  RowWeights weights;
  const Chunk* chunks;
  float *partial_dweights, *partial_sums;
  int rows, width, band;
};

// Each tile's part of the rows' products with their bias goes to `partial_dweights` [tiles of the width, rows], unless
// it is null. Each chunk's weighted sum goes to `partial_sums` [chunks, width]. The grid is as in `quantize_tokens`.
template <class In, bool VECTOR>
__global__ __launch_bounds__(TILE_THREADS)
void bias_gradients(const __grid_constant__ BiasGradientsArgs<In> args) {
  __shared__ float row_weights[TILE];
  const int width = args.width, band = args.band;
  const int tiles = ceil_div(width, TILE), tile = blockIdx.y * band + blockIdx.x % band, index = blockIdx.x / band;
  const Chunk chunk = args.chunks[index];
  if (tile >= tiles || !chunk.rows) return;
  const int column = tile * TILE + patch_column();
  Patch<typename Held<In>::Type> patch;
  load_tokens<VECTOR>(patch, args.dy, args.strides, chunk, tile, width);
  const auto own = Eight<float>::load<VECTOR>(args.bias + i64(chunk.group) * width + column, 1, width - column);
  if (threadIdx.x < TILE)
    row_weights[threadIdx.x] = threadIdx.x < chunk.rows ? args.weights[chunk.first_row + threadIdx.x] : 0;
  __syncthreads();

  float sums[8] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    float product = 0;
    UNROLL for (int j = 0; j < 8; ++j) {
      sums[j] = fmaf(patch[i][j], row_weights[patch_row() + i], sums[j]);
      product = fmaf(patch[i][j], own[j], product);
    }
    row_parts()[patch_row() + i][patch_column() / 8] = product;
  }
  write_column_sums(sums, args.partial_sums + i64(index) * width + tile * TILE, width - tile * TILE);
  if (args.partial_dweights)
    write_row_sums(args.partial_dweights + i64(tile) * args.rows + chunk.first_row, chunk.rows);
}
