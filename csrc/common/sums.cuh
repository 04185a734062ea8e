// Sums along the rows and the columns of a tile that a block holds as patches. Their order is fixed.
#pragma once
#include "common/patch.cuh"

// Each thread leaves its part of a row's sum here: 16 patches a row, and one more against bank conflicts.
DEVICE float (&row_parts())[TILE][17] {
  __shared__ float parts[TILE][17];
  return parts;
}

// After a barrier behind the last write to `row_parts`.
DEVICE void write_row_sums(float* to, int rows) {
  if (threadIdx.x >= rows) return;
  float sum = 0;
  UNROLL for (int patch = 0; patch < 16; ++patch) sum += row_parts()[threadIdx.x][patch];
  to[threadIdx.x] = sum;
}

// `own` holds the sums of a patch's eight columns. The whole block must call it.
DEVICE void write_column_sums(float (&own)[8], float* to, int columns) {
  __shared__ __align__(16) float parts[TILE_THREADS / 32][TILE];
  UNROLL for (float& sum : own) sum += __shfl_xor_sync(ALL_LANES, sum, 16);
  __syncthreads();  // an earlier call may still be reading them
  if (threadIdx.x % 32 < 16) Eight<float>::of(own).store(&parts[threadIdx.x / 32][patch_column()]);
  __syncthreads();
  if (int(threadIdx.x) >= min(columns, TILE)) return;
  float sum = 0;
  UNROLL for (const auto& of_warp : parts) sum += of_warp[threadIdx.x];
  to[threadIdx.x] = sum;
}
