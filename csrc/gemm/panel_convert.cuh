// Converting a block's half of a panel: 128 columns of one expert's weights, over the whole depth.
//
// Its tiles pass through the GEMM's ring. The two warpgroups take them in turn, and each encodes into an outbox of its
// own. One warp stores them from there, and another announces to the whole GPU how many are written.
#pragma once
#include "gemm/load.cuh"
#include "gemm/weights.cuh"

constexpr int HALVES = 2, PANEL = HALVES * TILE;

// The shared memory past the GEMM's own, and one thread's count of the tiles that it has seen go through.
//
// An outbox is free again only when its store has reached L2, which takes about as long as a step. There is room
// here for the first warpgroup's. The second borrows the end of the panel's last stage, which no weights fill.
struct Outbox {
  static constexpr int PART_BYTES = 64, HEADER_BYTES = 2 * PART_BYTES + 8, START = Ring<HALVES>::QUEUE + Tiles::BYTES;
  static constexpr int CODES = ((START + HEADER_BYTES - 1) / SWIZZLE_BYTES + 1) * SWIZZLE_BYTES;
  static_assert(CODES + TILE_BYTES <= SHARED_BYTES);

  u32 base, turn = 0;

  DEVICE u32 part(int warpgroup) const { return base + CODES - 2 * PART_BYTES + warpgroup * PART_BYTES; }
  DEVICE u32 amaxes(int warpgroup) const { return part(warpgroup) + turn % 2 * 16; }
  DEVICE u32 note(int warpgroup) const { return part(warpgroup) + 32; }  // where the codes lie, and their scale
  DEVICE u32 full(int warpgroup) const { return part(warpgroup) + 48; }
  DEVICE u32 empty(int warpgroup) const { return part(warpgroup) + 56; }
  DEVICE u32 written() const { return part(0) - 8; }   // tiles of this block's, so far
  DEVICE u32 readable() const { return part(0) - 4; }  // steps of B that this block may load, so far

  DEVICE u32 codes(int warpgroup, Ring<HALVES> last_stage) const {
    return warpgroup ? last_stage.a() + 2 * TILE_BYTES : base + CODES;
  }
  DEVICE void wait_until_empty(int warpgroup) const { barrier_wait(empty(warpgroup), turn % 2 ^ 1); }

  DEVICE void init() const {
    UNROLL for (int i = 0; i < 2; ++i) barrier_init(full(i), 4), barrier_init(empty(i), 1);
    store_shared_word(written(), 0), store_shared_word(readable(), 0);
  }
};

// The first warpgroup has a panel's last step, so that the borrowed stage is soon given back.
DEVICE int warpgroup_of(int step, int steps) { return (steps - 1 - step) & 1; }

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

// By one warpgroup, whose warps take two sets of 16 columns each.
template <class W, bool TRANSPOSED>
DEVICE void convert_tile(Ring<HALVES>& ring, Outbox& outbox, u32 to, u32 warp, bool rceil) {
  const u32 lane = threadIdx.x % 32, warpgroup = warp / 4;
  const Ring<HALVES> first = ring;
  if constexpr (STAGES_A_TILE<W> == 2) ring.wait_until_full(), ring.advance();
  ring.wait_until_full();
  Fragment<W, TRANSPOSED> fragments[8];
  UNROLL for (int i = 0; i < 8; ++i) fragments[i].read({first.a(), ring.a()}, i % 4, warp % 4 + i / 4 * 4);
  const auto release = [&] {
    if constexpr (STAGES_A_TILE<W> == 2) first.release();
    ring.release(), ring.advance();
  };

  ScalePair scale{};
  if constexpr (!same<W, e4m3>) {
    u32 words[4] = {};
    UNROLL for (const auto& fragment : fragments)
      UNROLL for (int j = 0; j < 4 * sizeof(W); ++j)
        words[j % 4] = larger_magnitudes<W>(words[j % 4], fragment.words[j]);
    UNROLL for (int j = 1; j < 4; ++j) words[0] = larger_magnitudes<W>(words[0], words[j]);
    store_shared_word(outbox.amaxes(warpgroup) + warp % 4 * 4, warp_amax<W>(words[0]));
    release();
    meet<128>(2 + warpgroup);
    const uint4 amaxes = load_shared_vector(outbox.amaxes(warpgroup));
    scale = scale_for(max(max(amaxes.x, amaxes.y), max(amaxes.z, amaxes.w)), rceil);
  }
  u32 codes[8][4];
  UNROLL for (int i = 0; i < 8; ++i) fragments[i].to_codes(codes[i], scale.inverse(0));

  outbox.wait_until_empty(warpgroup), ++outbox.turn;
  const u32 row = warp % 4 * 16 + column_in_warp<NEIGHBOURS<W, TRANSPOSED>>(lane / 8 % 2, lane % 8);
  UNROLL for (int i = 0; i < 8; ++i)
    store_matrices<false>(((to + swizzled(row, lane / 16)) ^ swizzled(0, i % 4 * 2)) + i / 4 * 64 * 128, codes[i]);
  if (threadIdx.x % 128 == 0) store_shared_vector(outbox.note(warpgroup), uint4{to, scale.byte(0)});
  barrier_arrive_once(outbox.full(warpgroup));
  if constexpr (same<W, e4m3>) release();
}

