// Rowwise operands of tokens that go to many experts. A token is quantized once, and its codes are written to each of
// its rows. The bits are those of quantize_tokens, which reads and quantizes the token again for each.
#include "patch.cuh"

constexpr int THREADS = 256, LANES = 8;  // so many lanes share 128 columns of a token

// x: [tokens, width], in vectors. places: [tokens, top_k], each a row or negative. token_scales: [tokens, tiles].
template <class In>
__global__ __launch_bounds__(THREADS)
void scatter_codes(const In* x, i64 row_stride, const int* places, u8* codes, u8* token_scales, int tokens, int top_k,
                   int rows, int width, int rceil) {
  const u32 tiles = ceil_div(width, TILE), index = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const u32 token = index / tiles, lane = threadIdx.x % LANES, column = index % tiles * TILE + 16 * lane;
  const auto row_of = [&](int choice) { return token < tokens && choice < top_k ? places[token * top_k + choice] : -1; };

  Eight<In> values[2];
  UNROLL for (int i = 0; i < 2; ++i)
    values[i] = Eight<In>::load(x + token * row_stride + column + 8 * i, token < tokens && column + 8 * i < width);
  int own_row = row_of(lane);
  uint2 own[2];
  const u8 scale = encode_row(values, rceil, own);
  if (token < tokens && lane == 0) token_scales[index] = scale;

  _Pragma("unroll 1") for (int first = 0; first < top_k; own_row = row_of((first += LANES) + lane)) {
    UNROLL for (int i = 0; i < LANES; ++i) {
      const u32 row = __shfl_sync(ALL_LANES, own_row, i, LANES);
      uint4* to = reinterpret_cast<uint4*>(codes + u64(row) * (tiles * TILE) + column);
      if (row < u32(rows)) __stcs(to, uint4{own[0].x, own[0].y, own[1].x, own[1].y});
    }
  }
}

// A block lays out one chunk's scales. Scattering them instead would write sectors in part, which is slower.
__global__ __launch_bounds__(TILE)
void gather_scales(const u8* token_scales, const int* gather, const Chunk* chunks, u32* scales, int tiles) {
  const Chunk chunk = chunks[blockIdx.x];
  const int row = threadIdx.x / 4 + threadIdx.x % 4 * 32;
  const u8* from = token_scales + (row < chunk.rows ? i64(gather[chunk.first_row + row]) * tiles : 0);
  u32* to = scales + i64(blockIdx.x) * tiles * TILE + threadIdx.x;
  _Pragma("unroll 16") for (int tile = 0; tile < tiles; ++tile)
    to[tile * TILE] = row < chunk.rows ? __ldg(from + tile) * 0x01010101u : 0;
}
