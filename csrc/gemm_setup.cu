// Small kernels that run before or after a GEMM on stored weights.
#include "converting_weights.cuh"

__global__ __launch_bounds__(256)
void clear(u32* counters, int count) {
  const int index = blockIdx.x * 256 + threadIdx.x;
  if (index < count) counters[index] = 0;
}

// Frees the part of L2 that codes were kept in, which would otherwise slow the kernels that follow.
__global__ __launch_bounds__(256)
void discard(u8* codes, int lines) {
  const int index = blockIdx.x * 256 + threadIdx.x;
  if (index < lines) discard_line(codes + index * 128);
}

// Gives the scales of stored codes the places that they have in an operand [groups, tiles, steps, 512].
__global__ __launch_bounds__(256)
void place_scales(const u8* bytes, i64 group_stride, i64 column_stride, i64 step_stride, u8* scales, int count,
                  int tiles, int steps) {
  const int index = blockIdx.x * 256 + threadIdx.x;
  const TileScales stored{bytes, nullptr, group_stride, column_stride, step_stride};
  const i64 from = stored.place(index / steps / tiles, index / steps % tiles * TILE, index % steps);
  if (index < count) scales[i64(index) * TILE_SCALES] = bytes[from];
}
