// The grouped GEMM for experts with few rows, which converts stored weights on their way to the tensor cores.
//
// It computes the transposed product, so that the weights are the tensor cores' register operand and the tokens come
// from shared memory. A persistent block takes 128 columns by a pass of up to five slabs of one group's rows.
// One warp loads, and two find each weight tile's scale and multiply it with each token's. Two warpgroups encode or
// decode 64 columns each, multiply them by every slab, and add the scaled products up in fp32.
// A step of MXFP4 is too short for one warp to ask for all of its loads, so there two load and one scales.
#include "gemm/converting_multiply.cuh"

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

template <class W>
DEVICE void load_tokens(Rings<W>& rings, const TensorMap& x, const Pass& pass, int step) {
  _Pragma("unroll 1") for (int slab = 0; slab < ceil_div(pass.rows, SLAB); ++slab, rings.slot.advance()) {
    if (!rings.owns_slot()) continue;
    barrier_wait(rings.slot_empty(), rings.slot.parity ^ 1);
    const u32 lane = threadIdx.x % 32;
    if (lane < BLOCKS) barrier_arrive_expecting_in_block(rings.slot_loaded(), SLAB_BYTES, lane);
    __syncwarp();
    if (elect_one())
      load_box_to_cluster<BLOCKS>(rings.tokens(), x, step * TILE, pass.row + slab * SLAB, 0, rings.slot_loaded());
  }
}

// A block must outlive the other blocks' last arrivals at its barriers.
template <class W>
DEVICE void wait_for_slots(Rings<W>& rings) {
  for (int i = 0; i < rings.SLOTS; ++i, rings.slot.advance())
    if (rings.owns_slot()) barrier_wait(rings.slot_empty(), rings.slot.parity ^ 1);
}

template <class W, bool TRANSPOSED, class Out>
DEVICE void load_pass(Rings<W>& rings, const Passes& passes, const ConvertingArgs<Out>& args, const Pass& pass) {
  const int steps = args.steps;
  const i64 first_tile = args.stored.place(pass.group, min(pass.column, args.n - 1), 0);
  const int slabs = ceil_div(pass.rows, SLAB), chunks = (pass.slab % 2 + slabs + 1) / 2;
  const int notice = rings.PACKED && slabs == 1 ? 8 : Passes::NOTICE / 2;  // in steps, which may be short
  _Pragma("unroll 1") for (int step = 0; step < steps; ++step, rings.stage.advance()) {
    if (step == max(0, steps - notice)) passes.ask_for_next();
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
    if constexpr (Rings<W>::LOAD_WARPS == 1) load_tokens(rings, args.x, pass, step);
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

// Of one token in each slab, or for a lone scale warp of two.
template <class W>
DEVICE void write_factors(const Rings<W>& rings, const Pass& pass, SplitScale parts, u32 token) {
  const auto scales_of = [&](int slab) {
    const u32 half = pass.slab % 2 + slab;
    return rings.token_scales() + scale_offset(token) + half / 2 * TILE_SCALES + half % 2 * scale_offset(SLAB);
  };
  // A math lane finds the factors of its four tokens in every 16 side by side.
  const u32 place = token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
  const auto write = [&](int slab, u32 at, u32 byte) {
    store_shared_word(rings.factors(slab) + 4 * at, __float_as_uint(parts.factor(finite_scale(byte))));
  };
  if constexpr (Rings<W>::SCALE_WARPS == 1) {
    UNROLL for (int slab = 0; slab < MOST_SLABS; ++slab) {
      if (slab && slab * SLAB >= pass.rows) break;
      const uint2 both = load_shared_pair(scales_of(slab));
      write(slab, place, both.x & 255), write(slab, place + 32, both.y & 255);
    }
  } else {
    // Past the pass's last slab, the factors are of stale bytes, and unused.
    u32 bytes[MOST_SLABS];
    UNROLL for (int slab = 0; slab < MOST_SLABS; ++slab) bytes[slab] = load_shared_byte(scales_of(slab));
    UNROLL for (int slab = 0; slab < MOST_SLABS; ++slab) write(slab, place, bytes[slab]);
  }
}

template <class W>
DEVICE void scale_pass(Rings<W>& rings, const TileScales& stored, const Pass& pass, int n, int steps, bool rceil) {
  const u32 thread = threadIdx.x % (32 * rings.SCALE_WARPS), lane = threadIdx.x % 32;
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
    write_factors(rings, pass, parts, thread);
    __syncwarp();
    if (lane == 0) barrier_arrive(rings.stage_scaled());
  }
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
  if (threadIdx.x == 0) rings.init(), passes.init(BLOCKS * (MATH_WARPS + rings.LOAD_WARPS + rings.SCALE_WARPS));
  if constexpr (Rings<W>::PACKED) write_tables(rings.tables());
  publish_barriers();

  const int warp = uniform(threadIdx.x / 32);
  if (warp >= MATH_WARPS) {
    shrink_registers<OTHER_REGISTERS>();
    if (warp == MATH_WARPS) {
      passes.for_each([&](const Pass& pass) { load_pass<W, TRANSPOSED>(rings, passes, args, pass); });
      if constexpr (Rings<W>::LOAD_WARPS == 1) wait_for_slots(rings);
    } else if (Rings<W>::LOAD_WARPS == 2 && warp == MATH_WARPS + 3) {
      passes.for_each([&](const Pass& pass) {
        _Pragma("unroll 1") for (int step = 0; step < steps; ++step) load_tokens(rings, args.x, pass, step);
      });
      wait_for_slots(rings);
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
