// Running sums across a block.
#pragma once
#include "common/types.cuh"

DEVICE int warp_running_sum(int x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, x, distance);
    if (threadIdx.x % 32 >= distance) x += below;
  }
  return x;
}

// `total` plus the x of every thread up to this one. Then it adds all of them to `total`. The whole block must call it.
DEVICE int running_sum(int x, int& total) {
  __shared__ int warp_totals[32];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, in_warp = warp_running_sum(x);
  if (lane == 31) warp_totals[warp] = in_warp;
  __syncthreads();
  const int through = warp_running_sum(lane < blockDim.x / 32 ? warp_totals[lane] : 0);
  const int sum = total + __shfl_sync(ALL_LANES, through, warp) - warp_totals[warp] + in_warp;
  total += __shfl_sync(ALL_LANES, through, 31);
  __syncthreads();
  return sum;
}
