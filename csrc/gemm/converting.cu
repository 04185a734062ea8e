// The grouped GEMM for experts with few rows, which converts stored weights on their way to the tensor cores.
//
// It computes the transposed product, so that the weights are the tensor cores' register operand and the tokens come
// from shared memory. A persistent block takes 128 columns by a pass of up to five slabs of one group's rows.
// One warp loads, and two find each weight tile's scale and multiply it with each token's. Two warpgroups encode or
// decode 64 columns each, multiply them by every slab, and add the scaled products up in fp32.
#include "gemm/converting_store.cuh"
#include "gemm/decode.cuh"
#include "gemm/queue.cuh"

constexpr int BLOCKS = 2;  // of a cluster, which share the loads of tokens
constexpr int MOST_SLABS = 5;
constexpr int SLAB_BYTES = SLAB * 128, SCALE_WARPS = 2;
static_assert(32 * SCALE_WARPS == SLAB, "a thread scales one token of each slab");
static_assert(2 * SLAB == TILE, "a slab's scales lie in one chunk");

using Passes = TileQueue<Pass, BLOCKS>;

template <int COUNT>
struct Turn {
  u32 index = 0, parity = 0;

  DEVICE void advance() {
    if (++index == COUNT) index = 0, parity ^= 1;
  }
};

// The layout of shared memory, and one thread's position in its three rings.
//
// A stage holds a tile of weights and the tokens' scales, and is free once the weights are in registers. A slot holds
// a slab of tokens. A sheet holds a step's factors. It needs no barrier: there is one more than there are stages, and
// a warp lets go of a stage only after it has finished the step before.
template <class W>
struct Rings {
  static constexpr bool PACKED = same<W, e2m1>;
  static constexpr int STAGES = PACKED ? 6 : sizeof(W) == 4 ? 2 : sizeof(W) == 2 ? 3 : 4, SHEETS = STAGES + 1;
  static constexpr int WEIGHT_BYTES = PACKED ? TILE_BYTES / 2 : sizeof(W) * TILE_BYTES;
  static constexpr int DROP_BYTES = PACKED * TILE_SCALES, SCALE_BYTES = (MOST_SLABS / 2 + 1) * TILE_SCALES + DROP_BYTES;
  static constexpr int SHEET_BYTES = 16 + MOST_SLABS * SLAB * 4;

  static constexpr int STAGING = STAGES * WEIGHT_BYTES, WIDENED = STAGING + 2 * STAGING_BYTES;
  static constexpr int TOKENS = WIDENED + PACKED * MATH_WARPS * WIDENED_BYTES;
  static constexpr int TAIL = Passes::BYTES + PACKED * TABLES_BYTES;
  static constexpr int SMALL_BYTES = STAGES * (SCALE_BYTES + 32) + SHEETS * SHEET_BYTES + TAIL;
  static constexpr int SLOTS = (SHARED_BYTES - TOKENS - SMALL_BYTES) / (SLAB_BYTES + 16);
  static constexpr int SCALES = TOKENS + SLOTS * SLAB_BYTES, FACTORS = SCALES + STAGES * SCALE_BYTES;
  static constexpr int STAGE_BARRIERS = FACTORS + SHEETS * SHEET_BYTES, SLOT_BARRIERS = STAGE_BARRIERS + STAGES * 32;
  static constexpr int QUEUE = SLOT_BARRIERS + SLOTS * 16;
  static_assert(SLOTS > MOST_SLABS, "a step's tokens must load while the last step's are multiplied");
  static_assert(STAGING % SWIZZLE_BYTES == 0 && TOKENS % SWIZZLE_BYTES == 0, "boxes start where swizzles do");
  static_assert(QUEUE % 16 == 0 && QUEUE + TAIL <= SHARED_BYTES);

  u32 base;
  Turn<STAGES> stage;
  Turn<SHEETS> sheet;
  Turn<SLOTS> slot;

