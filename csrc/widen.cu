// Operands for the bf16 GEMM, which serves strict scales and unquantized weight gradients.
#include "patch.cuh"

// Dequantizes an operand [batch, rows, steps * 128], a tile to a block. With `chunks`, it is rowwise tokens.
__global__ __launch_bounds__(TILE_THREADS)
void expand(const u8* codes, const u8* scales, const Chunk* chunks, bf16* out, int rows, int steps) {
  const u32 row_tile = blockIdx.x / steps, down = ceil_div(rows, TILE), top = row_tile % down * TILE;
  const i64 first_row = chunks ? chunks[row_tile].first_row : i64(row_tile / down) * rows + top;
  const int count = (chunks ? chunks[row_tile].rows : rows - top) - patch_row();
  const i64 pitch = steps * TILE, at = (first_row + patch_row()) * pitch + blockIdx.x % steps * TILE + patch_column();
  const u8* tile_scales = scales + i64(blockIdx.x) * TILE_SCALES + patch_column() / 32;

  uint2 loaded[8];
  u32 scale[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    loaded[i] = i < count ? *reinterpret_cast<const uint2*>(codes + at + i * pitch) : uint2{};
    scale[i] = tile_scales[scale_offset(patch_row() + i)];
  }
  UNROLL for (int i = 0; i < 8; ++i)
    if (i < count) dequantize<bf16>(loaded[i], scale[i]).store(out + at + i * pitch);
}

// x [rows, width] -> out [chunks, width, terms * 128], the layout of colwise tokens.
// Values that bf16 cannot hold are split into a high and a low part. Bit t of `low_terms` puts the low part in term t,
// so that a product of two such operands adds up high * high, high * low and low * high.
template <class In, bool VECTOR>
__global__ __launch_bounds__(TILE_THREADS)
void transpose_chunks(const In* x, i64 row_stride, i64 column_stride, const Chunk* chunks, bf16* out, int width,
                      int terms, int low_terms) {
  const int tiles = ceil_div(width, TILE), left = blockIdx.x % tiles * TILE, index = blockIdx.x / tiles;
  const Chunk chunk = chunks[index];
  Patch<In> patch;
  load_patch<VECTOR>(patch, x + chunk.first_row * row_stride + left * column_stride, row_stride, column_stride,
                     chunk.rows, width - left);
  UNROLL for (int j = 0; j < 8; ++j) {
    const int column = left + patch_column() + j;
    float v[8];
    UNROLL for (int i = 0; i < 8; ++i) v[i] = patch[i][j];
    const Eight<bf16> high = Eight<bf16>::of(v);
    UNROLL for (int i = 0; i < 8; ++i) v[i] -= high[i];
    const Eight<bf16> low = Eight<bf16>::of(v);
    for (int term = 0; term < terms && column < width; ++term) {
      bf16* to = out + ((i64(index) * width + column) * terms + term) * TILE + patch_row();
      if (low_terms >> term & 1) low.store(to);
      else high.store(to);
    }
  }
}
