// The warp that sends a GEMM's staged tiles out.
#pragma once
#include "gemm/store.cuh"

// A group may end within a piece, and TMA would write on into the next group's.
template <class Out>
DEVICE void copy_some_rows(u32 piece, const Result<Out>& out, Place at) {
  const u32 lane = threadIdx.x % 32, own_column = at.column + lane % 8 * (16 / sizeof(Out));
  _Pragma("unroll 1") for (u32 row = lane / 8; row < at.rows && own_column < out.columns; row += 4)
    *reinterpret_cast<uint4*>(out.data + u64(at.row + row) * u32(out.columns) + own_column) =
        load_shared_vector(piece + swizzled(row, lane % 8));
}

// TMA clips at the result's edges; RAGGED rows may end elsewhere.
template <class Out, Store STORE, bool ACCUMULATE, bool RAGGED, int HALVES, Stay STAY, bool PAIRED = false>
struct Sender {
  using Each = Pieces<Out, HALVES>;

  Result<Out> out;
  Staging staging;
  u32 parities = 0;

  DEVICE void send_piece(u32 piece, Place at) const {
    const int x = STORE == Store::ROWS ? at.column : at.row, y = STORE == Store::ROWS ? at.row : at.column;
    if (RAGGED && at.rows < PIECE_ROWS) copy_some_rows(piece, out, at);
    else if (elect_one()) store_box<ACCUMULATE, STAY>(piece, out.map, x, y, at.batch);
  }

  DEVICE void send_round(Place tile, int first, u32 pause) {
    _Pragma("unroll 1") for (int warpgroup = 0; warpgroup * PIECE_ROWS < tile.rows; parities ^= 1 << warpgroup++) {
      barrier_wait(staging.staged(warpgroup), parities >> warpgroup & 1);
      publish_box();
      _Pragma("unroll 1") for (int i = 0; i < Each::ROUND; ++i) {
        if (pause && i + warpgroup) __nanosleep(pause);
        const int row = warpgroup * PIECE_ROWS;
        const int column = result_column<PAIRED>(tile.column + (first + i) * Each::COLUMNS, out.columns);
        send_piece(staging.piece(warpgroup, i), {tile.batch, tile.row + row, tile.rows - row, column});
      }
      commit_stores(), wait_for_stores();
      barrier_arrive_once(staging.sent(warpgroup));
    }
  }

  // A tile's stores in one burst would hold up the next tile's loads. So it pauses between them, unless the math warps
  // are waiting to stage another round, or tiles have too few steps to hide the pauses.
  DEVICE void send(Place tile, int steps) {
    constexpr int PAUSE = 120, MOST_STEPS = 4;  // nanoseconds for each step after the second, up to so many
    const u32 nanoseconds = PAUSE * min(max(steps - 2, 0), MOST_STEPS);
    _Pragma("unroll 1") for (int first = 0; STORE != Store::STRIDED && first < Each::COUNT; first += Each::ROUND)
      send_round(tile, first, first + Each::ROUND == Each::COUNT ? nanoseconds : 0);
  }
};
