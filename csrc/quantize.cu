// The quantizers. A block reads one 128 x 128 tile once, and writes it in either orientation or in both.
#include "tokens.cuh"

// The grid is [chunks * band, bands]: all chunks take one band of column tiles, which a gather then finds in L2.
template <class In, bool VECTOR, Region ROWWISE, Region COLWISE>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<typename Held<In>::Type>(VECTOR ? 1 : 2))
void quantize_tokens(const In* x, i64 row_stride, i64 column_stride, const u8* x_scales, const int* gather,
                     const Chunk* chunks, u8* row_codes, u8* row_scales, u8* column_codes, u8* column_scales,
                     int width, int band, int rceil) {
  const int tiles = ceil_div(width, TILE), tile = blockIdx.y * band + blockIdx.x % band, index = blockIdx.x / band;
  if (tile >= tiles) return;
  const Chunk chunk = chunks[index];
  Patch<typename Held<In>::Type> patch;
  load_tokens<VECTOR>(patch, x, row_stride, column_stride, x_scales, gather, chunk, tile, width);
  write_quantized<ROWWISE, false>(patch, rowwise_target(row_codes, row_scales, index, chunk, tile, tiles), rceil);
  write_quantized<COLWISE, true>(patch, colwise_target(column_codes, column_scales, index, tile, width), rceil);
}

// x: [batch, rows, columns]. Its lines are its rows, or its columns if TRANSPOSE. codes: [batch, lines, pitch].
// Scales are blocked, or else [batch, lines, 4 for each tile of depth].
template <class In, bool VECTOR, Region REGION, bool TRANSPOSE>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<In>(VECTOR ? 1 : 2))
void quantize_matrices(const In* x, i64 batch_stride, i64 row_stride, i64 column_stride, i64 rows, i64 columns,
                       u8* codes, i64 pitch, u8* scales, int blocked, int rceil) {
  const u32 down = (rows + TILE - 1) / TILE, across = (columns + TILE - 1) / TILE;
  const i64 batch = blockIdx.x / (down * across);
  const i64 row = i64(blockIdx.x / across % down) * TILE, column = i64(blockIdx.x % across) * TILE;
  const auto within_tile = [](i64 count) { return int(min(count, i64(TILE))); };

  Patch<In> patch;
  load_patch<VECTOR>(patch, x + batch * batch_stride + row * row_stride + column * column_stride, row_stride,
                     column_stride, within_tile(rows - row), within_tile(columns - column));

  const i64 lines = TRANSPOSE ? columns : rows, line = TRANSPOSE ? column : row, depth = TRANSPOSE ? row : column;
  const i64 steps = TRANSPOSE ? down : across, step = depth / TILE;
  const i64 scale_start = blocked ? (batch * down * across + line / TILE * steps + step) * TILE_SCALES
                                  : ((batch * lines + line) * steps + step) * 4;
  const Target target{codes + (batch * lines + line) * pitch + depth, pitch, within_tile(lines - line),
                      within_tile(pitch - depth), scales + scale_start, blocked ? 0 : 4 * steps};
  write_quantized<REGION, TRANSPOSE>(patch, target, rceil);
}

// codes: [batch, rows, depth], with a scale for each 32 of the depth. A thread writes eight values of `out`.
template <class Out, bool VECTOR>
__global__ __launch_bounds__(TILE_THREADS)
void dequantize_rows(const e4m3* codes, i64 batch_stride, i64 row_stride, i64 column_stride, const u8* scales,
                     i64 scale_batch_stride, i64 scale_row_stride, i64 scale_column_stride, Out* out, i64 lines,
                     i64 rows, i64 depth) {
  const i64 across = (depth + 7) / 8, thread = i64(blockIdx.x) * TILE_THREADS + threadIdx.x;
  const i64 line = thread / across, column = (thread - line * across) * 8, batch = line / rows, row = line % rows;
  if (line >= lines) return;
  const int count = min(depth - column, i64(8));
  const e4m3* from = codes + batch * batch_stride + row * row_stride + column * column_stride;
  const u8 scale = scales[batch * scale_batch_stride + row * scale_row_stride + column / 32 * scale_column_stride];
  const Eight<float> values = dequantize<float>(load_codes<VECTOR>(from, column_stride, count), scale);
  float v[8];
  UNROLL for (int j = 0; j < 8; ++j) v[j] = values[j];
  store_floats<VECTOR>(out + line * depth + column, v, count);
}
