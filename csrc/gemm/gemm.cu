// The grouped GEMMs on quantized operands, for sm_90: forward, dgrad and wgrad.
#include "gemm/load.cuh"
#include "gemm/multiply.cuh"
#include "gemm/send.cuh"

template <class Out>
struct GemmArgs {
  TensorMap a, b, out_map;
  const u8 *a_scales, *b_scales;
  Groups groups;
  const float* bias;
  Out* out;
  BatchStrides strides;
  int m, n, steps, band;
};

// The maps of A and B count bytes, and that of the result elements. The result is [m, n], or for WGRAD [groups, m, n].
template <bool WGRAD, bool SCALED, int HALVES, class Out, Store STORE, bool ACCUMULATE>
__global__ __cluster_dims__(2) __launch_bounds__(THREADS, 1)
void gemm(const __grid_constant__ GemmArgs<Out> args) {
  const Groups& groups = args.groups;
  const int m = args.m, n = args.n;
  Ring<HALVES> ring{dynamic_shared_memory()};
  Tiles tiles{ring.base + ring.QUEUE};
  if (threadIdx.x == 0) ring.init(), tiles.init(2 * 2);  // each block's loading warp, and its sending warp
  publish_barriers();

  const int warp = uniform(threadIdx.x / 32);
  const Result<Out> result{args.out_map, args.out, args.strides, n};
  if (warp >= MATH_WARPS) {
    shrink_registers<OTHER_REGISTERS>();
    if (warp == MATH_WARPS) {
      const Operands in{args.a, args.b, args.a_scales, args.b_scales, m, ceil_div(n, TILE), args.steps,
                        plain_columns<HALVES>(n, args.bias)};
      tiles.for_each([&](const Tile& tile) {
        load_tile<WGRAD, SCALED>(ring, tiles, in, tile.known<WGRAD>(), [](int) {});
      });
      finish_loading(ring);
    } else if (warp == MATH_WARPS + 1) {
      tiles.deal(Schedule<WGRAD, HALVES * TILE>{groups, m, n, args.band}, groups.tickets);
    } else if (warp == MATH_WARPS + 2) {
      if constexpr (!WGRAD) fill_spare_rows<STORE == Store::ROWS>(args.out, groups, m, n);
    } else {
      constexpr Stay STAY = WGRAD ? Stay::BRIEFLY : Stay::USUAL;
      Sender<Out, STORE, ACCUMULATE, !WGRAD, HALVES, STAY> sender{result, ring.staging()};
      tiles.for_each([&](const Tile& tile) {
        const int steps = tile.known<WGRAD>().batches * args.steps;
        sender.send({WGRAD ? tile.group : 0, tile.row, tile.rows, tile.column}, steps);
      });
    }
  } else {
    grow_registers<MATH_REGISTERS>();
    Writer<Out, STORE, ACCUMULATE, HALVES> writer{result, ring.staging(), warp};
    compute_tiles<WGRAD, SCALED>(ring, writer, warp, n, args.bias, groups.fill, [](const Place&) { return false; });
  }
}
