// The grouped GEMMs for sm_90: forward, dgrad and wgrad, on e4m3 with shared scales or on bf16.
//
// A persistent block computes tiles of 128 rows by one or two halves of 128 columns. One thread loads 128 bytes of depth
// a step into a ring of stages, and two warpgroups multiply 64 rows each. FP8 tensor cores sum in about 14 bits and know
// no scales, so each step's product is scaled and added in fp32, while the other warpgroup has the tensor cores.
#include "gemm_schedule.cuh"
#include "gemm_store.cuh"

#ifndef RS
#define RS 1
#endif
#ifndef DEEP
#define DEEP 1
#endif

constexpr int MATH_WARPS = 8, THREADS = 384, SHARED_BYTES = 227 * 1024;
constexpr int TILE_BYTES = TILE * 128;

// The layout of shared memory, and one thread's position in the ring.
template <int HALVES>
struct Ring {
  static constexpr int STAGES = HALVES == 1 ? 5 : DEEP ? 4 : 3, BUFFERS = HALVES == 1 || DEEP ? 2 : 4;
  static constexpr int CODE_BYTES = (1 + HALVES) * TILE_BYTES, SCALE_BYTES = TILE_SCALES + 16 * HALVES;
  static constexpr int STAGING = STAGES * CODE_BYTES, SCALES = STAGING + MATH_WARPS * BUFFERS * PIECE_BYTES;
  static constexpr int BARRIERS = SCALES + STAGES * SCALE_BYTES;
  static_assert(BARRIERS + STAGES * 16 <= SHARED_BYTES);

  u32 base, stage = 0, parity = 0;
  bool both = true;

  DEVICE u32 a() const { return base + stage * CODE_BYTES; }
  DEVICE u32 b() const { return a() + TILE_BYTES; }
  DEVICE u32 a_scales() const { return base + SCALES + stage * SCALE_BYTES; }
  DEVICE u32 b_scale(int half) const { return a_scales() + TILE_SCALES + 16 * half; }
  DEVICE u32 full() const { return base + BARRIERS + stage * 16; }
  DEVICE u32 empty() const { return full() + 8; }
  DEVICE u32 staging(int warp) const { return base + STAGING + warp * BUFFERS * PIECE_BYTES; }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void wait_until_full() const { barrier_wait(full(), parity); }
  DEVICE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
  // Either block may load into both, so a stage is empty once the math warps of both have let go of it.
  DEVICE void release() const {
    if (threadIdx.x % 32 < 2) barrier_arrive_in_block(empty(), threadIdx.x % 32);
  }
};

struct Operands {
  const TensorMap &a, &b;
  const u8 *a_scales, *b_scales;
  int a_tiles, b_tiles, depth_steps;
};

template <bool WGRAD, bool SCALED, int HALVES>
DEVICE void load_step(const Ring<HALVES>& ring, const Operands& in, const Tile& tile, int batch, int step) {
  constexpr int BOX_ROWS = HALVES * TILE / 2, BOX_BYTES = BOX_ROWS * 128;
  const u32 full = ring.full(), rank = blockIdx.x % 2;
  barrier_arrive_expecting(full, ring.CODE_BYTES + (SCALED ? ring.SCALE_BYTES : 0));
  load_box(ring.a(), in.a, step * 128, tile.row, WGRAD ? batch : 0, full);
  if (tile.shares_b) {
    load_box_to_both_blocks(ring.b() + rank * BOX_BYTES, in.b, step * 128, tile.column + rank * BOX_ROWS, batch, full);
  } else {
    UNROLL for (int box = 0; box < 2; ++box)
      load_box(ring.b() + box * BOX_BYTES, in.b, step * 128, tile.column + box * BOX_ROWS, batch, full);
  }
  if constexpr (SCALED) {
    const u32 a_tile = ((WGRAD ? batch * in.a_tiles : 0) + tile.row_tile) * in.depth_steps + step;
    load_bytes(ring.a_scales(), in.a_scales + u64(a_tile) * TILE_SCALES, TILE_SCALES, full);
    UNROLL for (int half = 0; half < HALVES; ++half) {
      const u32 b_tile = (batch * in.b_tiles + min(tile.column / TILE + half, in.b_tiles - 1)) * in.depth_steps + step;
      load_bytes(ring.b_scale(half), in.b_scales + u64(b_tile) * TILE_SCALES, 16, full);
    }
  }
}

template <bool WGRAD, bool SCALED, int HALVES>
DEVICE void load_tile(Ring<HALVES>& ring, const Operands& in, const Tile& tile) {
  _Pragma("unroll 1") for (int batch = tile.first_batch; batch < tile.first_batch + tile.batches; ++batch) {
    _Pragma("unroll 1") for (int step = 0; step < in.depth_steps; ++step, ring.advance()) {
      ring.wait_until_empty();
      __syncwarp();
      if (elect_one()) load_step<WGRAD, SCALED>(ring, in, tile, batch, step);
    }
  }
}