  DEVICE u32 weights() const { return base + stage.index * WEIGHT_BYTES; }
  DEVICE u32 token_scales() const { return base + SCALES + stage.index * SCALE_BYTES; }
  DEVICE u32 drops() const { return token_scales() + SCALE_BYTES - DROP_BYTES; }
  DEVICE u32 stage_loaded() const { return base + STAGE_BARRIERS + stage.index * 32; }
  DEVICE u32 stage_scaled() const { return stage_loaded() + 8; }
  DEVICE u32 stage_empty() const { return stage_loaded() + 16; }

  // The inverse of the weights' scale, the part of that scale which is in no factor, and each scale warp's amax.
  DEVICE u32 header() const { return base + FACTORS + sheet.index * SHEET_BYTES; }
  DEVICE u32 amaxes() const { return header() + 8; }
  DEVICE u32 factors(int slab) const { return header() + 16 + slab * SLAB * 4; }

  DEVICE u32 tokens() const { return base + TOKENS + slot.index * SLAB_BYTES; }
  // For the tensor cores: in units of 16 bytes, and without the block's rank in the cluster.
  DEVICE u32 tokens16() const { return ((base & 0x3FFFF) + TOKENS) / 16 + slot.index * (SLAB_BYTES / 16); }
  DEVICE u32 slot_loaded() const { return base + SLOT_BARRIERS + slot.index * 16; }
  DEVICE u32 slot_empty() const { return slot_loaded() + 8; }
  // One block fills a slot in all of them, so only its barrier counts the warps that have let go.
  DEVICE u32 slot_owner() const { return slot.index % BLOCKS; }
  DEVICE bool owns_slot() const { return slot_owner() == blockIdx.x % BLOCKS; }

  DEVICE u32 staging(int warp) const { return base + STAGING + warp / 4 * STAGING_BYTES; }
  DEVICE u32 widened(int warp) const { return base + WIDENED + warp * WIDENED_BYTES; }
  DEVICE u32 tables() const { return base + QUEUE + Passes::BYTES; }

  DEVICE void init() const {
    Rings each{base};
    for (; !each.stage.parity; each.stage.advance()) {
      barrier_init(each.stage_loaded(), 1);
      barrier_init(each.stage_scaled(), SCALE_WARPS);
      barrier_init(each.stage_empty(), MATH_WARPS);
    }
    for (; !each.slot.parity; each.slot.advance()) {
      barrier_init(each.slot_loaded(), 1);
      barrier_init(each.slot_empty(), BLOCKS * MATH_WARPS);
    }
  }
};

template <class Out>
struct ConvertingArgs {
  TensorMap x, w, out_map;
  const u8 *x_scales, *drops;  // the drops of e2m1 are laid out as its `stored` scales, with 512 in place of each
  TileScales stored;
  Groups groups;
  const float* bias;
  Out* out;
  int m, n, steps, most_slabs, rceil;
};

