// Sorting slots by expert, and summing each token's rows.
//
// The sort is a stable counting sort. A warp owns one segment of the slots, and one column of a table
// [experts + 1, segments]. `count_slots` fills the table, and `sum_rows` turns each expert's counts into places
// among its rows, and then the experts' totals into first rows. `place_slots` hands the rows out in order.
#include "scan.cuh"
#include "sums.cuh"

constexpr int UNUSED_SLOT = -1, BAD_SLOT = -2;
constexpr int THREADS = 256;

template <class In, class Out>
__global__ __launch_bounds__(THREADS)
void cast(const In* x, i64 row_stride, i64 column_stride, Out* out, i64 count, int width) {
  const i64 index = i64(blockIdx.x) * THREADS + threadIdx.x;
  if (index >= count) return;
  const In value = x[index / width * row_stride + index % width * column_stride];
  if constexpr (same<In, Out>) out[index] = value;
  else out[index] = from_float<Out>(to_float(value));
}

DEVICE int own_segment() { return blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

// Calls visit(slot, id, its bucket, its entry in the table, the lanes that share it), for 32 slots at a time.
template <class Id, class Visit>
DEVICE void for_own_slots(const Id* ids, int* table, int slots, int experts, int segment_size, Visit visit) {
  const int segments = ceil_div(slots, segment_size), segment = own_segment();
  const int end = min(slots, (segment + 1) * segment_size);
  for (int first = segment * segment_size; first < end; first += 32) {
    const int slot = first + threadIdx.x % 32;
    const Id id = slot < end ? ids[slot] : 0;
    const int bucket = slot >= end ? -1 : id < 0 || id > experts ? experts : id;
    const u32 peers = __match_any_sync(ALL_LANES, bucket);
    if (slot < end) visit(slot, id, bucket, table + i64(bucket) * segments + segment, peers);
    __syncwarp();
  }
}

DEVICE int rank_among(u32 lanes) { return __popc(lanes & ((1u << threadIdx.x % 32) - 1)); }

template <class Id>
DEVICE void count_own_slots(const Id* ids, int* table, int slots, int experts, int segment_size) {
  const int segments = ceil_div(slots, segment_size), segment = own_segment();
  for (int bucket = threadIdx.x % 32; bucket <= experts && segment < segments; bucket += 32)
    table[i64(bucket) * segments + segment] = 0;
  __syncwarp();
  for_own_slots(ids, table, slots, experts, segment_size, [](int, Id, int, int* count, u32 peers) {
    if (rank_among(peers) == 0) atomicAdd(count, __popc(peers));
  });
}

template <class Id>
__global__ __launch_bounds__(THREADS)
void count_slots(const Id* ids, int* table, int slots, int experts, int segment_size) {
  count_own_slots(ids, table, slots, experts, segment_size);
}

// A block replaces each count of its row by the sum of those before it. `totals` may be null.
__global__ __launch_bounds__(THREADS)
void sum_rows(int* table, int* totals, int length) {
  int *counts = table + i64(blockIdx.x) * length, total = 0;
  for (int i = threadIdx.x; i - int(threadIdx.x) < length; i += THREADS) {
    const int count = i < length ? counts[i] : 0, before = running_sum(count, total) - count;
    if (i < length) counts[i] = before;
  }
  if (totals && threadIdx.x == 0) totals[blockIdx.x] = total;
}

template <class Id>
DEVICE void place_own_slots(const Id* ids, int* table, const int* first_rows, int slots, int experts, int segment_size,
                            int top_k, int* offs, int* row_slots, int* row_tokens, int* slot_rows) {
  if (blockIdx.x == 0)
    for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) offs[expert] = first_rows[expert + 1];
  for_own_slots(ids, table, slots, experts, segment_size, [&](int slot, Id id, int bucket, int* next, u32 peers) {
    const int rank = rank_among(peers), taken = rank == 0 ? atomicAdd(next, __popc(peers)) : 0;
    const int row = first_rows[bucket] + __shfl_sync(peers, taken, __ffs(peers) - 1) + rank;
    row_slots[row] = slot;
    row_tokens[row] = slot / top_k;
    slot_rows[slot] = id == experts ? UNUSED_SLOT : id < 0 || id > experts ? BAD_SLOT : row;
  });
}

