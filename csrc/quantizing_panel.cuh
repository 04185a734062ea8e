// Converting a block's half of a panel: 128 columns of one expert's weights, over the whole depth.
//
// Its tiles pass through the GEMM's ring. The math warps encode each into an outbox, one warp stores it from there,
// and another announces to the whole GPU how many are written.
#pragma once
#include "converting_weights.cuh"
#include "gemm_load.cuh"

constexpr int HALVES = 2, PANEL = HALVES * TILE;

// The shared memory past the GEMM's own, and one thread's count of the tiles that have gone through it.
struct Outbox {
  static constexpr int HEADER_BYTES = 2 * 4 * MATH_WARPS + 32, START = Ring<HALVES>::QUEUE + Tiles::BYTES;
  static constexpr int CODES = ((START + HEADER_BYTES - 1) / SWIZZLE_BYTES + 1) * SWIZZLE_BYTES;
  static_assert(CODES + TILE_BYTES <= SHARED_BYTES);

  u32 base, turn = 0;

  DEVICE u32 codes() const { return base + CODES; }
  DEVICE u32 amaxes() const { return codes() - HEADER_BYTES + turn % 2 * 4 * MATH_WARPS; }
  DEVICE u32 scale() const { return codes() - 32; }
  DEVICE u32 written() const { return codes() - 28; }  // tiles of this block's, so far
  DEVICE u32 readable() const { return codes() - 24; }  // steps of B that this block may load, so far
  DEVICE u32 full() const { return codes() - 16; }
  DEVICE u32 empty() const { return codes() - 8; }

  DEVICE void init() const {
    barrier_init(full(), MATH_WARPS), barrier_init(empty(), 1);
    store_shared_word(written(), 0), store_shared_word(readable(), 0);
  }
};

// A stage has room for two boxes, so a tile of float32 takes two.
template <class W>
constexpr int STAGES_A_TILE = sizeof(W) == 4 ? 2 : 1;

// `column` is in the weights, and the panel's own in the operand.
template <class W, bool TRANSPOSED>
DEVICE void load_panel(Ring<HALVES>& ring, const Tiles& tiles, const TensorMap& w, const Tile& panel, int column,
                       int steps) {
  constexpr int PARTS = STAGES_A_TILE<W>, BOXES = sizeof(W) / PARTS;
  _Pragma("unroll 1") for (int part = 0; part < steps * PARTS; ++part, ring.advance()) {
    if (part == max(0, steps * PARTS - Tiles::NOTICE)) tiles.ask_for_next();
    const int depth = part / PARTS * TILE, along = TRANSPOSED ? column : depth;
    ring.wait_until_empty();
    __syncwarp();
    if (elect_one()) {
      UNROLL for (int box = 0; box < BOXES; ++box)
        load_box<Stay::BRIEFLY>(ring.a() + box * TILE_BYTES, w, along * sizeof(W) + (part % PARTS * BOXES + box) * 128,
                      TRANSPOSED ? depth : column, panel.group, ring.full());
      if (part == 0) ring.write_label(place_of(panel)), ring.write_marks(FRESH, FRESH);
      barrier_arrive_expecting(ring.full(), BOXES * TILE_BYTES);
    }
  }
}

