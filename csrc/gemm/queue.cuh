// Hands a GEMM's tiles out as it runs, so that a multiprocessor that another kernel holds costs only its share.
//
// A cluster draws a ticket for each tile from a counter in global memory. One warp of its first block draws, works out
// each block's tile and posts it in that block's shared memory.
#pragma once
#include "common/ptx.cuh"

// A Tile is up to eight ints, of which the first is never negative.
template <class Tile, int BLOCKS>
struct TileQueue {
  static constexpr int SLOTS = 4, TILE_ROOM = 32, SLOT_BYTES = TILE_ROOM + 16, BYTES = SLOTS * SLOT_BYTES + 16;
  static constexpr int NOTICE = 6;  // steps of depth that hide the time of a draw
  static_assert(sizeof(Tile) <= TILE_ROOM && alignof(Tile) == 4);

  union Words {
    int4 vectors[2];
    int fields[8];
    Tile tile;
  };

  u32 base, turn = 0;

  DEVICE u32 slot() const { return base + turn % SLOTS * SLOT_BYTES; }
  DEVICE u32 parity() const { return turn / SLOTS % 2; }
  DEVICE u32 posted() const { return slot() + TILE_ROOM; }
  DEVICE u32 taken() const { return posted() + 8; }
  DEVICE u32 asked() const { return base + SLOTS * SLOT_BYTES; }

  // `readers` warps of the cluster call for_each.
  DEVICE void init(int readers) const {
    for (TileQueue each{base}; each.turn < SLOTS; ++each.turn) {
      barrier_init(each.posted(), 1);
      barrier_init(each.taken(), readers);
    }
    barrier_init(asked(), 1);
  }

  // The loading warp calls this once a tile, near its end. A ticket drawn sooner is kept from a cluster that is idle.
  DEVICE void ask_for_next() const {
    if (blockIdx.x % BLOCKS == 0 && threadIdx.x % 32 == 0) barrier_arrive(asked());
  }

  DEVICE void post(const Words& words) {
    const u32 lane = threadIdx.x % 32;
    barrier_wait(taken(), parity() ^ 1);
    if (lane < BLOCKS) {
      barrier_arrive_expecting_in_block(posted(), TILE_ROOM, lane);
      UNROLL for (int i = 0; i < 2; ++i) send_vector(slot() + 16 * i, words.vectors[i], posted(), lane);
    }
    __syncwarp();
  }

  // Lane r gives its tile to block r. Returns when the next is wanted.
  template <class Work>
  DEVICE void hand_out(const Tile& tile, Work meanwhile) {
    Words words{};
    words.tile = tile;
    post(words);
    meanwhile();
    barrier_wait(asked(), turn++ % 2);
  }

  // A whole warp of the first block calls it. `work` gets the numbers that the cluster draws, and hands tiles out.
  // Unless it may WAIT for the work of a lower number, a cluster starts with its own number and saves a draw.
  template <bool WAIT, class Work>
  DEVICE void deal(u32 count, u32* tickets, Work work) {
    const u32 clusters = gridDim.x / BLOCKS, undrawn = WAIT ? 0 : clusters;
    // Each cluster stops at its first number past the count, so the last draw of all wraps the counter to zero.
    const auto draw = [&] {
      u32 index = count;
      if (threadIdx.x % 32 == 0 && count > undrawn)
        index = undrawn + atomicInc(tickets, count - undrawn + clusters - 1);
      return uniform(index);
    };
    for (u32 index = WAIT ? draw() : blockIdx.x / BLOCKS; index < count; index = draw()) work(index);
    Words end{};
    end.fields[0] = -1;
    post(end);
    // This block must outlive the other blocks' last arrivals at its barriers.
    for (int i = 1; i < SLOTS; ++i) ++turn, barrier_wait(taken(), parity() ^ 1);
  }

  // For a schedule that has count() and tile_at(index, rank). Its indices only grow.
  template <class Schedule>
  DEVICE void deal(Schedule schedule, u32* tickets) {
    if (blockIdx.x % BLOCKS) return;
    deal<false>(schedule.count(), tickets, [&](u32 index) {
      hand_out(schedule.tile_at(index, threadIdx.x % BLOCKS), [] {});
    });
  }

  template <class Work>
  DEVICE void for_each(Work work) {
    for (;; ++turn) {
      barrier_wait(posted(), parity());
      const int own = load_shared_word(slot() + threadIdx.x % 8 * 4);
      Words words;
      UNROLL for (int i = 0; i < 8; ++i) words.fields[i] = __shfl_sync(ALL_LANES, own, i);
      if (words.fields[0] < 0) return;
      if (threadIdx.x % 32 == 0) barrier_arrive_in_block(taken(), 0);
      work(words.tile);
    }
  }
};