template <class W, bool TRANSPOSED, class Out>
DEVICE void load_pass(Rings<W>& rings, const Passes& passes, const ConvertingArgs<Out>& args, const Pass& pass) {
  const int steps = args.steps;
  const i64 first_tile = args.stored.place(pass.group, min(pass.column, args.n - 1), 0);
  const int slabs = ceil_div(pass.rows, SLAB), chunks = (pass.slab % 2 + slabs + 1) / 2;
  _Pragma("unroll 1") for (int step = 0; step < steps; ++step, rings.stage.advance()) {
    if (step == max(0, steps - Passes::NOTICE / 2)) passes.ask_for_next();
    barrier_wait(rings.stage_empty(), rings.stage.parity ^ 1);
    __syncwarp();
    if (elect_one()) {
      const int along = TRANSPOSED ? pass.column : step * TILE, down = TRANSPOSED ? step * TILE : pass.column;
      barrier_arrive_expecting(rings.stage_loaded(), rings.WEIGHT_BYTES + rings.DROP_BYTES + chunks * TILE_SCALES);
      UNROLL for (int box = 0; box < sizeof(W); ++box)
        load_box(rings.weights() + box * TILE_BYTES, args.w, rings.PACKED ? along / 2 : along * sizeof(W) + box * 128,
                 down, pass.group, rings.stage_loaded());
      if constexpr (Rings<W>::PACKED)
        load_bytes(rings.drops(), args.drops + (first_tile + step * args.stored.step_stride) * TILE_SCALES, TILE_SCALES,
                   rings.stage_loaded());
      _Pragma("unroll 1") for (int chunk = 0; chunk < chunks; ++chunk)
        load_bytes(rings.token_scales() + chunk * TILE_SCALES,
                   args.x_scales + u64(u32((pass.slab / 2 + chunk) * steps + step)) * TILE_SCALES, TILE_SCALES,
                   rings.stage_loaded());
    }
    _Pragma("unroll 1") for (int slab = 0; slab < slabs; ++slab, rings.slot.advance()) {
      if (!rings.owns_slot()) continue;
      barrier_wait(rings.slot_empty(), rings.slot.parity ^ 1);
      const u32 lane = threadIdx.x % 32;
      if (lane < BLOCKS) barrier_arrive_expecting_in_block(rings.slot_loaded(), SLAB_BYTES, lane);
      __syncwarp();
      if (elect_one())
        load_box_to_cluster<BLOCKS>(rings.tokens(), args.x, step * TILE, pass.row + slab * SLAB, 0,
                                    rings.slot_loaded());
    }
  }
}

// Of the share of a tile that falls to one of the scale warps.
template <class W>
DEVICE u32 amax_of_share(u32 tile, u32 thread) {
  constexpr int VECTORS = sizeof(W) * TILE_BYTES / 16 / SLAB, AHEAD = 5;
  uint4 v[VECTORS];
  u32 words[2] = {};
  UNROLL for (int i = -AHEAD; i < VECTORS; ++i) {
    if (i >= 0) {
      words[0] = larger_magnitudes<W>(words[0], larger_magnitudes<W>(v[i].x, v[i].y));
      words[1] = larger_magnitudes<W>(words[1], larger_magnitudes<W>(v[i].z, v[i].w));
    }
    if (i + AHEAD < VECTORS) v[i + AHEAD] = load_shared_vector(tile + 16 * (thread + (i + AHEAD) * SLAB));
  }
  return warp_amax<W>(larger_magnitudes<W>(words[0], words[1]));
}

template <class W>
DEVICE void scale_pass(Rings<W>& rings, const TileScales& stored, const Pass& pass, int n, int steps, bool rceil) {
  const u32 thread = threadIdx.x % SLAB, lane = threadIdx.x % 32;
  float coming = 0;
  _Pragma("unroll 1") for (int step = 0; step < steps; ++step, rings.stage.advance(), rings.sheet.advance()) {
    if (sizeof(W) == 1 && step % 32 == 0 && step + lane < steps && pass.column < n) {
      const i64 place = stored.place(pass.group, pass.column, step + lane);
      coming = stored.bytes ? finite_scale(__ldg(stored.bytes + place)) : __ldg(stored.floats + place);
    }
    barrier_wait(rings.stage_loaded(), rings.stage.parity);
    float scale, inverse = 0;
    if constexpr (sizeof(W) == 1) {
      scale = __shfl_sync(ALL_LANES, coming, step % 32);
    } else {
      store_shared_word(rings.amaxes() + thread / 32 * 4, amax_of_share<W>(rings.weights(), thread));
      meet<SLAB>(1);
      const uint2 both = load_shared_pair(rings.amaxes());
      const ScalePair chosen = scale_for(max(both.x, both.y), rceil);
      scale = finite_scale(chosen.byte(0)), inverse = chosen.inverse(0);
    }
    const SplitScale parts = split(scale);
    if (thread == 0) store_shared_pair(rings.header(), inverse, parts.first);

    // Past the pass's last slab, the factors are of stale bytes, and unused.
    u32 bytes[MOST_SLABS];
    UNROLL for (int slab = 0; slab < MOST_SLABS; ++slab) {
      const u32 half = pass.slab % 2 + slab;
      bytes[slab] = load_shared_byte(rings.token_scales() + scale_offset(thread) + half / 2 * TILE_SCALES +
                                     half % 2 * scale_offset(SLAB));
    }
    // A math lane finds the factors of its four tokens in every 16 side by side.
    const u32 place = thread / 16 * 16 + thread % 8 / 2 * 4 + thread / 8 % 2 * 2 + thread % 2;
    UNROLL for (int slab = 0; slab < MOST_SLABS; ++slab)
      store_shared_word(rings.factors(slab) + 4 * place, __float_as_uint(parts.factor(finite_scale(bytes[slab]))));
    __syncwarp();
    if (lane == 0) barrier_arrive(rings.stage_scaled());
  }
}