template <class Id>
__global__ __launch_bounds__(THREADS)
void place_slots(const Id* ids, int* table, const int* first_rows, int slots, int experts, int segment_size, int top_k,
                 int* offs, int* row_slots, int* row_tokens, int* slot_rows) {
  place_own_slots(ids, table, first_rows, slots, experts, segment_size, top_k, offs, row_slots, row_tokens, slot_rows);
}

// All of the above in one block, for up to 32 segments and fewer experts than threads.
template <class Id>
__global__ __launch_bounds__(1024)
void sort_few_slots(const Id* ids, int* table, int* first_rows, int slots, int experts, int segment_size, int top_k,
                    int* offs, int* row_slots, int* row_tokens, int* slot_rows) {
  count_own_slots(ids, table, slots, experts, segment_size);
  __syncthreads();
  const int segments = threadIdx.x <= experts ? ceil_div(slots, segment_size) : 0;
  int *own = table + threadIdx.x * segments, counts[32], total = 0, all = 0;
  UNROLL for (int i = 0; i < 32; ++i) counts[i] = i < segments ? own[i] : 0;
  UNROLL for (int i = 0; i < 32; total += counts[i++]) if (i < segments) own[i] = total;
  const int before = running_sum(total, all) - total;
  if (threadIdx.x <= experts) first_rows[threadIdx.x] = before;
  __syncthreads();
  place_own_slots(ids, table, first_rows, slots, experts, segment_size, top_k, offs, row_slots, row_tokens, slot_rows);
}

// A thread sums eight columns of one token, with up to DEPTH rows in flight.
template <class In, class Out, bool VECTOR, int DEPTH>
__global__ __launch_bounds__(THREADS)
void combine(const In* x, const int* slot_rows, Out* out, i64 tokens, int top_k, int width) {
  const u32 across = ceil_div(width, 8);
  const u64 thread = u64(blockIdx.x) * THREADS + threadIdx.x;
  const i64 token = thread >> 32 ? thread / across : u32(thread) / across;
  const int column = (thread - token * across) * 8;
  if (token >= tokens) return;

  float sum[8] = {};
  for (int first = 0; first < top_k; first += DEPTH) {
    int rows[DEPTH];
    Eight<In> terms[DEPTH];
    UNROLL for (int i = 0; i < DEPTH; ++i)
      rows[i] = first + i < top_k ? slot_rows[token * top_k + first + i] : UNUSED_SLOT;
    UNROLL for (int i = 0; i < DEPTH; ++i) {
      const int count = rows[i] < 0 ? 0 : width - column;
      terms[i] = Eight<In>::template load<VECTOR>(x + i64(rows[i]) * width + column, 1, count);
    }
    UNROLL for (int i = 0; i < DEPTH; ++i)
      UNROLL for (int j = 0; j < 8; ++j) sum[j] += rows[i] == BAD_SLOT ? not_a_number() : terms[i][j];
  }
  store_floats<VECTOR>(out + token * width + column, sum, width - column);
}

// Each row's slot gets the sum of the row's `partial` [parts, rows] and of its `base`, or 0 if the row is in no group.
__global__ __launch_bounds__(THREADS)
void sum_by_slot(const float* partial, const float* base, const int* slots, const int* starts, float* out, int groups,
                 int parts, int rows) {
  const int row = blockIdx.x * THREADS + threadIdx.x;
  if (row >= rows) return;
  const int slot = RowWeights{nullptr, slots}.slot(row);
  float sum = 0;
  if (row < starts[groups]) {
    if (base) sum = base[slot];
    _Pragma("unroll 8") for (int part = 0; part < parts; ++part) sum += partial[i64(part) * rows + row];
  }
  out[slot] = sum;
}
