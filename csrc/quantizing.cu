// The grouped GEMM for experts with many rows, which converts each weight once, a little before it is needed.
//
// It is the GEMM of gemm.cu with a second kind of tile: a panel, 256 columns of one expert's weights, which a cluster
// converts into an operand in global memory. Ticket t converts the panels that tile t is the first to use, and then
// multiplies tile t - lead. So a few clusters read the weights while the others keep the tensor cores busy.
#include "quantizing_panel.cuh"

constexpr int PANEL_ROWS = -1;  // marks a Tile as a block's half of a panel

// A tile waits only for panels that were handed out before it, to clusters that are running. So none waits for ever.
template <class Watch>
DEVICE void deal_with_panels(Tiles& tiles, const Schedule<false, PANEL>& schedule, u32* tickets, u32 lead,
                             Watch watch) {
  const u32 count = schedule.count(), rank = threadIdx.x % 2;
  tiles.deal<true>(count ? count + lead : 0, tickets, [&](u32 ticket) {
    if (ticket < count) {
      const Tile user = schedule.tile_at(ticket, rank);
      const bool is_first = user.rows && schedule.chunk_starts[user.group] == user.row_tile;
      _Pragma("unroll 1") for (u32 firsts = __ballot_sync(ALL_LANES, is_first) & 3; firsts; firsts &= firsts - 1) {
        const int group = __shfl_sync(ALL_LANES, user.group, __ffs(firsts) - 1);
        tiles.hand_out({group, 0, PANEL_ROWS, 0, int(user.column + rank * TILE)}, [] {});
      }
    }
    if (ticket >= lead) {
      const Tile tile = schedule.tile_at(ticket - lead, rank);
      tiles.hand_out(tile, [&] { watch(uniform(tile.group), tile.column); });
    }
  });
}

// w is [groups, n, depth], or if TRANSPOSED [groups, depth, n]. Codes come with `scale_bytes`. b and b_scales are room
// for the operand. `flags` is [groups, panels, 2], and starts as zeros.
template <class W, bool TRANSPOSED, class Out>
__global__ __cluster_dims__(2) __launch_bounds__(THREADS, 1)
void quantizing_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w,
                     const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap out_map, const u8* a_scales,
                     u8* b_scales, u32* flags, const u8* scale_bytes, i64 group_stride, i64 column_stride,
                     i64 step_stride, const int* starts, const int* chunk_starts, const Chunk* chunks,
                     const float* fill, u32* tickets, const float* bias, Out* out, int groups, int m, int n, int steps,
                     int band, int lead, int rceil) {
  Ring<HALVES> ring{dynamic_shared_memory()};
  Tiles tiles{ring.base + ring.QUEUE};
  Outbox outbox{ring.base};
  // Every warp reads the queue, but for the one that deals.
  if (threadIdx.x == 0) ring.init(), outbox.init(), tiles.init(2 * THREADS / 32 - 1);
  publish_barriers();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= MATH_WARPS) {
    shrink_registers<OTHER_REGISTERS>();
    const auto flags_of = [&](int group, int column) {
      return flags + (group * ceil_div(n, PANEL) + column / PANEL) * HALVES;
    };
    if (warp == MATH_WARPS) {
      const Operands in{a, b, a_scales, b_scales, 0, ceil_div(n, TILE), steps};
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows == PANEL_ROWS) load_panel<W, TRANSPOSED>(ring, tiles, w, tile, steps);
        else load_tile<false, true>(ring, tiles, in, tile.known<false>(), [&] { wait_until_readable(outbox); });
      });
      ring.drain();
    } else if (warp == MATH_WARPS + 1) {
      const auto watch = [&](int group, int column) { watch_panel(outbox, flags_of(group, column), steps); };
      if (blockIdx.x % 2 == 0)
        return deal_with_panels(tiles, {chunk_starts, chunks, groups, m, n, band}, tickets, lead, watch);
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows != PANEL_ROWS) watch(tile.group, tile.column);
      });
    } else if (warp == MATH_WARPS + 2) {
      const TileScales stored{scale_bytes, nullptr, group_stride, column_stride, step_stride};
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows == PANEL_ROWS) store_panel<W>(outbox, b, b_scales, stored, tile, n, steps);
      });
    } else {
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows == PANEL_ROWS) announce_panel(outbox, flags_of(tile.group, tile.column) + blockIdx.x % 2, steps);
      });
      fill_spare_rows<true>(out, starts[groups], m, n, *fill);
    }
  } else {
    grow_registers<MATH_REGISTERS>();
    Writer<Out, Store::ROWS, false, true, HALVES, Stay::BRIEFLY> writer{{out_map, out, 0, n, 1, n}, ring.staging(warp)};
    tiles.for_each([&](const Tile& tile) {
      if (tile.rows != PANEL_ROWS) return compute_tile<false, true>(ring, writer, tile, warp, steps, n, bias, fill);
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step)
        convert_tile<W, TRANSPOSED>(ring, outbox, warp, rceil);
    });
    writer.finish();
  }
}
