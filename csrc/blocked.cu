// Laying scales out in 128 x 4 tiles. A block of 128 threads writes one tile, and a thread the four bytes of one row.
#include "types.cuh"

DEVICE int tile_row() { return threadIdx.x / 4 + threadIdx.x % 4 * 32; }

// The first `count` of four scales, and then zeros.
DEVICE u32 read_four(const u8* first, i64 stride, i64 count) {
  u32 word = 0;
  UNROLL for (int i = 0; i < 4; ++i) word |= i < count ? u32(first[i * stride]) << 8 * i : 0;
  return word;
}

// The grouped layouts need not end on a whole tile. Bad offsets make every scale NaN.
DEVICE void write_four(u32* out, i64 words, const float* fill, u32 word) {
  const i64 at = i64(blockIdx.x) * TILE + threadIdx.x;
  if (at < words) out[at] = *fill == 0 ? word : 0xFFFFFFFF;
}

__global__ __launch_bounds__(TILE)
void to_blocked(const u8* scales, i64 batch_stride, i64 row_stride, i64 column_stride, i64 rows, i64 columns,
                u32* out) {
  const u32 down = (rows + TILE - 1) / TILE, across = (columns + 3) / 4;
  const i64 batch = blockIdx.x / (down * across);
  const i64 row = i64(blockIdx.x / across % down) * TILE + tile_row(), column = i64(blockIdx.x % across) * 4;
  const u8* first = scales + batch * batch_stride + row * row_stride + column * column_stride;
  out[i64(blockIdx.x) * TILE + threadIdx.x] = read_four(first, column_stride, row < rows ? columns - column : 0);
}

__global__ __launch_bounds__(TILE)
void to_blocked_row_groups(const u8* scales, i64 row_stride, i64 column_stride, i64 columns, const Chunk* chunks,
                           int max_chunks, const float* fill, u32* out, i64 words) {
  const u32 across = (columns + 3) / 4, index = blockIdx.x / across;
  const Chunk chunk = index < max_chunks ? chunks[index] : Chunk{};
  const i64 column = i64(blockIdx.x % across) * 4;
  const u8* first = scales + (chunk.first_row + tile_row()) * row_stride + column * column_stride;
  write_four(out, words, fill, read_four(first, column_stride, tile_row() < chunk.rows ? columns - column : 0));
}

// tile_starts [groups + 1]: the running sum of each group's columns, counted in fours.
__global__ __launch_bounds__(TILE)
void to_blocked_column_groups(const u8* scales, i64 row_stride, i64 column_stride, i64 rows, const int* starts,
                              const int* tile_starts, int groups, const float* fill, u32* out, i64 words) {
  const u32 down = (rows + TILE - 1) / TILE;
  const int group = last_at_most(tile_starts, groups + 1, blockIdx.x / down);
  u32 word = 0;
  if (group < groups) {
    const u32 across = tile_starts[group + 1] - tile_starts[group], tile = blockIdx.x - tile_starts[group] * down;
    const i64 row = i64(tile / across) * TILE + tile_row(), column = starts[group] + tile % across * 4;
    const u8* first = scales + row * row_stride + column * column_stride;
    word = read_four(first, column_stride, row < rows ? starts[group + 1] - column : 0);
  }
  write_four(out, words, fill, word);
}
