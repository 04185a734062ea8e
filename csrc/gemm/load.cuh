// The warp that fills the GEMM's ring.
#pragma once
#include "gemm/ring.cuh"

struct Operands {
  const TensorMap &a, &b;
  const u8 *a_scales, *b_scales;
  int m, b_tiles, depth_steps;
  int plain_columns;  // a tile that starts before this column has all its halves, and its sums start at zero
};

template <int HALVES>
DEVICE int plain_columns(int n, const float* bias) {
  return bias ? 0 : n - (HALVES - 1) * TILE;
}

DEVICE Place place_of(const Tile& tile) { return {tile.group, tile.row, tile.rows, tile.column}; }

template <bool WGRAD, bool SCALED, int HALVES>
DEVICE void load_step(const Ring<HALVES>& ring, const Operands& in, const Tile& tile, int batch, int step) {
  constexpr int BOX_ROWS = HALVES * TILE / 2, BOX_BYTES = BOX_ROWS * 128;
  const u32 full = ring.full(), rank = blockIdx.x % 2;
  if constexpr (WGRAD) {
    load_box(ring.a(), in.a, step * 128, tile.row, batch, full);
  } else {
    // The map is of windows of rows. In the one that ends with the chunk, TMA fills the rest of the box with zeros,
    // which take less power to load and to multiply than the next group's rows. A's first rows may have no such window.
    const int before = min(min(in.m, TILE) - tile.rows, tile.row);
    load_box(ring.a(), in.a, step * 128, before, tile.row - before, full);
  }
  if (tile.shares_b) {
    load_box_to_cluster<2>(ring.b() + rank * BOX_BYTES, in.b, step * 128, tile.column + rank * BOX_ROWS, batch, full);
  } else {
    UNROLL for (int box = 0; box < 2; ++box)
      load_box(ring.b() + box * BOX_BYTES, in.b, step * 128, tile.column + box * BOX_ROWS, batch, full);
  }
  if constexpr (SCALED) {
    const u32 a_tile = ((WGRAD ? batch * ceil_div(in.m, TILE) : 0) + tile.row_tile) * in.depth_steps + step;
    load_bytes(ring.a_scales(), in.a_scales + u64(a_tile) * TILE_SCALES, TILE_SCALES, full);
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const u32 b_tile = (batch * in.b_tiles + min(tile.column / TILE + half, in.b_tiles - 1)) * in.depth_steps + step;
      load_bytes(ring.b_scale(half), in.b_scales + u64(b_tile) * TILE_SCALES, 16, full);
    }
  }
}

// Takes a stage for a label alone.
template <int HALVES>
DEVICE void post_label(Ring<HALVES>& ring, Mark mark, Place at) {
  ring.wait_until_empty();
  __syncwarp();
  if (elect_one()) ring.write_label(at), ring.write_marks(mark, mark), barrier_arrive(ring.full());
  ring.advance();
}

// `wait_for_b` is called before each step.
template <bool WGRAD, bool SCALED, int HALVES, class Wait>
DEVICE void load_tile(Ring<HALVES>& ring, const Tiles& tiles, const Operands& in, const Tile& tile, Wait wait_for_b) {
  int left = tile.batches * in.depth_steps;
  if (left <= Tiles::NOTICE) tiles.ask_for_next();
  if (!left) return post_label(ring, EMPTY, place_of(tile));
  const int plain_rows = tile.column < in.plain_columns ? tile.rows : 0;
  u32 first = plain_rows > 0 ? CHAINED : FRESH, second = plain_rows > 64 ? CHAINED : FRESH;
  _Pragma("unroll 1") for (int batch = tile.first_batch; batch < tile.first_batch + tile.batches; ++batch) {
    _Pragma("unroll 1") for (int step = 0; step < in.depth_steps; ++step, ring.advance()) {
      wait_for_b(step);
      ring.wait_until_empty();
      __syncwarp();
      if (elect_one()) {
        load_step<WGRAD, SCALED>(ring, in, tile, batch, step);  // first, as it takes longest
        if (first != SAME) ring.write_label(place_of(tile));
        ring.write_marks(first, second);
        barrier_arrive_expecting(ring.full(), ring.CODE_BYTES + (SCALED ? ring.SCALE_BYTES : 0));
      }
      first = second = SAME;
      if (--left == Tiles::NOTICE) tiles.ask_for_next();
    }
  }
}

// The block must outlive the other block's last arrivals at its barriers.
template <int HALVES>
DEVICE void finish_loading(Ring<HALVES>& ring) {
  post_label(ring, END, {});
  for (int i = 0; i < ring.STAGES; ++i, ring.advance()) ring.wait_until_empty();
}
