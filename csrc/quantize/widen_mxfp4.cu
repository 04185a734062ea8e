// Writes MXFP4 weights out as e4m3.
#include "common/mxfp4.cuh"

constexpr int THREADS = 256;

struct WidenArgs {
  const u8 *codes, *scales;
  const int* starts;
  u8 *out, *tile_scales;
  int rows, size;
};

// A block takes a tile, and a thread two of its 512 MX blocks. A row has `size` bytes; with VECTOR, 16 divides that.
template <bool VECTOR>
__global__ __launch_bounds__(THREADS)
void widen_mxfp4(const __grid_constant__ WidenArgs args) {
  __shared__ int largest_of_warp[THREADS / 32];
  const int blocks = ceil_div(args.size, 16), across = ceil_div(blocks, 4), down = ceil_div(args.rows, TILE);
  const int expert = blockIdx.x / across / down, block = blockIdx.x % across * 4 + threadIdx.x % 4;
  if (args.starts[expert] == args.starts[expert + 1]) return;

  bool wanted[2];
  i64 at[2];
  int own[2];
  uint4 loaded[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    const int row = blockIdx.x / across % down * TILE + 64 * i + threadIdx.x / 4;
    const i64 line = i64(expert) * args.rows + row;
    wanted[i] = row < args.rows && block < blocks, at[i] = line * args.size + 16 * block;
    own[i] = wanted[i] ? args.scales[line * blocks + block] : 0;
    if constexpr (VECTOR) loaded[i] = load_vector(reinterpret_cast<const u32*>(args.codes + at[i]), wanted[i]);
  }
  int largest = __reduce_max_sync(ALL_LANES, max(own[0], own[1]));
  if (threadIdx.x % 32 == 0) largest_of_warp[threadIdx.x / 32] = largest;
  __syncthreads();
  UNROLL for (int other : largest_of_warp) largest = max(largest, other);
  const int shared = widened_scale(largest);
  if (threadIdx.x == 0) args.tile_scales[blockIdx.x] = shared;

  UNROLL for (int i = 0; i < 2; ++i) {
    if (!wanted[i]) continue;
    const uint2 table = table_for(drop_of(own[i], shared));
    const auto widened = [&](u32 four) { return shared == 255 ? 0x7F7F7F7Fu : look_up(four, table); };
    u8* to = args.out + 2 * at[i];
    if constexpr (VECTOR) {
      const uint4 v = loaded[i];
      reinterpret_cast<uint4*>(to)[0] = uint4{widened(v.x), widened(v.x >> 16), widened(v.y), widened(v.y >> 16)};
      reinterpret_cast<uint4*>(to)[1] = uint4{widened(v.z), widened(v.z >> 16), widened(v.w), widened(v.w >> 16)};
    } else {
      for (int j = 0; j < min(16, args.size - 16 * block); ++j) {
        const u32 pair = widened(args.codes[at[i] + j]);
        to[2 * j] = u8(pair), to[2 * j + 1] = u8(pair >> 8);
      }
    }
  }
}
