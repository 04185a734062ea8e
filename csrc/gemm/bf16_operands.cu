// Operands for the bf16 GEMM, which serves strict scales and unquantized weight gradients.
#include "common/patch.cuh"

struct ExpandArgs {
  const u8 *codes, *scales;
  const Chunk* chunks;
  bf16* out;
  int rows, steps;
};

// Dequantizes an operand [batch, rows, steps * 128], a tile to a block. With `chunks`, it is rowwise tokens.
__global__ __launch_bounds__(TILE_THREADS)
void expand(const __grid_constant__ ExpandArgs args) {
  const Chunk* chunks = args.chunks;
  const int rows = args.rows, steps = args.steps;
  const u32 row_tile = blockIdx.x / steps, down = ceil_div(rows, TILE), top = row_tile % down * TILE;
  const i64 first_row = chunks ? chunks[row_tile].first_row : i64(row_tile / down) * rows + top;
  const int count = (chunks ? chunks[row_tile].rows : rows - top) - patch_row();
  const i64 pitch = steps * TILE, at = (first_row + patch_row()) * pitch + blockIdx.x % steps * TILE + patch_column();
  const u8* tile_scales = args.scales + i64(blockIdx.x) * TILE_SCALES + patch_column() / 32;

  uint2 loaded[8];
  u32 scale[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    loaded[i] = i < count ? *reinterpret_cast<const uint2*>(args.codes + at + i * pitch) : uint2{};
    scale[i] = tile_scales[scale_offset(patch_row() + i)];
  }
  UNROLL for (int i = 0; i < 8; ++i)
    if (i < count) dequantize<bf16>(loaded[i], scale[i]).store(args.out + at + i * pitch);
}

template <class In>
struct TransposeChunksArgs {
  const In* x;
  Strides strides;
  const Chunk* chunks;
  bf16* out;
  int width, terms, low_terms;
};

// x [rows, width] -> out [chunks, width, terms * 128], the layout of colwise tokens.
// Values that bf16 cannot hold are split into a high and a low part. Bit t of `low_terms` puts the low part in term t,
// so that a product of two such operands adds up high * high, high * low and low * high.
template <class In, bool VECTOR>
__global__ __launch_bounds__(TILE_THREADS)
void transpose_chunks(const __grid_constant__ TransposeChunksArgs<In> args) {
  const int tiles = ceil_div(args.width, TILE), left = blockIdx.x % tiles * TILE, index = blockIdx.x / tiles;
  const Chunk chunk = args.chunks[index];
  Patch<In> patch;
  load_patch<VECTOR>(patch, args.x + args.strides.at(chunk.first_row, left), args.strides.row, args.strides.column,
                     chunk.rows, args.width - left);
  UNROLL for (int j = 0; j < 8; ++j) {
    const int column = left + patch_column() + j;
    float v[8];
    UNROLL for (int i = 0; i < 8; ++i) v[i] = patch[i][j];
    const Eight<bf16> high = Eight<bf16>::of(v);
    UNROLL for (int i = 0; i < 8; ++i) v[i] -= high[i];
    const Eight<bf16> low = Eight<bf16>::of(v);
    for (int term = 0; term < args.terms && column < args.width; ++term) {
      bf16* to = args.out + ((i64(index) * args.width + column) * args.terms + term) * TILE + patch_row();
      if (args.low_terms >> term & 1) low.store(to);
      else high.store(to);
    }
  }
}