// Scale 255 comes out as Inf here. The codes under it are NaN, and so is their product.
DEVICE float finite_scale(u32 byte) { return fmaxf(__uint_as_float(byte << 23), 0x1p-127f); }

template <int COUNT>
DEVICE void pin(float (&d)[COUNT]) {
  UNROLL for (float& x : d) pin(x);
}

// In a cluster, a shared address also holds the block's rank.
DEVICE u32 in_sixteens(u32 address) { return (address & 0x3FFFF) / 16; }

// One step on the first USED halves.
template <int USED, int HALVES>
DEVICE void multiply_e4m3(const Ring<HALVES>& ring, int warp, float (&sum)[HALVES][64]) {
  const u32 lane = threadIdx.x % 32;
#if RS
  // In registers, A is read once for both halves.
  u32 a[4][4];
  const u32 own_row = ring.a() + warp * 16 * 128 + swizzled(lane % 16, lane / 16);
  UNROLL for (int k = 0; k < 4; ++k) load_matrices(a[k], own_row ^ 32 * k);
#endif
  // Read after the first product, the scales' latency would fall between two products.
  const u32 own_scales = ring.a_scales() + scale_offset(16 * warp + lane / 4);
  const u32 row_bytes[2] = {load_shared_byte(own_scales), load_shared_byte(own_scales + scale_offset(8))};
  u32 tile_bytes[USED];
  UNROLL for (int half = 0; half < USED; ++half) tile_bytes[half] = load_shared_byte(ring.b_scale(half));

#ifdef QUARTERS
  float d[2][32];
  const auto issue = [&](int q) {
    pin(d[q % 2]);
    mma_begin();
    UNROLL for (int k = 0; k < 4; ++k) mma_e4m3(d[q % 2], a[k], in_sixteens(ring.b()) + q * TILE_BYTES / 32 + 2 * k, k > 0);
    mma_commit();
  };
  issue(0);
  UNROLL for (int q = 0; q < 2 * USED; ++q) {
    if (q + 1 < 2 * USED) issue(q + 1);
    const float tile_scale = finite_scale(tile_bytes[q / 2]);
    const float scales[2] = {finite_scale(row_bytes[0]) * tile_scale, finite_scale(row_bytes[1]) * tile_scale};
    if (q + 1 < 2 * USED) mma_wait<1>();
    else {
      if (QUARTERS == 2) asm volatile("pmevent 1;" ::: "memory");
      mma_wait<0>(), ring.release();
    }
    pin(d[q % 2]);
    UNROLL for (int i = 0; i < 32; ++i) sum[q / 2][q % 2 * 32 + i] = fmaf(d[q % 2][i], scales[i / 2 % 2], sum[q / 2][q % 2 * 32 + i]);
  }
#else
  UNROLL for (int half = 0; half < USED; ++half) {
    float d[64];
    pin(d);
#ifdef PING
    if (ring.both) asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4) : "memory");
#endif
    mma_begin();
    UNROLL for (int k = 0; k < 4; ++k)
#if RS
      mma_e4m3(d, a[k], in_sixteens(ring.b()) + half * TILE_BYTES / 16 + 2 * k, k > 0);
#else
      mma_e4m3(d, in_sixteens(ring.a()) + warp / 4 * 512 + 2 * k, in_sixteens(ring.b()) + half * TILE_BYTES / 16 + 2 * k, k > 0);
#endif
    mma_commit();
#ifdef PING
    if (ring.both) asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4) : "memory");
#endif
    const float tile_scale = finite_scale(tile_bytes[half]);
    const float scales[2] = {finite_scale(row_bytes[0]) * tile_scale, finite_scale(row_bytes[1]) * tile_scale};
    mma_wait();
    pin(d);
    if (half == USED - 1) ring.release();
#ifdef NOFMA
    UNROLL for (int i = 0; i < 4; ++i) sum[half][i] = fmaf(d[i], scales[i / 2 % 2], sum[half][i]);
#else
    UNROLL for (int i = 0; i < 64; ++i) sum[half][i] = fmaf(d[i], scales[i / 2 % 2], sum[half][i]);
#endif
  }
#endif
}

template <int USED, int HALVES>
DEVICE void multiply_bf16(const Ring<HALVES>& ring, int warp, float (&sum)[HALVES][64]) {
  const u32 a = in_sixteens(ring.a() + warp / 4 * TILE_BYTES / 2), b = in_sixteens(ring.b());
  UNROLL for (auto& half : sum) pin(half);
  mma_begin();
  UNROLL for (int k = 0; k < 4; ++k)
    UNROLL for (int half = 0; half < USED; ++half) mma_bf16(sum[half], a + 2 * k, b + half * TILE_BYTES / 16 + 2 * k);
  mma_commit();
  mma_wait();
  UNROLL for (auto& half : sum) pin(half);
  ring.release();
}

