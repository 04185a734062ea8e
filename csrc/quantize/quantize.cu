// The quantizers. A block reads one 128 x 128 tile once, and writes it in either orientation or in both.
#include "common/tokens.cuh"

template <class In>
struct QuantizeTokensArgs {
  Tokens<In> x;
  Strides strides;
  const Chunk* chunks;
  Operand rowwise, colwise;
  int width, band, rceil;
};

// The grid is [chunks * band, bands]: all chunks take one band of column tiles, which a gather then finds in L2.
template <class In, bool VECTOR, Region ROWWISE, Region COLWISE>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<typename Held<In>::Type>(VECTOR ? 1 : 2))
void quantize_tokens(const __grid_constant__ QuantizeTokensArgs<In> args) {
  const int width = args.width, band = args.band;
  const int tiles = ceil_div(width, TILE), tile = blockIdx.y * band + blockIdx.x % band, index = blockIdx.x / band;
  if (tile >= tiles) return;
  const Chunk chunk = args.chunks[index];
  Patch<typename Held<In>::Type> patch;
  load_tokens<VECTOR>(patch, args.x, args.strides, chunk, tile, width);
  write_quantized<ROWWISE, false>(patch, rowwise_target(args.rowwise, index, chunk, tile, tiles), args.rceil);
  write_quantized<COLWISE, true>(patch, colwise_target(args.colwise, index, tile, width), args.rceil);
}

template <class In>
struct QuantizeMatricesArgs {
  const In* x;
  BatchStrides strides;
  u8 *codes, *scales;
  i64 rows, columns, pitch;
  int blocked, rceil;
};

// x: [batch, rows, columns]. Its lines are its rows, or its columns if TRANSPOSE. codes: [batch, lines, pitch].
// Scales are blocked, or else [batch, lines, 4 for each tile of depth].
template <class In, bool VECTOR, Region REGION, bool TRANSPOSE>
__global__ __launch_bounds__(TILE_THREADS, resident_blocks<In>(VECTOR ? 1 : 2))
void quantize_matrices(const __grid_constant__ QuantizeMatricesArgs<In> args) {
  const i64 rows = args.rows, columns = args.columns, pitch = args.pitch;
  const u32 down = (rows + TILE - 1) / TILE, across = (columns + TILE - 1) / TILE;
  const i64 batch = blockIdx.x / (down * across);
  const i64 row = i64(blockIdx.x / across % down) * TILE, column = i64(blockIdx.x % across) * TILE;
  const auto within_tile = [](i64 count) { return int(min(count, i64(TILE))); };

  Patch<In> patch;
  load_patch<VECTOR>(patch, args.x + args.strides.at(batch, row, column), args.strides.row, args.strides.column,
                     within_tile(rows - row), within_tile(columns - column));

  const i64 lines = TRANSPOSE ? columns : rows, line = TRANSPOSE ? column : row, depth = TRANSPOSE ? row : column;
  const i64 steps = TRANSPOSE ? down : across, step = depth / TILE;
  const i64 scale_start = args.blocked ? (batch * down * across + line / TILE * steps + step) * TILE_SCALES
                                       : ((batch * lines + line) * steps + step) * 4;
  const Target target{args.codes + (batch * lines + line) * pitch + depth, pitch, within_tile(lines - line),
                      within_tile(pitch - depth), args.scales + scale_start, args.blocked ? 0 : 4 * steps};
  write_quantized<REGION, TRANSPOSE>(patch, target, args.rceil);
}

template <class Out>
struct DequantizeArgs {
  const e4m3* codes;
  const u8* scales;
  BatchStrides strides, scale_strides;
  Out* out;
  i64 lines, rows, depth;
};

// codes: [batch, rows, depth], with a scale for each 32 of the depth. A thread writes eight values of `out`.
template <class Out, bool VECTOR>
__global__ __launch_bounds__(TILE_THREADS)
void dequantize_rows(const __grid_constant__ DequantizeArgs<Out> args) {
  const i64 rows = args.rows, depth = args.depth;
  const i64 across = (depth + 7) / 8, thread = i64(blockIdx.x) * TILE_THREADS + threadIdx.x;
  const i64 line = thread / across, column = (thread - line * across) * 8, batch = line / rows, row = line % rows;
  if (line >= args.lines) return;
  const int count = min(depth - column, i64(8));
  const e4m3* from = args.codes + args.strides.at(batch, row, column);
  const u8 scale = args.scales[args.scale_strides.at(batch, row, column / 32)];
  const Eight<float> values = dequantize<float>(load_codes<VECTOR>(from, args.strides.column, count), scale);
  float v[8];
  UNROLL for (int j = 0; j < 8; ++j) v[j] = values[j];
  store_floats<VECTOR>(args.out + line * depth + column, v, count);
}
