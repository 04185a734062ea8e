// Sorting slots by expert, and summing each token's rows.
//
// The sort is a stable counting sort. A warp owns one segment of the slots, and one column of a table
// [experts + 1, segments]. `count_slots` fills the table, and `sum_rows` turns each expert's counts into places
// among its rows, and then the experts' totals into first rows. `place_slots` hands the rows out in order.
#include "common/floats.cuh"
#include "common/scan.cuh"

constexpr int UNUSED_SLOT = -1, BAD_SLOT = -2;
constexpr int THREADS = 256;

struct Routing { int *offs, *slots, *tokens, *rows; };  // as in kernels/operands.py

template <class Id>
struct SortArgs {
  const Id* ids;
  int *table, *first_rows;
  Routing out;
  int slots, experts, segments, segment_size, top_k;  // the segments may have room for more slots
};

DEVICE int own_segment() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

// Calls visit(slot, id, its bucket, its entry in the table, the lanes that share it), for 32 slots at a time.
template <class Id, class Visit>
DEVICE void for_own_slots(const SortArgs<Id>& args, Visit visit) {
  const int segments = args.segments, segment = own_segment();
  const int end = min(args.slots, (segment + 1) * args.segment_size);
  for (int first = segment * args.segment_size; first < end; first += 32) {
    const int slot = first + threadIdx.x % 32;
    const Id id = slot < end ? args.ids[slot] : 0;
    const int bucket = slot >= end ? -1 : id < 0 || id > args.experts ? args.experts : id;
    const u32 peers = __match_any_sync(ALL_LANES, bucket);
    if (slot < end) visit(slot, id, bucket, args.table + i64(bucket) * segments + segment, peers);
    __syncwarp();
  }
}

DEVICE int rank_among(u32 lanes) { return __popc(lanes & ((1u << threadIdx.x % 32) - 1)); }

template <class Id>
DEVICE void count_own_slots(const SortArgs<Id>& args) {
  const int segments = args.segments, segment = own_segment();
  for (int bucket = threadIdx.x % 32; bucket <= args.experts && segment < segments; bucket += 32)
    args.table[i64(bucket) * segments + segment] = 0;
  __syncwarp();
  for_own_slots(args, [](int, Id, int, int* count, u32 peers) {
    if (rank_among(peers) == 0) atomicAdd(count, __popc(peers));
  });
}

template <class Id>
__global__ __launch_bounds__(THREADS)
void count_slots(const __grid_constant__ SortArgs<Id> args) {
  count_own_slots(args);
}

struct SumRowsArgs {
  int *table, *totals;
  int length;
};

// A block replaces each count of its row by the sum of those before it. `totals` may be null.
__global__ __launch_bounds__(THREADS)
void sum_rows(const __grid_constant__ SumRowsArgs args) {
  int *counts = args.table + i64(blockIdx.x) * args.length, total = 0;
  for (int i = threadIdx.x; i - int(threadIdx.x) < args.length; i += THREADS) {
    const int count = i < args.length ? counts[i] : 0, before = running_sum(count, total) - count;
    if (i < args.length) counts[i] = before;
  }
  if (args.totals && threadIdx.x == 0) args.totals[blockIdx.x] = total;
}

template <class Id>
DEVICE void place_own_slots(const SortArgs<Id>& args) {
  const int *first_rows = args.first_rows, experts = args.experts;
  if (blockIdx.x == 0)
    for (int i = threadIdx.x; i < experts; i += blockDim.x) args.out.offs[i] = first_rows[i + 1];
  for_own_slots(args, [&](int slot, Id id, int bucket, int* next, u32 peers) {
    const int rank = rank_among(peers), taken = rank == 0 ? atomicAdd(next, __popc(peers)) : 0;
    const int row = first_rows[bucket] + __shfl_sync(peers, taken, __ffs(peers) - 1) + rank;
    args.out.slots[row] = slot;
    args.out.tokens[row] = slot / args.top_k;
    args.out.rows[slot] = id == experts ? UNUSED_SLOT : id < 0 || id > experts ? BAD_SLOT : row;
  });
}