template <bool SCALED, int USED, int HALVES>
DEVICE void multiply(Ring<HALVES>& ring, int warp, int steps, float (&sum)[HALVES][64]) {
  _Pragma("unroll 1") do {
    ring.wait_until_full();
    if constexpr (SCALED) multiply_e4m3<USED>(ring, warp, sum);
    else multiply_bf16<USED>(ring, warp, sum);
    ring.advance();
  } while (--steps);
}

// A warpgroup with no rows still takes its turns at the barriers.
template <int HALVES>
DEVICE void pass(Ring<HALVES>& ring, int steps) {
  _Pragma("unroll 1") for (; steps > 0; --steps, ring.advance()) {
    ring.wait_until_full();
    __syncwarp();
    ring.release();
  }
}

template <int HALVES>
DEVICE void load_bias(float (&sum)[HALVES][64], const float* bias, int columns) {
  UNROLL for (int half = 0; half < HALVES; ++half) {
    UNROLL for (int i = 0; i < 64; ++i) {
      const int column = half * TILE + sum_column(i);
      if (column < columns) sum[half][i] = __ldg(bias + column);
    }
  }
}

// The maps of A and B count bytes, and that of the result elements. The result is [m, n], or for WGRAD [groups, m, n].
template <bool WGRAD, bool SCALED, int HALVES, class Out, Store STORE, bool ACCUMULATE>
__global__ __cluster_dims__(2) __launch_bounds__(THREADS, 1)
void gemm(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
          const __grid_constant__ TensorMap out_map, const u8* a_scales, const u8* b_scales, const int* starts,
          const int* chunk_starts, const Chunk* chunks, const float* fill, const float* bias, Out* out,
          i64 batch_stride, i64 row_stride, i64 column_stride, int groups, int m, int n, int depth_steps, int band) {
  Ring<HALVES> ring{dynamic_shared_memory()};
  if (threadIdx.x == 0) {
    for (Ring<HALVES> each = ring; each.parity == 0; each.advance()) {
      barrier_init(each.full(), 1);
      barrier_init(each.empty(), 2 * MATH_WARPS);
    }
  }
  publish_barriers();

  const Schedule<WGRAD, HALVES * TILE> schedule{chunk_starts, chunks, groups, m, n, band};
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= MATH_WARPS) {
    shrink_registers<40>();
    if (warp == MATH_WARPS) {
      const Operands in{a, b, a_scales, b_scales, ceil_div(m, TILE), ceil_div(n, TILE), depth_steps};
      schedule.for_each_tile([&](const Tile& tile) { load_tile<WGRAD, SCALED>(ring, in, tile); });
      // The block must outlive the other block's last arrivals at its barriers.
      for (int i = 0; i < ring.STAGES; ++i, ring.advance()) ring.wait_until_empty();
    } else if (!WGRAD) {
      constexpr int SPARE = THREADS - 32 * (MATH_WARPS + 1);
      fill_range<STORE == Store::ROWS>(out, i64(starts[groups]) * n, i64(m) * n, *fill,
                                       blockIdx.x * SPARE + threadIdx.x - (THREADS - SPARE), gridDim.x * SPARE);
    }
  } else {
    grow_registers<232>();
#ifdef CYCLES
    if (threadIdx.x == 0 && blockIdx.x == 0) ((u32*)fill)[1] = clock();
#endif
#ifdef PING
    if (warp >= 4) asm volatile("bar.arrive 1, 256;" ::: "memory");
#endif
#ifdef STAGGER
    if (warp >= 4) { ring.wait_until_full(); __nanosleep(STAGGER); }
#endif
    const Result<Out> result{out_map, out, batch_stride, row_stride, column_stride, n};
    schedule.for_each_tile([&](const Tile& tile) {
      const int steps = tile.batches * depth_steps, rows = tile.rows;
      if (warp / 4 * 64 >= rows) return pass(ring, steps);
      ring.both = rows > 64;
      float sum[HALVES][64] = {};
      if (!WGRAD && bias) load_bias(sum, bias + i64(tile.group) * n + tile.column, n - tile.column);
      if (steps > 0) {
        if (HALVES == 1 || tile.column + TILE < n) multiply<SCALED, HALVES>(ring, warp, steps, sum);
        else multiply<SCALED, 1>(ring, warp, steps, sum);
      } else if (WGRAD) {
        UNROLL for (auto& half : sum) UNROLL for (float& x : half) x = *fill;
      }

      if (16 * warp >= rows) return;
#ifdef NOSTORE
      if (band < 1000) return;
#endif
      const Place place{WGRAD ? tile.group : 0, tile.row + 16 * warp, rows - 16 * warp, tile.column};
      store_sums<STORE, ACCUMULATE, !WGRAD, Ring<HALVES>::BUFFERS>(sum, result, place, ring.staging(warp));
    });
    wait_for_stores<0>();
#ifdef CYCLES
    if (threadIdx.x == 0 && blockIdx.x == 0) ((u32*)fill)[2] = clock();
#endif
  }
}
