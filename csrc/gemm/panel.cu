// The grouped GEMM for experts with many rows, which converts each weight once, a little before it is needed.
//
// It is the GEMM of gemm.cu with a second kind of tile: a panel, 256 columns of one expert's weights, which a cluster
// converts into an operand in global memory. Ticket t converts the panels that tile t is the first to use, and then
// multiplies tile t - lead. So a few clusters read the weights while the others keep the tensor cores busy.
#include "gemm/multiply.cuh"
#include "gemm/panel_convert.cuh"
#include "gemm/panel_slots.cuh"
#include "gemm/panel_swiglu.cuh"
#include "gemm/send.cuh"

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
      const bool is_first = user.rows && schedule.groups.chunk_starts[user.group] == user.row_tile;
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

template <class Out>
struct PanelArgs {
  TensorMap a, w, b, out_map;
  const u8* a_scales;
  u8* b_scales;
  u32* flags;
  TileScales stored;
  Groups groups;
  const float* bias;
  Out* out;
  RowWeights weights;  // this and the next are for SWIGLU
  Operand activated;
  int m, n, steps, band, lead, shared_slots, gap, kept_slots, rceil;
};

// w is [groups, n, depth], or if TRANSPOSED [groups, depth, n]. Codes come with `stored` bytes. b and b_scales are
// room for the operand. `flags` is [groups, panels, FLAGS], and starts as zeros.
// The first `kept_slots` of b are the last to leave L2, so `discard` must follow on them.
template <class W, bool TRANSPOSED, class Out, bool SWIGLU>
__global__ __cluster_dims__(2) __launch_bounds__(THREADS + SWIGLU * 32 * ACTIVATING_WARPS, 1)
void panel_gemm(const __grid_constant__ PanelArgs<Out> args) {
  const Groups& groups = args.groups;
  const int m = args.m, n = args.n, steps = args.steps;
  constexpr int ACTIVATORS = SWIGLU * ACTIVATING_WARPS;
  Ring<HALVES> ring{dynamic_shared_memory()};
  Tiles tiles{ring.base + ring.QUEUE};
  Outbox outbox{ring.base};
  // Every warp reads the queue, but for the math warps and the one that deals.
  if (threadIdx.x == 0) ring.init(1 + ACTIVATORS), outbox.init(), tiles.init(2 * (4 + ACTIVATORS) - 1);
  publish_barriers();

  const int warp = uniform(threadIdx.x / 32);
  const Result<Out> result{args.out_map, args.out, {0, n, 1}, n};
  if (SWIGLU && warp >= THREADS / 32) {
    if constexpr (SWIGLU) {
      shrink_registers<OTHER_REGISTERS>();
      Activator<Out> activator{args.weights, args.activated, n / 2, args.rceil, ring.staging()};
      tiles.for_each([&](const Tile& tile) { activator.take(tile); });
    }
  } else if (warp >= MATH_WARPS) {
    shrink_registers<OTHER_REGISTERS>();
    const Slots slots{groups.chunk_starts, args.shared_slots, args.gap};
    const auto flags_of = [&](int group, int column) {
      return args.flags + (group * ceil_div(n, PANEL) + column / PANEL) * FLAGS;
    };
    if (warp == MATH_WARPS) {
      const Operands in{args.a, args.b, args.a_scales, args.b_scales, m, ceil_div(n, TILE), steps,
                        plain_columns<HALVES>(n, args.bias)};
      Receipt receipt;
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows == PANEL_ROWS) {
          receipt.give();
          return load_panel<W, TRANSPOSED>(ring, tiles, args.w, tile, result_column<SWIGLU>(tile.column, n), steps);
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
        return deal_with_panels(tiles, {groups, m, n, args.band}, slots, groups.tickets, args.lead, watch);
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows != PANEL_ROWS) watch(tile.group, tile.column);
      });
    } else if (warp == MATH_WARPS + 2) {
      u32 parities = 0;
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows != PANEL_ROWS) return;
        if (const int owner = slots.last_owner(tile.group, tile.first_batch); owner >= 0)
          wait_for_receipts(flags_of(owner, tile.column) + HALVES, slots.chunks_of(owner));
        store_panel<W>(outbox, parities, args.b, args.b_scales, args.stored, tile,
                       result_column<SWIGLU>(tile.column, n), n, steps, tile.first_batch < args.kept_slots);
      });
    } else {
      Sender<Out, Store::ROWS, false, true, HALVES, Stay::BRIEFLY, SWIGLU> sender{result, ring.staging()};
      tiles.for_each([&](const Tile& tile) {
        if (tile.rows == PANEL_ROWS) announce_panel(outbox, flags_of(tile.group, tile.column) + blockIdx.x % 2, steps);
        else sender.send({0, tile.row, tile.rows, tile.column}, steps);
      });
      fill_spare_rows<true>(args.out, groups, m, n);
    }
  } else {
    grow_registers<SWIGLU ? FEWER_MATH_REGISTERS : MATH_REGISTERS>();
    Writer<Out, Store::ROWS, false, HALVES> writer{result, ring.staging(), warp};
    compute_tiles<false, true, SWIGLU>(ring, writer, warp, n, args.bias, groups.fill, [&](const Place& tile) {
      if (tile.rows != PANEL_ROWS) return false;
      u32 own = warp;
      pin(own);  // or its addresses are worked out once, and take registers from the products
      convert_panel<W, TRANSPOSED>(ring, outbox, own, steps, args.rceil);
      return true;
    });
  }
}
