// Small kernels that run before or after a GEMM on stored weights.
#include "gemm/weights.cuh"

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
