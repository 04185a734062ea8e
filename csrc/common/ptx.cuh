// The PTX instructions that the kernels use, one function each. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "common/types.cuh"

// Conversions and arithmetic. Of a packed pair, `low` is the first in memory.

DEVICE u32 pack_bf16(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 pack_fp16(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float fp16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Rounds to nearest even and saturates at 448. NaN becomes 0x7F.
DEVICE u32 pack_e4m3(float a, float b, float c, float d) {
  u32 codes;
  asm("{.reg .b16 low, high;"
      " cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
}

DEVICE u32 e4m3_to_fp16_pair(u16 codes) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

// Each of the four low nibbles picks a byte of `low` and `high`. With its top bit set, it spreads that byte's sign.
DEVICE u32 permute(u32 low, u32 high, u32 nibbles) {
  u32 word;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(word) : "r"(low), "r"(high), "r"(nibbles));
  return word;
}

// For each T in two words, the larger magnitude under an arbitrary sign. NaN wins.
template <class T = bf16>
DEVICE u32 larger_magnitudes(u32 a, u32 b) {
  u32 word;
  if constexpr (same<T, bf16>) asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  else if constexpr (same<T, fp16>) asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  else asm("max.NaN.xorsign.abs.f32 %0, %1, %2;" : "=r"(word) : "r"(a), "r"(b));
  return word;
}

// One bf16 of a pair times a power of two, rounded to bf16, in one instruction: the product lands in the high half of
// the word, and +0 in the low one. blockIdx.z is 0, and keeps ptxas from copying the addend for each use.
DEVICE float widened_product(u32 pair, int half, float power) {
  const u32 factor = __float_as_uint(power), zeros = 0x80000000 + blockIdx.z;
  u32 word;
  if (half == 0)  // unpacked inside the asm, where ptxas folds it into the instruction's operand
    asm("{.reg .b16 low, high; .reg .b32 both; mov.b32 {low, high}, %1; mov.b32 both, {low, low};"
        " fma.rn.bf16x2 %0, both, %2, %3;}"
        : "=r"(word)
        : "r"(pair), "r"(factor), "r"(zeros));
  else
    asm("{.reg .b16 low, high; .reg .b32 both; mov.b32 {low, high}, %1; mov.b32 both, {high, high};"
        " fma.rn.bf16x2 %0, both, %2, %3;}"
        : "=r"(word)
        : "r"(pair), "r"(factor), "r"(zeros));
  return __uint_as_float(word);
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Keeps the compiler from moving a register's uses across an asynchronous product.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

template <class T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
  UNROLL for (T& x : values) pin(x);
}

// Global and shared memory.

// Zeros if not `wanted`, without a branch. With L1::no_allocate, a second reader would not find the data in L2.
DEVICE uint4 load_vector(const void* address, bool wanted) {
  uint4 v{};
  asm("{.reg .pred wanted; setp.ne.b32 wanted, %5, 0;"
      " @wanted ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(address), "r"(int(wanted)));
  return v;
}

// Starts to bring `count` values into L2, a line of 128 bytes at a time.
template <class T>
DEVICE void prefetch(const T* values, int count) {
  for (int i = 0; i < count; i += 128 / sizeof(T)) asm volatile("prefetch.global.L2 [%0];" ::"l"(values + i));
}

DEVICE u32 dynamic_shared_memory() {
  extern __shared__ __align__(1024) u8 memory[];
  return __cvta_generic_to_shared(memory);
}

DEVICE u32 load_shared_byte(u32 address) {
  u32 v;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

DEVICE u32 load_shared_half(u32 address) {
  u32 v;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

DEVICE u32 load_shared_word(u32 address) {
  u32 v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address) : "memory");
  return v;
}

DEVICE uint2 load_shared_pair(u32 address) {
  uint2 v;
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address) : "memory");
  return v;
}

DEVICE uint4 load_shared_vector(u32 address) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

DEVICE void store_shared_word(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE void store_shared_vector(u32 address, uint4 v) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

DEVICE void store_shared_pair(u32 address, float low, float high) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(low), "f"(high) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Lane l names row l % 8 of matrix l / 8.
template <bool TRANSPOSE>
DEVICE uint4 load_matrices(u32 address) {
  uint4 m;
  if constexpr (TRANSPOSE)
    asm volatile("ldmatrix.sync.aligned.x4.trans.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.x4.m8n8.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address)
                 : "memory");
  return m;
}

template <bool TRANSPOSE>
DEVICE void store_matrices(u32 address, const u32 (&m)[4]) {
  if constexpr (TRANSPOSE)
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m[0]),
                 "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m[0]),
                 "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
}

// Barriers and clusters.

// True in one lane of a converged warp. Unlike a test of the lane's number, it lets the code stay on uniform registers.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes every block's new barriers visible to the whole cluster.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred done;"
               " retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra retry;}" ::"r"(barrier), "r"(parity)
               : "memory");
}

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// For a whole warp. A branch in its place can make ptxas take the loop around it for divergent.
DEVICE void barrier_arrive_once(u32 barrier) {
  __syncwarp();
  asm volatile("{.reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(barrier),
               "r"(threadIdx.x % 32)
               : "memory");
}

