// The quantizers. A block reads one 128 x 128 tile once, and writes it in either orientation or in both.
#include "patch.cuh"

template <class In> struct Held { using Type = In; };
template <> struct Held<e4m3> { using Type = float; };

template <bool VECTOR>
DEVICE uint2 load_codes(const e4m3* from, i64 stride, int count) {
  if constexpr (VECTOR) return *reinterpret_cast<const uint2*>(from);
  u64 codes = 0;
  UNROLL for (int i = 0; i < 8; ++i) codes |= i < count ? u64(from[i * stride].bits) << 8 * i : 0;
  return {u32(codes), u32(codes >> 32)};
}

// x: [tokens, width]. Codes come with `x_scales`. With `gather`, row r is token gather[r].
// The grid is [chunks * band, bands]: all chunks take one band of column tiles, which a gather then finds in L2.
template <class In, bool VECTOR, Region ROWWISE, Region COLWISE>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<typename Held<In>::Type>(VECTOR ? 1 : 2))
void quantize_tokens(const In* x, i64 row_stride, i64 column_stride, const u8* x_scales, const int* gather,
                     const Chunk* chunks, u8* row_codes, u8* row_scales, u8* column_codes, u8* column_scales,
                     int width, int band, int rceil) {
  const int tiles = ceil_div(width, TILE), tile = blockIdx.y * band + blockIdx.x % band, index = blockIdx.x / band;
  if (tile >= tiles) return;
  const Chunk chunk = chunks[index];
  const int column = tile * TILE + patch_column();

  const int rows = chunk.rows - patch_row();
  u32 tokens[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    const int row = chunk.first_row + patch_row() + i;
    tokens[i] = gather && i < rows ? gather[row] : row;
  }
  Patch<typename Held<In>::Type> patch;
  UNROLL for (int i = 0; i < 8; ++i) {
    const In* from = x + tokens[i] * row_stride + column * (VECTOR ? 1 : column_stride);
    const int count = i < rows ? width - column : 0;
    if constexpr (same<In, e4m3>) {
      const uint2 codes = count > 0 ? load_codes<VECTOR>(from, column_stride, count) : uint2{};
      patch[i] = dequantize<float>(codes, count > 0 ? x_scales[i64(tokens[i]) * ceil_div(width, 32) + column / 32] : 0);
    } else {
      patch[i] = Eight<In>::template load<VECTOR>(from, column_stride, count);
    }
  }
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
