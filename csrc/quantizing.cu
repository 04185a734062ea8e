// The grouped GEMM for experts with many rows, which converts each weight once, a little before it is needed.
//
// It is the GEMM of gemm.cu with a second kind of tile: a panel, 256 columns of one expert's weights, which a cluster
// converts into an operand in global memory. Ticket t converts the panels that tile t is the first to use, and then
// multiplies tile t - lead. So a few clusters read the weights while the others keep the tensor cores busy.
#include "gemm_multiply.cuh"
#include "gemm_send.cuh"
#include "quantizing_panel.cuh"
#include "quantizing_slots.cuh"
#include "quantizing_swiglu.cuh"

constexpr int FLAGS = 3;        // of a panel: each half's steps that are written, and its tiles' receipts
constexpr int PANEL_ROWS = -1;  // marks a Tile as a block's half of a panel

// A tile waits only for panels, and a panel only for tiles, that were handed out before it, to clusters that are
// running. So none waits for ever.
template <class Watch>
DEVICE void deal_with_panels(Tiles& tiles, const Schedule<false, PANEL>& schedule, const Slots& slots, u32* tickets,
                             u32 lead, Watch watch) {
  const u32 count = schedule.count(), rank = threadIdx.x % 2;
  tiles.deal<true>(count ? count + lead : 0, tickets, [&](u32 ticket) {
    if (ticket < count) {
      const Tile user = schedule.tile_at(ticket, rank);
      const bool is_first = user.rows && schedule.chunk_starts[user.group] == user.row_tile;
      _Pragma("unroll 1") for (u32 firsts = __ballot_sync(ALL_LANES, is_first) & 3; firsts; firsts &= firsts - 1) {
        const int group = __shfl_sync(ALL_LANES, user.group, __ffs(firsts) - 1);
        tiles.hand_out({group, 0, PANEL_ROWS, 0, int(user.column + rank * TILE), slots.of(group)}, [] {});
      }
    }
    if (ticket >= lead) {
      Tile tile = schedule.tile_at(ticket - lead, rank);
      tile.first_batch = slots.of(tile.group);
      tiles.hand_out(tile, [&] { watch(uniform(tile.group), tile.column); });
    }
  });
}

// w is [groups, n, depth], or if TRANSPOSED [groups, depth, n]. Codes come with `scale_bytes`. b and b_scales are room
// for the operand. `flags` is [groups, panels, FLAGS], and starts as zeros. The last four pointers are for SWIGLU.
// The first `kept_slots` of b are the last to leave L2, so `discard` must follow on them.
template <class W, bool TRANSPOSED, class Out, bool SWIGLU>
__global__ __cluster_dims__(2) __launch_bounds__(THREADS + SWIGLU * 32 * ACTIVATING_WARPS, 1)
void quantizing_gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap w,
                     const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap out_map, const u8* a_scales,
                     u8* b_scales, u32* flags, const u8* scale_bytes, i64 group_stride, i64 column_stride,
                     i64 step_stride, const int* starts, const int* chunk_starts, const Chunk* chunks,
                     const float* fill, u32* tickets, const float* bias, Out* out, int groups, int m, int n, int steps,
                     int band, int lead, int shared_slots, int gap, int kept_slots, int rceil, const float* row_weights,
                     const int* row_slots, u8* activated, u8* activated_scales) {
  constexpr int ACTIVATORS = SWIGLU * ACTIVATING_WARPS;
  Ring<HALVES> ring{dynamic_shared_memory()};
  Tiles tiles{ring.base + ring.QUEUE};
  Outbox outbox{ring.base};
  // Every warp reads the queue, but for the math warps and the one that deals.
  if (threadIdx.x == 0) ring.init(1 + ACTIVATORS), outbox.init(), tiles.init(2 * (4 + ACTIVATORS) - 1);
  publish_barriers();

  const int warp = uniform(threadIdx.x / 32);
  const Result<Out> result{out_map, out, 0, n, 1, n};
  if (SWIGLU && warp >= THREADS / 32) {
    if constexpr (SWIGLU) {
      shrink_registers<OTHER_REGISTERS>();
      Activator<Out> activator{{row_weights, row_slots}, activated, activated_scales, n / 2, rceil, ring.staging()};
      tiles.for_each([&](const Tile& tile) { activator.take(tile); });
    }
  } else if (warp >= MATH_WARPS) {
    shrink_registers<OTHER_REGISTERS>();
    const Slots slots{chunk_starts, shared_slots, gap};
    const auto flags_of = [&](int group, int column) {
      return flags + (group * ceil_div(n, PANEL) + column / PANEL) * FLAGS;
    };
    if (warp == MATH_WARPS) {
      const Operands in{a, b, a_scales, b_scales, m, ceil_div(n, TILE), steps, plain_columns<HALVES>(n, bias)};
      Receipt receipt;
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows == PANEL_ROWS) {
          receipt.give();
          return load_panel<W, TRANSPOSED>(ring, tiles, w, tile, result_column<SWIGLU>(tile.column, n), steps);
        }
        load_tile<false, true>(ring, tiles, in, tile.known<false>(), [&](int step) {
          if (step == 1 || !is_readable(outbox)) receipt.give();
          wait_until_readable(outbox);
        });
        receipt.give();
        const Ring<HALVES> last = ring.previous();
        if (tile.rows) receipt = {flags_of(tile.group, tile.column) + HALVES, last.full(), last.parity};
      });
      receipt.give();
      finish_loading(ring);
    } else if (warp == MATH_WARPS + 1) {
      const auto watch = [&](int group, int column) { watch_panel(outbox, flags_of(group, column), steps); };
      if (blockIdx.x % 2 == 0)
        return deal_with_panels(tiles, {chunk_starts, chunks, groups, m, n, band}, slots, tickets, lead, watch);
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows != PANEL_ROWS) watch(tile.group, tile.column);
      });
    } else if (warp == MATH_WARPS + 2) {
      const TileScales stored{scale_bytes, nullptr, group_stride, column_stride, step_stride};
      u32 parities = 0;
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows != PANEL_ROWS) return;
        if (const int owner = slots.last_owner(tile.group, tile.first_batch); owner >= 0)
          wait_for_receipts(flags_of(owner, tile.column) + HALVES, slots.chunks_of(owner));
        store_panel<W>(outbox, parities, b, b_scales, stored, tile, result_column<SWIGLU>(tile.column, n), n,
                       steps, tile.first_batch < kept_slots);
      });
    } else {
      Sender<Out, Store::ROWS, false, true, HALVES, Stay::BRIEFLY, SWIGLU> sender{result, ring.staging()};
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows == PANEL_ROWS) announce_panel(outbox, flags_of(tile.group, tile.column) + blockIdx.x % 2, steps);
        else sender.send({0, tile.row, tile.rows, tile.column}, steps);
      });
      fill_spare_rows<true>(out, starts[groups], m, n, *fill);
    }
  } else {
    grow_registers<SWIGLU ? FEWER_MATH_REGISTERS : MATH_REGISTERS>();
    Writer<Out, Store::ROWS, false, HALVES> writer{result, ring.staging(), warp};
    compute_tiles<false, true, SWIGLU>(ring, writer, warp, n, bias, fill, [&](const Place& tile) {
      if (tile.rows != PANEL_ROWS) return false;
      u32 own = warp;
      pin(own);  // or its addresses are worked out once, and take registers from the products
      convert_panel<W, TRANSPOSED>(ring, outbox, own, steps, rceil);
      return true;
    });
  }
}