DEVICE void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The same place in the shared memory of the cluster's block `rank`.
DEVICE u32 in_block(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE void barrier_arrive_in_block(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, rank)) : "memory");
}

// For a barrier from `in_block`, and without a branch.
DEVICE void barrier_arrive_in_cluster(u32 barrier, bool wanted) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(barrier),
               "r"(int(wanted))
               : "memory");
}

DEVICE void barrier_arrive_expecting_in_block(u32 barrier, u32 bytes, u32 rank) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(in_block(barrier, rank)), "r"(bytes)
               : "memory");
}

// Counts as 16 of the bytes that the barrier expects.
DEVICE void send_vector(u32 to, int4 v, u32 barrier, u32 rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   in_block(to, rank)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(in_block(barrier, rank))
               : "memory");
}

// Waits for `THREADS` threads to call it with the same `name`, which is from 1 to 15.
template <int THREADS>
DEVICE void meet(u32 name) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "n"(THREADS) : "memory");
}

template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The tensor memory accelerator. Coordinates run from the contiguous dimension outwards.

// How long data should stay in L2.
enum class Stay { USUAL, BRIEFLY, LONG };

template <Stay STAY>
DEVICE u64 policy_for() {
  u64 policy;
  if constexpr (STAY == Stay::LONG) asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Drops an aligned line of 128 bytes from L2 without writing it to memory. It then holds anything.
DEVICE void discard_line(void* line) { asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory"); }

template <Stay STAY = Stay::USUAL>
DEVICE void load_box(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier) {
  if constexpr (STAY != Stay::USUAL)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier),
                 "l"(policy_for<STAY>())
                 : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier)
                 : "memory");
}

template <int BLOCKS>
DEVICE void load_box_to_cluster(u32 to, const TensorMap& map, int x, int y, int z, u32 barrier) {
  if constexpr (BLOCKS == 1) return load_box(to, map, x, y, z, barrier);
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(barrier),
               "h"(u16((1 << BLOCKS) - 1))
               : "memory");
}

DEVICE void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// Goes between the writing of a box and its store by TMA.
DEVICE void publish_box() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <bool ADD, Stay STAY = Stay::USUAL>
DEVICE void store_box(u32 from, const TensorMap& map, int x, int y, int z) {
  if constexpr (ADD)
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
                 " [%0, {%2, %3, %4}], [%1];" ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z)
                 : "memory");
  else if constexpr (STAY != Stay::USUAL)
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
                 " [%0, {%2, %3, %4}], [%1], %5;" ::"l"(&map), "r"(from), "r"(x), "r"(y), "r"(z),
                 "l"(policy_for<STAY>())
                 : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
                 "r"(from), "r"(x), "r"(y), "r"(z)
                 : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's stores, but for its last LEFT commits, have read their shared memory.
template <int LEFT = 0>
DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LEFT) : "memory");
}

// Passing data to other blocks through global memory, where TMA may write it and read it.

