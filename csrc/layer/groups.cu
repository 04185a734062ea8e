// Cutting groups into chunks, and summing each group's rows.
#include "common/floats.cuh"
#include "common/scan.cuh"

constexpr int THREADS = 1024;

struct PlanGroupsArgs {
  const int* offs;
  Groups out;
  int rows, max_chunks;
};

// One block. Every later kernel takes its bounds from this one's results, so none can be misled by bad offsets.
__global__ __launch_bounds__(THREADS)
void plan_groups(const __grid_constant__ PlanGroupsArgs args) {
  const int *offs = args.offs, groups = args.out.num_groups;
  int *starts = args.out.starts, *chunk_starts = args.out.chunk_starts;
  const auto start_of = [&](int group) { return group ? offs[group - 1] : 0; };
  bool bad = false;
  for (int group = threadIdx.x; group < groups; group += THREADS)
    bad |= offs[group] < start_of(group) || offs[group] > args.rows;
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0)
    starts[0] = chunk_starts[0] = *args.out.tickets = 0, *args.out.fill = bad ? not_a_number() : 0.0f;

  int used = 0;
  for (int first = 0; first < groups; first += THREADS) {
    const int group = first + threadIdx.x;
    const int end = running_sum(group < groups && !bad ? ceil_div(offs[group] - start_of(group), TILE) : 0, used);
    if (group < groups) starts[group + 1] = bad ? 0 : offs[group], chunk_starts[group + 1] = end;
  }
  __syncthreads();

  for (int index = threadIdx.x; index < args.max_chunks; index += THREADS) {
    Chunk chunk{};
    if (index < used) {
      chunk.group = last_at_most(chunk_starts, groups, index);
      chunk.first_row = starts[chunk.group] + (index - chunk_starts[chunk.group]) * TILE;
      chunk.rows = min(starts[chunk.group + 1] - chunk.first_row, TILE);
    }
    args.out.chunks[index] = chunk;
  }
}

template <class In>
struct GroupSumsArgs {
  const In* x;
  Strides strides;
  Groups groups;
  float* out;
  int width;
};

// The grid is [groups, 64-column strips]. A block's 16 rows of threads take every 16th row, then add up in order.
template <class In>
__global__ __launch_bounds__(THREADS)
void group_sums(const __grid_constant__ GroupSumsArgs<In> args) {
  __shared__ float partial[16][64];
  const int lane = threadIdx.x % 64, turn = threadIdx.x / 64, column = blockIdx.y * 64 + lane;
  const int end = column < args.width ? args.groups.starts[blockIdx.x + 1] : 0;
  float sum = 0;
  _Pragma("unroll 8") for (int row = args.groups.starts[blockIdx.x] + turn; row < end; row += 16)
    sum += to_float(args.x[args.strides.at(row, column)]);
  partial[turn][lane] = sum;
  __syncthreads();
  if (turn == 0 && column < args.width) {
    UNROLL for (int other = 1; other < 16; ++other) sum += partial[other][lane];
    args.out[i64(blockIdx.x) * args.width + column] = sum + *args.groups.fill;
  }
}
