// Laying scales out in 128 x 4 tiles. A block of 128 threads writes one tile, and a thread the four bytes of one row.
#include "common/types.cuh"

DEVICE int tile_row() { return threadIdx.x / 4 + threadIdx.x % 4 * 32; }

// The first `count` of four scales, and then zeros.
DEVICE u32 read_four(const u8* first, i64 stride, i64 count) {
  u32 word = 0;
  UNROLL for (int i = 0; i < 4; ++i) word |= i < count ? u32(first[i * stride]) << 8 * i : 0;
  return word;
}

struct GroupedScalesArgs {
  const u8* scales;
  Strides strides;
  Groups groups;
  const int* tile_starts;  // for column groups [groups + 1]: the running sum of each one's columns, in fours
  u32* out;
  i64 rows, columns, words;
  int max_chunks;
};

// The grouped layouts need not end on a whole tile. Bad offsets make every scale NaN.
DEVICE void write_four(const GroupedScalesArgs& args, u32 word) {
  const i64 at = i64(blockIdx.x) * TILE + threadIdx.x;
  if (at < args.words) args.out[at] = *args.groups.fill == 0 ? word : 0xFFFFFFFF;
}

struct ToBlockedArgs {
  const u8* scales;
  BatchStrides strides;
  i64 rows, columns;
  u32* out;
};

__global__ __launch_bounds__(TILE)
void to_blocked(const __grid_constant__ ToBlockedArgs args) {
  const u32 down = (args.rows + TILE - 1) / TILE, across = (args.columns + 3) / 4;
  const i64 batch = blockIdx.x / (down * across);
  const i64 row = i64(blockIdx.x / across % down) * TILE + tile_row(), column = i64(blockIdx.x % across) * 4;
  const u8* first = args.scales + args.strides.at(batch, row, column);
  args.out[i64(blockIdx.x) * TILE + threadIdx.x] =
      read_four(first, args.strides.column, row < args.rows ? args.columns - column : 0);
}

__global__ __launch_bounds__(TILE)
void to_blocked_row_groups(const __grid_constant__ GroupedScalesArgs args) {
  const u32 across = (args.columns + 3) / 4, index = blockIdx.x / across;
  const Chunk chunk = index < args.max_chunks ? args.groups.chunks[index] : Chunk{};
  const i64 column = i64(blockIdx.x % across) * 4;
  const u8* first = args.scales + args.strides.at(chunk.first_row + tile_row(), column);
  write_four(args, read_four(first, args.strides.column, tile_row() < chunk.rows ? args.columns - column : 0));
}

__global__ __launch_bounds__(TILE)
void to_blocked_column_groups(const __grid_constant__ GroupedScalesArgs args) {
  const int *starts = args.groups.starts, *tile_starts = args.tile_starts;
  const u32 down = (args.rows + TILE - 1) / TILE;
  const int group = last_at_most(tile_starts, args.groups.num_groups + 1, blockIdx.x / down);
  u32 word = 0;
  if (group < args.groups.num_groups) {
    const u32 across = tile_starts[group + 1] - tile_starts[group], tile = blockIdx.x - tile_starts[group] * down;
    const i64 row = i64(tile / across) * TILE + tile_row(), column = starts[group] + tile % across * 4;
    const u8* first = args.scales + args.strides.at(row, column);
    word = read_four(first, args.strides.column, row < args.rows ? starts[group + 1] - column : 0);
  }
  write_four(args, word);
}