// Waits until this thread's stores by TMA, but for its last LEFT commits, are written.
template <int LEFT = 0>
DEVICE void complete_stores() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(LEFT) : "memory");
}

// Sets a flag once every store that this thread knows of is visible on the whole GPU, which takes over a microsecond.
DEVICE void announce(u32* flag, u32 value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// Afterwards, TMA can read what was stored before the value was announced.
DEVICE u32 announced(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1]; fence.proxy.async.global;" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

// The flag's value alone. It orders nothing, and so is the cheaper one to poll with.
DEVICE u32 peek(const u32* flag) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

// Announcing within a block, through shared memory.
DEVICE void announce_in_block(u32 flag, u32 value) {
  asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(flag), "r"(value) : "memory");
}

DEVICE u32 announced_in_block(u32 flag) {
  u32 value;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];" : "=r"(value) : "r"(flag) : "memory");
  return value;
}

// The product of one warp.

// sums [16, 8] += A [16, 16] B [16, 8], in PTX's fragments for m16n8k16. Each word holds two values of depth.
template <class T>
DEVICE void mma_16x8x16(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                      \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                          \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                            \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  if constexpr (same<T, bf16>) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// Warpgroup products: d[64 x n] (+)= a[64 x 32 bytes] b[n x 32 bytes]^T, with n / 2 registers in d.
// In d, register i of lane l in warp w is row 16 w + l / 4 + 8 (i / 2 % 2) and column 8 (i / 4) + 2 (l % 4) + i % 2.

DEVICE void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void mma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Rows of 128 bytes under the 128-byte swizzle, from `address16`, the address in units of 16 bytes.
DEVICE u64 matrix_descriptor(u32 address16) { return address16 | u64(1024 / 16) << 32 | u64(1) << 62; }

#define MMA_D                                                                        \
  "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,"  \
  "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41," \
  "%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63}"
#define MMA_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MMA_16(i) MMA_4(i), MMA_4(i + 4), MMA_4(i + 8), MMA_4(i + 12)
#define MMA_64 MMA_16(0), MMA_16(16), MMA_16(32), MMA_16(48)

DEVICE void mma_e4m3(float (&d)[64], u32 a16, u32 b16, bool add) {
  asm volatile("{.reg .pred add; setp.ne.b32 add, %66, 0;"
               " wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 " MMA_D ", %64, %65, add, 1, 1;}"
               : MMA_64
               : "l"(matrix_descriptor(a16)), "l"(matrix_descriptor(b16)), "r"(int(add)));
}

// In a, register i of lane l in warp w is row 16 w + l / 4 + 8 (i % 2), and four bytes from 16 (i / 2) + 4 (l % 4).
DEVICE void mma_e4m3(float (&d)[32], const u32 (&a)[4], u32 b16, bool add) {
  asm volatile("{.reg .pred add; setp.ne.b32 add, %37, 0;"
               " wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3"
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
               "%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1;}"
               : MMA_16(0), MMA_16(16)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix_descriptor(b16)), "r"(int(add)));
}

DEVICE void mma_e4m3(float (&d)[24], const u32 (&a)[4], u32 b16, bool add) {
  asm volatile("{.reg .pred add; setp.ne.b32 add, %29, 0;"
               " wgmma.mma_async.sync.aligned.m64n48k32.f32.e4m3.e4m3"
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23},"
               " {%24,%25,%26,%27}, %28, add, 1, 1;}"
               : MMA_16(0), MMA_4(16), MMA_4(20)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix_descriptor(b16)), "r"(int(add)));
}

DEVICE void mma_e4m3(float (&d)[16], const u32 (&a)[4], u32 b16, bool add) {
  asm volatile("{.reg .pred add; setp.ne.b32 add, %21, 0;"
               " wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3"
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19}, %20, add, 1, 1;}"
               : MMA_16(0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(matrix_descriptor(b16)), "r"(int(add)));
}

DEVICE void mma_bf16(float (&d)[64], u32 a16, u32 b16) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 " MMA_D ", %64, %65, 1, 1, 1, 0, 0;"
               : MMA_64
               : "l"(matrix_descriptor(a16)), "l"(matrix_descriptor(b16)));
}
