// Hands a GEMM's tiles out as it runs, so that a multiprocessor that another kernel holds costs only its share.
//
// A cluster starts with the tile of its own number, and draws a ticket for each later one from a counter in global
// memory. One warp of its first block draws, works out each block's tile and posts it in that block's shared memory.
#pragma once
#include "ptx.cuh"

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

  // `readers` warps of each block call for_each.
  DEVICE void init(int readers) const {
    for (TileQueue each{base}; each.turn < SLOTS; ++each.turn) {
      barrier_init(each.posted(), 1);
      barrier_init(each.taken(), BLOCKS * readers);
    }
    barrier_init(asked(), 1);
  }

  // The loading warp calls this once a tile, near its end. A ticket drawn sooner is kept from a cluster that is idle.
  DEVICE void ask_for_next() const {
    if (blockIdx.x % BLOCKS == 0 && threadIdx.x % 32 == 0) barrier_arrive(asked());
  }

  // A whole warp calls it, with a schedule that has count() and tile_at(index, rank). Indices only grow.
  template <class Schedule>
  DEVICE void deal(Schedule schedule, u32* tickets) {
    if (blockIdx.x % BLOCKS) return;
    const u32 lane = threadIdx.x % 32, clusters = gridDim.x / BLOCKS, count = schedule.count();
    for (u32 index = blockIdx.x / BLOCKS;; ++turn) {
      Words words{{{-1}}};
      if (index < count) words.tile = schedule.tile_at(index, lane % BLOCKS);
      barrier_wait(taken(), parity() ^ 1);
      if (lane < BLOCKS) {
        barrier_arrive_expecting_in_block(posted(), TILE_ROOM, lane);
        UNROLL for (int i = 0; i < 2; ++i) send_vector(slot() + 16 * i, words.vectors[i], posted(), lane);
      }
      if (index >= count) break;
      barrier_wait(asked(), turn % 2);
      // Each tile is followed by one draw, so the last draw of all wraps the counter to zero.
      if (lane == 0) index = count > clusters ? clusters + atomicInc(tickets, count - 1) : count;
      index = uniform(index);
    }
    // This block must outlive the other blocks' last arrivals at its barriers.
    for (int i = 1; i < SLOTS; ++i) ++turn, barrier_wait(taken(), parity() ^ 1);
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