template <class W, bool TRANSPOSED>
DEVICE void convert_tile(Ring<HALVES>& ring, Outbox& outbox, int warp, bool rceil) {
  const u32 lane = threadIdx.x % 32;
  const Ring<HALVES> first = ring;
  if constexpr (STAGES_A_TILE<W> == 2) ring.wait_until_full(), ring.advance();
  ring.wait_until_full();
  Fragment<W, TRANSPOSED> fragments[4];
  UNROLL for (int k = 0; k < 4; ++k) fragments[k].read({first.a(), ring.a()}, k, warp);
  const auto release = [&] {
    if constexpr (STAGES_A_TILE<W> == 2) first.release();
    ring.release(), ring.advance();
  };

  ScalePair scale{};
  if constexpr (!same<W, e4m3>) {
    u32 words[4] = {};
    UNROLL for (int k = 0; k < 4; ++k)
      UNROLL for (u32 word : fragments[k].words) words[k] = larger_magnitudes<W>(words[k], word);
    UNROLL for (int k = 1; k < 4; ++k) words[0] = larger_magnitudes<W>(words[0], words[k]);
    store_shared_word(outbox.amaxes() + 4 * warp, warp_amax<W>(words[0]));
    release();
    meet<32 * MATH_WARPS>(1);
    scale = scale_for(__reduce_max_sync(ALL_LANES, load_shared_word(outbox.amaxes() + lane % MATH_WARPS * 4)), rceil);
  }
  u32 codes[4][4];
  UNROLL for (int k = 0; k < 4; ++k) fragments[k].to_codes(codes[k], scale.inverse(0));

  barrier_wait(outbox.empty(), ++outbox.turn % 2);
  const u32 row = 16 * warp + column_in_warp<NEIGHBOURS<W, TRANSPOSED>>(lane / 8 % 2, lane % 8);
  UNROLL for (int k = 0; k < 4; ++k)
    store_matrices<false>((outbox.codes() + swizzled(row, lane / 16)) ^ swizzled(0, 2 * k), codes[k]);
  if (threadIdx.x == 0) store_shared_word(outbox.scale(), scale.bytes);
  barrier_arrive_once(outbox.full());
  if constexpr (same<W, e4m3>) release();
}

// Of a tile's scales, the GEMM reads only the first. L2 would have to fetch a sector that is written in part.
DEVICE void store_scale(u8* scales, u32 byte) {
  UNROLL for (int i = 0; i < 2; ++i) reinterpret_cast<uint4*>(scales)[i] = uint4{byte};
}

template <class W>
DEVICE void store_panel(Outbox& outbox, const TensorMap& codes, u8* scales, const TileScales& stored, const Tile& panel,
                        int column, int n, int steps, bool keep) {
  const int lane = threadIdx.x % 32;
  const bool inside = panel.column < n;
  scales += (i64(panel.first_batch) * ceil_div(n, TILE) + panel.column / TILE) * steps * TILE_SCALES;
  _Pragma("unroll 1") for (int step = lane; same<W, e4m3> && inside && step < steps; step += 32)
    store_scale(scales + step * TILE_SCALES, stored.bytes[stored.place(panel.group, column, step)]);
  __syncwarp();
  if (lane == 0) {
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
      barrier_wait(outbox.full(), outbox.turn++ % 2);
      publish_box();
      if (keep) store_box<false, Stay::LONG>(outbox.codes(), codes, step * TILE, panel.column, panel.first_batch);
      else store_box<false>(outbox.codes(), codes, step * TILE, panel.column, panel.first_batch);
      commit_stores();
      if (!same<W, e4m3> && inside) store_scale(scales + step * TILE_SCALES, load_shared_byte(outbox.scale()));
      complete_stores();
      barrier_arrive(outbox.empty());
      announce_in_block(outbox.written(), outbox.turn);
    }
  }
  __syncwarp();
}

// Not by the storing warp, since an announcement takes longer than a tile. Announcing every step is slower.
DEVICE void announce_panel(Outbox& outbox, u32* flag, u32 steps) {
  constexpr u32 AT_ONCE = 4;
  for (u32 announced = 0; announced < steps && threadIdx.x % 32 == 0;) {
    const u32 written = min(announced_in_block(outbox.written()) - outbox.turn, steps);
    if (written >= min(announced + AT_ONCE, steps)) announce(flag, announced = written);
    else __nanosleep(100);
  }
  outbox.turn += steps;
  __syncwarp();
}

// The other side: passes on to the loading warp how much of a tile's panel has been announced.
DEVICE void watch_panel(Outbox& outbox, const u32* flags, u32 steps) {
  for (u32 done = 0; done < steps;) {
    done = __reduce_min_sync(ALL_LANES, announced(flags + threadIdx.x % HALVES));
    if (threadIdx.x % 32 == 0) announce_in_block(outbox.readable(), outbox.turn + done);
    while (done < steps && __reduce_min_sync(ALL_LANES, peek(flags + threadIdx.x % HALVES)) == done) __nanosleep(200);
  }
  outbox.turn += steps;
}

DEVICE bool is_readable(const Outbox& outbox) { return announced_in_block(outbox.readable()) != outbox.turn; }

DEVICE void wait_until_readable(Outbox& outbox) {
  while (!is_readable(outbox)) {}
  ++outbox.turn;
}
