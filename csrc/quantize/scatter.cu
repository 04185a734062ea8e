// Rowwise operands of tokens that go to many experts. A token is quantized once, and its codes are written to each of
// its rows. The bits are those of quantize_tokens, which reads and quantizes the token again for each.
#include "common/patch.cuh"

constexpr int THREADS = 256, LANES = 8;  // so many lanes share 128 columns of a token

template <class In>
struct ScatterCodesArgs {
  const In* x;
  i64 row_stride;
  const int* places;
  u8 *codes, *token_scales;
  int tokens, top_k, rows, width, rceil;
};

// x: [tokens, width], in vectors. places: [tokens, top_k], each a row or negative. token_scales: [tokens, tiles].
template <class In>
__global__ __launch_bounds__(THREADS)
void scatter_codes(const __grid_constant__ ScatterCodesArgs<In> args) {
  const int tokens = args.tokens, top_k = args.top_k, width = args.width;
  const u32 tiles = ceil_div(width, TILE), index = blockIdx.x * (THREADS / LANES) + threadIdx.x / LANES;
  const u32 token = index / tiles, lane = threadIdx.x % LANES, column = index % tiles * TILE + 16 * lane;
  const auto row_of = [&](int i) { return token < tokens && i < top_k ? args.places[token * top_k + i] : -1; };

  Eight<In> values[2];
  const In* from = args.x + token * args.row_stride;
  UNROLL for (int i = 0; i < 2; ++i)
    values[i] = Eight<In>::load(from + column + 8 * i, token < tokens && column + 8 * i < width);
  int own_row = row_of(lane);
  uint2 own[2];
  const u8 scale = encode_row(values, args.rceil, own);
  if (token < tokens && lane == 0) args.token_scales[index] = scale;

  _Pragma("unroll 1") for (int first = 0; first < top_k; own_row = row_of((first += LANES) + lane)) {
    UNROLL for (int i = 0; i < LANES; ++i) {
      const u32 row = __shfl_sync(ALL_LANES, own_row, i, LANES);
      uint4* to = reinterpret_cast<uint4*>(args.codes + u64(row) * (tiles * TILE) + column);
      if (row < u32(args.rows)) __stcs(to, uint4{own[0].x, own[0].y, own[1].x, own[1].y});
    }
  }
}

struct GatherScalesArgs {
  const u8* token_scales;
  const int* gather;
  const Chunk* chunks;
  u32* scales;
  int tiles;
};

// A block lays out one chunk's scales. Scattering them instead would write sectors in part, which is slower.
__global__ __launch_bounds__(TILE)
void gather_scales(const __grid_constant__ GatherScalesArgs args) {
  const Chunk chunk = args.chunks[blockIdx.x];
  const int row = threadIdx.x / 4 + threadIdx.x % 4 * 32;
  const u8* from = args.token_scales + (row < chunk.rows ? i64(args.gather[chunk.first_row + row]) * args.tiles : 0);
  u32* to = args.scales + i64(blockIdx.x) * args.tiles * TILE + threadIdx.x;
  _Pragma("unroll 16") for (int tile = 0; tile < args.tiles; ++tile)
    to[tile * TILE] = row < chunk.rows ? __ldg(from + tile) * 0x01010101u : 0;
}