// While one warpgroup scales a product, the other has the tensor cores.
template <int SLABS, bool SPLIT, class W>
DEVICE void multiply_step(Rings<W>& rings, const u32 (&a)[4][4], float first, float (&sum)[MOST_SLABS][32]) {
  constexpr int EARLY = SLABS < MOST_SLABS ? 4 : SPLIT ? 1 : 2;  // vectors of factors that there are registers for
  UNROLL for (int slab = 0; slab < SLABS; ++slab, rings.slot.advance()) {
    barrier_wait(rings.slot_loaded(), rings.slot.parity);
    float d[32];
    pin(d);
    mma_begin();
    UNROLL for (int k = 0; k < 4; ++k) mma_e4m3(d, a[k], rings.tokens16() + 2 * k, k > 0);
    mma_commit();
    if (slab == 0 && elect_one()) barrier_arrive(rings.stage_empty());
    const u32 own = rings.factors(slab) + threadIdx.x % 4 * 16;
    uint4 factors[4];
    UNROLL for (int j = 0; j < EARLY; ++j) factors[j] = load_shared_vector(own + 64 * j);
    mma_wait();
    pin(d);
    if (elect_one()) barrier_arrive_in_block(rings.slot_empty(), rings.slot_owner());
    UNROLL for (int j = 0; j < 4; ++j) {
      const u32 four[4] = {factors[j].x, factors[j].y, factors[j].z, factors[j].w};
      UNROLL for (int i = 8 * j; i < 8 * j + 8; ++i)
        sum[slab][i] = fmaf(SPLIT ? d[i] * first : d[i], __uint_as_float(four[i / 4 % 2 * 2 + i % 2]), sum[slab][i]);
      if (j + EARLY < 4) factors[j + EARLY] = load_shared_vector(own + 64 * (j + EARLY));
    }
  }
}

template <int SLABS, class W, bool TRANSPOSED>
DEVICE void multiply(Rings<W>& rings, int warp, int steps, const float (&bias)[2], float (&sum)[MOST_SLABS][32]) {
  UNROLL for (int i = 0; i < SLABS * 32; ++i) sum[i / 32][i % 32] = bias[i / 2 % 2];
  _Pragma("unroll 1") do {
    barrier_wait(rings.stage_scaled(), rings.stage.parity);
    const uint2 header = load_shared_pair(rings.header());
    const float first = __uint_as_float(header.y);
    u32 a[4][4];
    if constexpr (Rings<W>::PACKED) {
      const PackedTile tile{rings.weights(), rings.drops(), rings.tables()};
      if constexpr (TRANSPOSED) tile.decode_transposed(a, warp, rings.widened(warp));
      else tile.decode(a, warp);
    } else {
      const Boxes boxes{rings.weights(), rings.weights() + 2 * TILE_BYTES};
      Fragment<W, TRANSPOSED> fragments[4];
      constexpr int AHEAD = sizeof(W) == 4 ? 1 : 4;  // as many as there are registers for
      UNROLL for (int k = -AHEAD; k < 4; ++k) {
        if (k >= 0) fragments[k].to_codes(a[k], __uint_as_float(header.x));
        if (k + AHEAD < 4) fragments[k + AHEAD].read(boxes, k + AHEAD, warp);
      }
    }
    pin(a);
    if (__all_sync(ALL_LANES, first == 1)) multiply_step<SLABS, false>(rings, a, first, sum);
    else multiply_step<SLABS, true>(rings, a, first, sum);
    rings.stage.advance(), rings.sheet.advance();
  } while (--steps);
  UNROLL for (int i = SLABS * 32; i < MOST_SLABS * 32; ++i) sum[i / 32][i % 32] = 0;
}

