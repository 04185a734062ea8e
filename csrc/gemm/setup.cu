// Small kernels that run before or after a GEMM on stored weights.
#include "gemm/decode.cuh"

struct ClearArgs {
  u32* counters;
  int count;
};

__global__ __launch_bounds__(256)
void clear(const __grid_constant__ ClearArgs args) {
  const int index = blockIdx.x * 256 + threadIdx.x;
  if (index < args.count) args.counters[index] = 0;
}

struct DiscardArgs {
  u8* codes;
  int lines;
};

// Frees the part of L2 that codes were kept in, which would otherwise slow the kernels that follow.
__global__ __launch_bounds__(256)
void discard(const __grid_constant__ DiscardArgs args) {
  const int index = blockIdx.x * 256 + threadIdx.x;
  if (index < args.lines) discard_line(args.codes + index * 128);
}

struct PlaceScalesArgs {
  TileScales stored;
  u8* out;
  int count, tiles, steps;
};

// Gives the scales of stored codes the places that they have in an operand [groups, tiles, steps, 512].
__global__ __launch_bounds__(256)
void place_scales(const __grid_constant__ PlaceScalesArgs args) {
  const int index = blockIdx.x * 256 + threadIdx.x, tiles = args.tiles, steps = args.steps;
  const i64 from = args.stored.place(index / steps / tiles, index / steps % tiles * TILE, index % steps);
  if (index < args.count) args.out[i64(index) * TILE_SCALES] = args.stored.bytes[from];
}

struct FindDropsArgs {
  const u8* scales;
  BatchStrides strides;
  const int* starts;
  u8 *drops, *tile_scales;
  int rows, blocks;
};

// From MXFP4's scales [groups, rows, blocks], whose rows TMA could seldom address, each tile's scale and its 512 drops,
// as offsets of their tables. A block takes eight tiles side by side, and a thread 16 rows of one column of scales.
__global__ __launch_bounds__(256)
void find_drops(const __grid_constant__ FindDropsArgs args) {
  __shared__ int largest_of_warp[8][8];
  const int across = ceil_div(args.blocks, 4), runs = ceil_div(across, 8), down = ceil_div(args.rows, TILE);
  const int row_tile = blockIdx.x / runs, group = row_tile / down, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  if (args.starts[group] == args.starts[group + 1]) return;
  const int top = row_tile % down * TILE + 16 * warp, block = blockIdx.x % runs * 32 + lane;
  const int rows = block < args.blocks ? args.rows - top : 0;

  const u8* from = args.scales + args.strides.at(group, top, block);
  int own[16], largest = 0;
  UNROLL for (int i = 0; i < 16; ++i, from += args.strides.row) own[i] = i < rows ? __ldg(from) : 0;
  UNROLL for (int scale : own) largest = max(largest, scale);
  UNROLL for (int bit = 1; bit < 4; bit *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, bit));
  largest_of_warp[warp][lane / 4] = largest;
  __syncthreads();
  UNROLL for (const auto& of_warp : largest_of_warp) largest = max(largest, of_warp[lane / 4]);
  if (block / 4 >= across) return;

  const int scale = widened_scale(largest);
  const i64 tile = i64(row_tile) * across + block / 4;
  u32 words[4] = {};
  UNROLL for (int i = 0; i < 16; ++i) words[i / 4] += u32(drop_of(own[i], scale) * sizeof(uint2)) << i % 4 * 8;
  *reinterpret_cast<uint4*>(args.drops + tile * TILE_SCALES + drop_place(16 * warp, block % 4)) =
      uint4{words[0], words[1], words[2], words[3]};
  if (warp == 0 && block % 4 == 0) args.tile_scales[tile] = scale;
}
