// The grouped GEMMs on quantized operands, for sm_90: forward, dgrad and wgrad.
#include "gemm_load.cuh"
#include "gemm_multiply.cuh"
#include "gemm_send.cuh"

// The maps of A and B count bytes, and that of the result elements. The result is [m, n], or for WGRAD [groups, m, n].
template <bool WGRAD, bool SCALED, int HALVES, class Out, Store STORE, bool ACCUMULATE>
__global__ __cluster_dims__(2) __launch_bounds__(THREADS, 1)
void gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
          const __grid_constant__ TensorMap out_map, const u8* a_scales, const u8* b_scales, const int* starts,
          const int* chunk_starts, const Chunk* chunks, const float* fill, u32* tickets, const float* bias, Out* out,
          i64 batch_stride, i64 row_stride, i64 column_stride, int groups, int m, int n, int depth_steps, int band) {
  Ring<HALVES> ring{dynamic_shared_memory()};
  Tiles tiles{ring.base + ring.QUEUE};
  if (threadIdx.x == 0) ring.init(), tiles.init(2 * 2);  // each block's loading warp, and its sending warp
  publish_barriers();

  const int warp = uniform(threadIdx.x / 32);
  const Result<Out> result{out_map, out, batch_stride, row_stride, column_stride, n};
  if (warp >= MATH_WARPS) {
    shrink_registers<OTHER_REGISTERS>();
    if (warp == MATH_WARPS) {
      const Operands in{a, b, a_scales, b_scales, m, ceil_div(n, TILE), depth_steps, plain_columns<HALVES>(n, bias)};
      tiles.for_each([&](const Tile& tile) {
        load_tile<WGRAD, SCALED>(ring, tiles, in, tile.known<WGRAD>(), [](int) {});
      });
      finish_loading(ring);
    } else if (warp == MATH_WARPS + 1) {
      tiles.deal(Schedule<WGRAD, HALVES * TILE>{chunk_starts, chunks, groups, m, n, band}, tickets);
    } else if (warp == MATH_WARPS + 2) {
      if constexpr (!WGRAD) fill_spare_rows<STORE == Store::ROWS>(out, starts[groups], m, n, *fill);
    } else {
      constexpr Stay STAY = WGRAD ? Stay::BRIEFLY : Stay::USUAL;
      Sender<Out, STORE, ACCUMULATE, !WGRAD, HALVES, STAY> sender{result, ring.staging()};
      tiles.for_each([&](const Tile& tile) {
        const int steps = tile.known<WGRAD>().batches * depth_steps;
        sender.send({WGRAD ? tile.group : 0, tile.row, tile.rows, tile.column}, steps);
      });
    }
  } else {
    grow_registers<MATH_REGISTERS>();
    Writer<Out, STORE, ACCUMULATE, HALVES> writer{result, ring.staging(), warp};
    compute_tiles<WGRAD, SCALED>(ring, writer, warp, n, bias, fill, [](const Place&) { return false; });
  }
}