template <class W, bool TRANSPOSED, int SLABS = MOST_SLABS>
DEVICE void multiply_rows(int rows, Rings<W>& rings, int warp, int steps, const float (&bias)[2],
                          float (&sum)[MOST_SLABS][32]) {
  if constexpr (SLABS > 1) {
    if (rows <= (SLABS - 1) * SLAB) return multiply_rows<W, TRANSPOSED, SLABS - 1>(rows, rings, warp, steps, bias, sum);
  }
  multiply<SLABS, W, TRANSPOSED>(rings, warp, steps, bias, sum);
}

// The maps of x and w count bytes, and that of the result elements. w is [groups, n, depth], or if TRANSPOSED
// [groups, depth, n]. Codes come with `stored` scales.
template <class W, bool TRANSPOSED, class Out>
__global__ __cluster_dims__(BLOCKS) __launch_bounds__(THREADS, 1)
void converting_gemm(const __grid_constant__ ConvertingArgs<Out> args) {
  const Groups& groups = args.groups;
  const int n = args.n, steps = args.steps;
  Rings<W> rings{dynamic_shared_memory()};
  Passes passes{rings.base + rings.QUEUE};
  if (threadIdx.x == 0) rings.init(), passes.init(BLOCKS * (MATH_WARPS + 1 + SCALE_WARPS));
  if constexpr (Rings<W>::PACKED) write_tables(rings.tables());
  publish_barriers();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= MATH_WARPS) {
    shrink_registers<OTHER_REGISTERS>();
    if (warp == MATH_WARPS) {
      passes.for_each([&](const Pass& pass) { load_pass<W, TRANSPOSED>(rings, passes, args, pass); });
      // The block must outlive the other blocks' last arrivals at its barriers.
      for (int i = 0; i < rings.SLOTS; ++i, rings.slot.advance())
        if (rings.owns_slot()) barrier_wait(rings.slot_empty(), rings.slot.parity ^ 1);
    } else if (warp == MATH_WARPS + 1) {
      passes.deal(PassSchedule<BLOCKS>{groups, n, args.most_slabs}, groups.tickets);
    } else {
      passes.for_each([&](const Pass& pass) { scale_pass(rings, args.stored, pass, n, steps, args.rceil); });
      if (warp == MATH_WARPS + 2) fill_spare_rows<true>(args.out, groups, args.m, n);
    }
  } else {
    grow_registers<MATH_REGISTERS>();
    SlabWriter<Out, NEIGHBOURS<W, TRANSPOSED>> writer{args.out_map, args.out, n, rings.staging(warp), u32(warp)};
    passes.for_each([&](const Pass& pass) {
      float own_bias[2], sum[MOST_SLABS][32];
      UNROLL for (int i = 0; i < 2; ++i) {
        const int column = pass.column + 16 * warp + column_in_warp<NEIGHBOURS<W, TRANSPOSED>>(i);
        own_bias[i] = args.bias && column < n ? __ldg(args.bias + i64(pass.group) * n + column) : 0;
      }
      multiply_rows<W, TRANSPOSED>(pass.rows, rings, warp, steps, own_bias, sum);
      writer.write(sum, pass);
    });
    writer.finish();
  }
}
