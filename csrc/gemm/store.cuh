// Writing a GEMM tile. A math warp has 16 rows of it, and 128 columns for each set of 64 sums.
#pragma once
#include "gemm/gemm.cuh"

// Which dimension of the result is contiguous and aligned, so that TMA can write it.
enum class Store { ROWS, COLUMNS, STRIDED };

constexpr int PIECE_ROWS = 64, PIECE_BYTES = PIECE_ROWS * 128;  // what TMA stores at once
constexpr int BUFFERS = 4;                                      // of one warpgroup

// If PAIRED, a wide tile has the same 128 columns of either half of the result.
template <bool PAIRED>
DEVICE int result_column(u32 column, u32 n) {
  return PAIRED ? column / (2 * TILE) * TILE + column / TILE % 2 * (n / 2) + column % TILE : column;
}

template <class Out>
struct Result {
  const TensorMap& map;
  Out* data;
  BatchStrides strides;
  int columns;
};

struct Place { int batch, row, rows, column; };

DEVICE int sum_row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
DEVICE int sum_column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <bool ACCUMULATE, class Out, int HALVES>
DEVICE void store_strided(const float (&sum)[HALVES][64], const Result<Out>& out, Place at) {
  Out* corner = out.data + out.strides.at(at.batch, at.row, at.column);
  UNROLL for (int half = 0; half < HALVES; ++half) {
    UNROLL for (int i = 0; i < 64; ++i) {
      const int row = sum_row(i), column = half * TILE + sum_column(i);
      if (row >= at.rows || at.column + column >= out.columns) continue;
      Out* to = corner + out.strides.at(0, row, column);
      // No other thread adds here. The atomic only spares this one the wait for a load.
      if constexpr (ACCUMULATE && same<Out, float>) atomicAdd(to, sum[half][i]);
      else *to = from_float<Out>(ACCUMULATE ? sum[half][i] + to_float(*to) : sum[half][i]);
    }
  }
}

// Lays the sums from `first` on out in a piece, which is 64 rows of 128 bytes, or for COLUMNS 64 columns.
template <Store STORE, class Out>
DEVICE void stage_piece(const float (&sum)[64], int first, u32 piece, u32 warp) {
  const u32 lane = threadIdx.x % 32;
  if constexpr (STORE == Store::ROWS) piece += warp % 4 * 16 * 128;
  UNROLL for (int q = 0; q < 4; ++q) {
    if constexpr (same<Out, float>) {
      UNROLL for (int i = first + 4 * q; i < first + 4 * q + 4; i += 2)
        store_shared_pair(piece + swizzled(sum_row(i), 2 * q + lane % 4 / 2) + lane % 2 * 8, sum[i], sum[i + 1]);
    } else {
      u32 matrices[4];
      UNROLL for (int u = 0; u < 4; ++u)
        matrices[u] = pack<Out>(sum[first + 8 * q + 2 * u], sum[first + 8 * q + 2 * u + 1]);
      const u32 address = STORE == Store::ROWS
                              ? (piece + swizzled(lane % 16, lane / 16)) ^ swizzled(0, 2 * q)
                              : piece + swizzled(lane / 16 * 8 + lane % 8, warp % 4 * 2 + lane / 8 % 2) + q * 16 * 128;
      store_matrices<STORE == Store::COLUMNS>(address, matrices);
    }
  }
}

// Where sums wait to be sent. A warpgroup and the sending warp pass its part back and forth.
struct Staging {
  static constexpr int PART = BUFFERS * PIECE_BYTES, BARRIERS = 2 * PART, BYTES = BARRIERS + 32;

  u32 base;

  DEVICE u32 piece(int warpgroup, int index) const { return base + warpgroup * PART + index * PIECE_BYTES; }
  DEVICE u32 staged(int warpgroup) const { return base + BARRIERS + 16 * warpgroup; }
  DEVICE u32 sent(int warpgroup) const { return staged(warpgroup) + 8; }

  DEVICE void init(int readers) const {
    UNROLL for (int i = 0; i < 2; ++i) barrier_init(staged(i), 4), barrier_init(sent(i), readers);
  }
};

// A warpgroup's pieces of a tile pass through its buffers in rounds.
template <class Out, int HALVES>
struct Pieces {
  static constexpr int PER_HALF = sizeof(Out), COUNT = HALVES * PER_HALF, ROUND = BUFFERS < COUNT ? BUFFERS : COUNT;
  static constexpr int COLUMNS = TILE / PER_HALF;
};

// A math warp's side.
template <class Out, Store STORE, bool ACCUMULATE, int HALVES>
struct Writer {
  using Each = Pieces<Out, HALVES>;
  static constexpr bool STAGES = STORE != Store::STRIDED;

  Result<Out> out;
  Staging staging;
  int warp;
  u32 parity = 0;

  DEVICE void stage(const float (&sum)[64], int half) {
    const int first = half * Each::PER_HALF % Each::ROUND;
    // A round's later waits pass at once. They keep ptxas from packing these sums ahead of the products just started.
    barrier_wait(staging.sent(warp / 4), parity ^= first == 0);
    UNROLL for (int i = 0; i < Each::PER_HALF; ++i)
      stage_piece<STORE, Out>(sum, i * 64 / Each::PER_HALF, staging.piece(warp / 4, first + i), warp);
    if (first + Each::PER_HALF == Each::ROUND) barrier_arrive_once(staging.staged(warp / 4));
  }

  // The place counts only for sums that are not staged.
  DEVICE void write(const float (&sum)[HALVES][64], Place at) {
    if constexpr (STAGES) UNROLL for (int half = 0; half < HALVES; ++half) stage(sum[half], half);
    else store_strided<ACCUMULATE>(sum, out, at);
  }
};
