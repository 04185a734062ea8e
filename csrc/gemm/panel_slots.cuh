// Where in the temporary operand an expert's codes go.
//
// Codes that are overwritten while they are still in L2 never cost a write to memory. So experts take the first few
// experts' slots in turn, and a panel waits until the tiles of the slot's last owner have finished.
#pragma once
#include "common/ptx.cuh"

struct Slots {
  const int* chunk_starts;
  int count;  // of slots that are shared; it may be all of them
  int gap;    // in chunks; the tiles of those further than this before a group are handed out before its panels

  DEVICE int chunks_of(int group) const { return chunk_starts[group + 1] - chunk_starts[group]; }

  // After small groups, the last owner's tiles may be handed out too late. The group then has a slot to itself.
  DEVICE int of(int group) const {
    const bool shares = group >= count && chunk_starts[group] - chunk_starts[group - count + 1] >= gap;
    return shares ? u32(group) % u32(count) : group;
  }

  // The group whose codes this one's overwrite, or a negative number.
  DEVICE int last_owner(int group, int slot) const {
    if (slot == group) return -1;
    _Pragma("unroll 1") do group -= count;
    while (group >= 0 && (!chunks_of(group) || of(group) != slot));
    return group;
  }
};

// What the loading warp owes a panel: word that a tile's last stage has arrived. It is given a step into the next tile,
// when it costs no wait, and before any wait for another cluster, which may be waiting for it.
struct Receipt {
  u32* counter = nullptr;
  u32 barrier = 0, parity = 0;

  DEVICE void give() {
    if (!counter) return;
    barrier_wait(barrier, parity);
    if (threadIdx.x % 32 == 0) atomicAdd(counter, 1);
    counter = nullptr;
  }
};

DEVICE void wait_for_receipts(const u32* counter, u32 count) {
  while (peek(counter) < count) __nanosleep(200);
  announced(counter);
}