template <class Id>
__global__ __launch_bounds__(THREADS)
void place_slots(const __grid_constant__ SortArgs<Id> args) {
  place_own_slots(args);
}

// All of the above in one block, for up to 32 segments and fewer experts than threads.
template <class Id>
__global__ __launch_bounds__(1024)
void sort_few_slots(const __grid_constant__ SortArgs<Id> args) {
  count_own_slots(args);
  __syncthreads();
  const int segments = threadIdx.x <= args.experts ? args.segments : 0;
  int *own = args.table + threadIdx.x * segments, counts[32], total = 0, all = 0;
  UNROLL for (int i = 0; i < 32; ++i) counts[i] = i < segments ? own[i] : 0;
  UNROLL for (int i = 0; i < 32; total += counts[i++]) if (i < segments) own[i] = total;
  const int before = running_sum(total, all) - total;
  if (threadIdx.x <= args.experts) args.first_rows[threadIdx.x] = before;
  __syncthreads();
  place_own_slots(args);
}

template <class In, class Out>
struct CombineArgs {
  const In* x;
  const int* slot_rows;
  Out* out;
  i64 tokens;
  int top_k, width;
};

// A thread sums eight columns of one token, with up to DEPTH rows in flight.
template <class In, class Out, bool VECTOR, int DEPTH>
__global__ __launch_bounds__(THREADS)
void combine(const __grid_constant__ CombineArgs<In, Out> args) {
  const u32 across = ceil_div(args.width, 8);
  const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 token = thread >> 32 ? thread / across : u32(thread) / across;
  const int column = (thread - token * across) * 8;
  if (token >= args.tokens) return;

  float sum[8] = {};
  for (int first = 0; first < args.top_k; first += DEPTH) {
    int rows[DEPTH];
    Eight<In> terms[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; ++i)
      rows[i] = first + i < args.top_k ? args.slot_rows[token * args.top_k + first + i] : UNUSED_SLOT;
    UNROLL for (int i = 0; i < DEPTH; ++i) {
      const int count = rows[i] < 0 ? 0 : args.width - column;
      terms[i] = Eight<In>::template load<VECTOR>(args.x + i64(rows[i]) * args.width + column, 1, count);
    }
    UNROLL for (int i = 0; i < DEPTH; ++i)
      UNROLL for (int j = 0; j < 8; ++j) sum[j] += rows[i] == BAD_SLOT ? not_a_number() : terms[i][j];
  }
  store_floats<VECTOR>(args.out + token * args.width + column, sum, args.width - column);
}

struct SumBySlotArgs {
  const float *partial, *base;
  const int* slots;
  Groups groups;
  float* out;
  int parts, rows, count;  // of the slots, which may be more than the rows
};

// Each row's slot gets the sum of the row's `partial` [parts, rows] and of its `base`, or 0 if the row is in no group.
__global__ __launch_bounds__(THREADS)
void sum_by_slot(const __grid_constant__ SumBySlotArgs args) {
  const int row = blockIdx.x * THREADS + threadIdx.x;
  if (row >= args.count) return;
  const int slot = RowWeights{nullptr, args.slots}.slot(row);
  float sum = 0;
  if (row < args.groups.starts[args.groups.num_groups]) {
    if (args.base) sum = args.base[slot];
    _Pragma("unroll 8") for (int part = 0; part < args.parts; ++part) sum += args.partial[i64(part) * args.rows + row];
  }
  args.out[slot] = sum;
}

template <class In, class Out>
struct CastWeightsArgs {
  const In* x;
  Out* out;
  int count;
};

template <class In, class Out>
__global__ __launch_bounds__(THREADS)
void cast_weights(const __grid_constant__ CastWeightsArgs<In, Out> args) {
  const int slot = blockIdx.x * THREADS + threadIdx.x;
  if (slot < args.count) args.out[slot] = from_float<Out>(to_float(args.x[slot]));
}