template <class W, bool TRANSPOSED>
DEVICE void convert_panel(Ring<HALVES>& ring, Outbox& outbox, u32 warp, int steps, bool rceil) {
  constexpr int PARTS = STAGES_A_TILE<W>;
  const int warpgroup = warp / 4;
  const u32 to = outbox.codes(warpgroup, {ring.base, (ring.stage + steps * PARTS - 1) % ring.STAGES});
  meet<32 * MATH_WARPS>(1);  // until both are here, one may still multiply from the stage that the other borrows
  _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
    if (warpgroup_of(step, steps) == warpgroup) {
      convert_tile<W, TRANSPOSED>(ring, outbox, to, warp, rceil);
      continue;
    }
    if (step == steps - 1) outbox.wait_until_empty(warpgroup);  // before it gives the borrowed stage back
    UNROLL for (int part = 0; part < PARTS; ++part) {
      ring.wait_until_full();
      __syncwarp();
      ring.release(), ring.advance();
    }
  }
}

// Of a tile's scales, the GEMM reads only the first. L2 would have to fetch a sector that is written in part.
DEVICE void store_scale(u8* scales, u32 byte) {
  UNROLL for (int i = 0; i < 2; ++i) reinterpret_cast<uint4*>(scales)[i] = uint4{byte};
}

// `parities` has a bit for each warpgroup. Two stores are in flight at a time.
template <class W>
DEVICE void store_panel(Outbox& outbox, u32& parities, const TensorMap& codes, u8* scales, const TileScales& stored,
                        const Tile& panel, int column, int n, int steps, bool keep) {
  const int lane = threadIdx.x % 32;
  const bool inside = panel.column < n;
  scales += (i64(panel.first_batch) * ceil_div(n, TILE) + panel.column / TILE) * steps * TILE_SCALES;
  _Pragma("unroll 1") for (int step = lane; same<W, e4m3> && inside && step < steps; step += 32)
    store_scale(scales + step * TILE_SCALES, stored.bytes[stored.place(panel.group, column, step)]);
  __syncwarp();
  if (lane == 0) {
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
      const int warpgroup = warpgroup_of(step, steps);
      barrier_wait(outbox.full(warpgroup), parities >> warpgroup & 1), parities ^= 1 << warpgroup;
      const uint2 note = load_shared_pair(outbox.note(warpgroup));
      publish_box();
      if (keep) store_box<false, Stay::LONG>(note.x, codes, step * TILE, panel.column, panel.first_batch);
      else store_box<false>(note.x, codes, step * TILE, panel.column, panel.first_batch);
      commit_stores();
      if (step) {
        complete_stores<1>();
        barrier_arrive(outbox.empty(1 - warpgroup));
        announce_in_block(outbox.written(), ++outbox.turn);
      }
      if (!same<W, e4m3> && inside) store_scale(scales + step * TILE_SCALES, note.y);
    }
    complete_stores();
    barrier_arrive(outbox.empty(0));
    announce_in_block(outbox.written(), ++outbox.turn);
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
