// Writing a warp's part of a GEMM tile: 16 rows, and 128 columns for each set of 64 sums.
#pragma once
#include "gemm.cuh"

// Which dimension of the result is contiguous and aligned, so that TMA can write it.
enum class Store { ROWS, COLUMNS, STRIDED };

constexpr int PIECE_BYTES = 2048;  // what a warp hands to TMA at once
constexpr int BUFFERS = 4, STAGING_BYTES = BUFFERS * PIECE_BYTES;  // of one warp

template <class Out>
struct Result {
  const TensorMap& map;
  Out* data;
  i64 batch_stride, row_stride, column_stride;
  int columns;
};

struct Place { int batch, row, rows, column; };

DEVICE int sum_row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
DEVICE int sum_column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <bool ACCUMULATE, class Out, int HALVES>
DEVICE void store_strided(const float (&sum)[HALVES][64], const Result<Out>& out, Place at) {
  Out* corner = out.data + at.batch * out.batch_stride + at.row * out.row_stride + at.column * out.column_stride;
  UNROLL for (int half = 0; half < HALVES; ++half) {
    UNROLL for (int i = 0; i < 64; ++i) {
      const int row = sum_row(i), column = half * TILE + sum_column(i);
      if (row >= at.rows || at.column + column >= out.columns) continue;
      Out* to = corner + row * out.row_stride + column * out.column_stride;
      // No other thread adds here. The atomic only spares this one the wait for a load.
      if constexpr (ACCUMULATE && same<Out, float>) atomicAdd(to, sum[half][i]);
      else *to = from_float<Out>(ACCUMULATE ? sum[half][i] + to_float(*to) : sum[half][i]);
    }
  }
}

// Lays the sums from `first` on out as one piece: 16 rows of 128 bytes, or for COLUMNS 64 columns of 32 bytes.
template <Store STORE, class Out>
DEVICE void stage_piece(const float (&sum)[64], int first, u32 piece) {
  const u32 lane = threadIdx.x % 32;
  UNROLL for (int q = 0; q < 4; ++q) {
    if constexpr (same<Out, float>) {
      UNROLL for (int i = first + 4 * q; i < first + 4 * q + 4; i += 2)
        store_shared_pair(piece + swizzled(sum_row(i), 2 * q + lane % 4 / 2) + lane % 2 * 8, sum[i], sum[i + 1]);
    } else {
      u32 matrices[4];
      UNROLL for (int u = 0; u < 4; ++u)
        matrices[u] = pack<Out>(sum[first + 8 * q + 2 * u], sum[first + 8 * q + 2 * u + 1]);
      const u32 offset = STORE == Store::ROWS ? swizzled(lane % 16, 2 * q + lane / 16)
                                              : (16 * q + lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16;
      store_matrices<STORE == Store::COLUMNS>(piece + offset, matrices);
    }
  }
}

// A group may end within the warp's rows, and TMA would write on into the next group's.
template <class Out>
DEVICE void copy_some_rows(u32 piece, const Result<Out>& out, Place at, int column) {
  const u32 lane = threadIdx.x % 32, own_column = column + lane % 8 * (16 / sizeof(Out));
  _Pragma("unroll 1") for (u32 row = lane / 8; row < at.rows && own_column < out.columns; row += 4)
    *reinterpret_cast<uint4*>(out.data + u64(at.row + row) * u32(out.columns) + own_column) =
        load_shared_vector(piece + swizzled(row, lane % 8));
}

// Sends a warp's sums out through shared memory that is its alone. TMA clips at the result's edges;
// RAGGED rows may end elsewhere.
//
// A tile's stores in one burst would hold up the next tile's loads, so they wait here, and leave one at a time.
template <class Out, Store STORE, bool ACCUMULATE, bool RAGGED, int HALVES, Stay STAY>
struct Writer {
  static constexpr int PER_HALF = sizeof(Out), PIECES = HALVES * PER_HALF, ROUND = BUFFERS < PIECES ? BUFFERS : PIECES;
  static constexpr int PIECE_COLUMNS = TILE / PER_HALF;

  Result<Out> out;
  u32 staging;
  Place next{};
  int waiting = 0;

  DEVICE void send_one() {
    if (STORE == Store::STRIDED || !waiting) return;
    const u32 piece = staging + (ROUND - waiting) * PIECE_BYTES;
    if (elect_one()) {
      const int x = STORE == Store::ROWS ? next.column : next.row, y = STORE == Store::ROWS ? next.row : next.column;
      store_box<ACCUMULATE, STAY>(piece, out.map, x, y, next.batch);
      commit_stores();
    }
    --waiting, next.column += PIECE_COLUMNS;
  }

  DEVICE void send_all() {
    _Pragma("unroll 1") while (waiting) send_one();
  }

  // Afterwards, the shared memory is free.
  DEVICE void finish() {
    send_all();
    wait_for_stores();
    __syncwarp();
  }

  DEVICE void write(const float (&sum)[HALVES][64], Place at) {
    if constexpr (STORE == Store::STRIDED) return store_strided<ACCUMULATE>(sum, out, at);
    UNROLL for (int first = 0; first < PIECES; first += ROUND, at.column += ROUND * PIECE_COLUMNS) {
      finish();
      UNROLL for (int p = first; p < first + ROUND; ++p)
        stage_piece<STORE, Out>(sum[p / PER_HALF], p % PER_HALF * (64 / PER_HALF), staging + p % ROUND * PIECE_BYTES);
      publish_box();
      __syncwarp();
      if (RAGGED && at.rows < 16) {
        _Pragma("unroll 1") for (int p = 0; p < ROUND; ++p)
          copy_some_rows(staging + p * PIECE_BYTES, out, at, at.column + p * PIECE_COLUMNS);
      } else {
        next = at, waiting = ROUND;
      }
    }
  }
};
