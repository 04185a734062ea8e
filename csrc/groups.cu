// Cutting groups into chunks, and summing each group's rows.
#include "floats.cuh"
#include "scan.cuh"

constexpr int THREADS = 1024;

// One block. Every later kernel takes its bounds from this one's results, so none can be misled by bad offsets.
__global__ __launch_bounds__(THREADS)
void plan_groups(const int* offs, int* starts, int* chunk_starts, Chunk* chunks, float* fill, int* tickets,
                 int groups, int rows, int max_chunks) {
  const auto start_of = [&](int group) { return group ? offs[group - 1] : 0; };
  bool bad = false;
  for (int group = threadIdx.x; group < groups; group += THREADS)
    bad |= offs[group] < start_of(group) || offs[group] > rows;
  bad = __syncthreads_or(bad);
  if (threadIdx.x == 0) starts[0] = chunk_starts[0] = *tickets = 0, *fill = bad ? not_a_number() : 0.0f;

  int used = 0;
  for (int first = 0; first < groups; first += THREADS) {
    const int group = first + threadIdx.x;
    const int end = running_sum(group < groups && !bad ? ceil_div(offs[group] - start_of(group), TILE) : 0, used);
    if (group < groups) starts[group + 1] = bad ? 0 : offs[group], chunk_starts[group + 1] = end;
  }
  __syncthreads();

  for (int index = threadIdx.x; index < max_chunks; index += THREADS) {
    Chunk chunk{};
    if (index < used) {
      chunk.group = last_at_most(chunk_starts, groups, index);
      chunk.first_row = starts[chunk.group] + (index - chunk_starts[chunk.group]) * TILE;
      chunk.rows = min(starts[chunk.group + 1] - chunk.first_row, TILE);
    }
    chunks[index] = chunk;
  }
}

// The grid is [groups, 64-column strips]. A block's 16 rows of threads take every 16th row, then add up in order.
template <class In>
__global__ __launch_bounds__(THREADS)
void group_sums(const In* x, i64 row_stride, i64 column_stride, const int* starts, const float* fill, float* out,
                int width) {
  __shared__ float partial[16][64];
  const int lane = threadIdx.x % 64, turn = threadIdx.x / 64, column = blockIdx.y * 64 + lane;
  const int end = column < width ? starts[blockIdx.x + 1] : 0;
  float sum = 0;
  _Pragma("unroll 8") for (int row = starts[blockIdx.x] + turn; row < end; row += 16)
    sum += to_float(x[row * row_stride + column * column_stride]);
  partial[turn][lane] = sum;
  __syncthreads();
  if (turn == 0 && column < width) {
    UNROLL for (int other = 1; other < 16; ++other) sum += partial[other][lane];
    out[i64(blockIdx.x) * width + column] = sum + *fill;
  }
}
