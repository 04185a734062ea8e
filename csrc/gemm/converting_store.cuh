// Writing a warpgroup's sums, which are transposed: 64 of the result's columns by slabs of its rows.
#pragma once
#include "gemm/converting_schedule.cuh"
#include "gemm/weights.cuh"

// A piece is two boxes of 32 rows by 128 bytes: one above the other, or for float32 side by side.
constexpr int BOX_ROWS = 32, BOX_BYTES = BOX_ROWS * 128, PIECE_BYTES = 2 * BOX_BYTES;
constexpr int BUFFERS = 2;
constexpr int STAGING_BYTES = BUFFERS * PIECE_BYTES;  // of one warpgroup

template <class Out, bool NEIGHBOURS>
struct SlabWriter {
  static constexpr bool WIDE = same<Out, float>;
  static constexpr int PIECE_ROWS = WIDE ? BOX_ROWS : 2 * BOX_ROWS, SUMS = PIECE_ROWS / 2;

  const TensorMap& map;
  Out* out;
  int n;
  u32 staging, warp, turn = 0;

  DEVICE bool sends() const { return threadIdx.x % 128 == 0; }

  // Sum i is of row 8 (i / 4) + 2 (l % 4) + i % 2, and of the lane's column i / 2 % 2.
  DEVICE void stage(const float* sum, u32 piece) const {
    const u32 lane = threadIdx.x % 32, left = warp % 4 * 16;
    if constexpr (WIDE) {
      UNROLL for (int i = 0; i < SUMS; ++i) {
        const u32 column = left + column_in_warp<NEIGHBOURS>(i / 2 % 2);
        const u32 place = column / 32 * BOX_BYTES + swizzled(lane % 4 * 2 + i % 2, column % 32 / 4) + column % 4 * 4;
        store_shared_word(piece + place + i / 4 * 8 * 128, __float_as_uint(sum[i]));
      }
    } else if constexpr (NEIGHBOURS) {
      const u32 first = piece + swizzled(lane % 4 * 2, left / 8 + lane / 16) + lane / 4 % 4 * 4;
      UNROLL for (int i = 0; i < SUMS / 2; ++i) {
        const float* pair = sum + i / 2 * 4 + i % 2;
        store_shared_word((first ^ swizzled(i % 2, 0)) + i / 2 * 8 * 128, pack<Out>(pair[0], pair[2]));
      }
    } else {
      const u32 first = piece + swizzled(lane / 16 * 8 + lane % 8, left / 8 + lane / 8 % 2);
      UNROLL for (int i = 0; i < SUMS; i += 8) {
        u32 matrices[4];
        UNROLL for (int u = 0; u < 4; ++u) matrices[u] = pack<Out>(sum[i + 2 * u], sum[i + 2 * u + 1]);
        store_matrices<true>(first + i / 8 * 16 * 128, matrices);
      }
    }
  }

  // TMA clips at the result's edges, but would write on from a group's last row into the next group's.
  DEVICE void copy_some_rows(u32 piece, int first_row, int rows, int first_column) const {
    _Pragma("unroll 1") for (u32 line = threadIdx.x % 128 / 8; line < 2 * BOX_ROWS; line += 16) {
      const u32 vector = threadIdx.x % 8, row = line % PIECE_ROWS;
      const int column = first_column + (line / PIECE_ROWS * 8 + vector) * (16 / sizeof(Out));
      if (row < rows && column < n)
        *reinterpret_cast<uint4*>(out + u64(first_row + row) * u32(n) + column) =
            load_shared_vector(piece + swizzled(line, vector));
    }
  }

  template <int SLABS>
  DEVICE void write(const float (&sum)[SLABS][32], const Pass& pass) {
    const int column = pass.column + warp / 4 * 64;
    if (column >= n) return;
    UNROLL for (int first = 0; first < SLABS * SLAB; first += PIECE_ROWS) {
      if (first >= pass.rows) break;
      const u32 piece = staging + turn++ % BUFFERS * PIECE_BYTES;
      if (sends()) wait_for_stores<BUFFERS - 1>();
      meet<128>(2 + warp / 4);
      stage(sum[first / SLAB] + first % SLAB / 2, piece);
      publish_box();
      meet<128>(2 + warp / 4);
      const int row = pass.row + first;
      if (pass.rows - first < PIECE_ROWS) {
        copy_some_rows(piece, row, pass.rows - first, column);
      } else if (sends()) {
        store_box<false>(piece, map, column, row, 0);
        store_box<false>(piece + BOX_BYTES, map, column + (WIDE ? 32 : 0), row + (WIDE ? 0 : BOX_ROWS), 0);
      }
      if (sends()) commit_stores();
    }
  }

  DEVICE void finish() const { wait_for_stores(); }
};
