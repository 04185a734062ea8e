// Reading a tile of Tokens (kernels/operands.py): floats or codes, in order or gathered.
#pragma once
#include "common/patch.cuh"

template <class In> struct Held { using Type = In; };
template <> struct Held<e4m3> { using Type = float; };

template <bool VECTOR>
DEVICE uint2 load_codes(const e4m3* from, i64 stride, int count) {
  if constexpr (VECTOR) return *reinterpret_cast<const uint2*>(from);
  u64 codes = 0;
  UNROLL for (int i = 0; i < 8; ++i) codes |= i < count ? u64(from[i * stride].bits) << 8 * i : 0;
  return {u32(codes), u32(codes >> 32)};
}

// values: [tokens, width]. Codes come with `scales`. With `gather`, row r is token gather[r].
template <class In>
struct Tokens {
  const In* values;
  const u8* scales;
  const int* gather;
};

// Zeros lie past the edges.
template <bool VECTOR, class In>
DEVICE void load_tokens(Patch<typename Held<In>::Type>& patch, Tokens<In> x, Strides strides, Chunk chunk, int tile,
                        int width) {
  const int column = tile * TILE + patch_column(), rows = column < width ? chunk.rows - patch_row() : 0;
  const int own = patch_row() + threadIdx.x % 8, row = chunk.first_row + own;
  const u32 own_token = x.gather && own < chunk.rows ? x.gather[row] : row;
  const u8* first = reinterpret_cast<const u8*>(x.values + column * (VECTOR ? 1 : strides.column));
  u64 pitch = strides.row * sizeof(In);
  asm("" : "+l"(pitch), "+l"(first));  // or each row's address is worked out in elements, and then in bytes
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 token = __shfl_sync(ALL_LANES, own_token, i, 8);
    const In* from = reinterpret_cast<const In*>(first + token * pitch);
    const int count = i >= rows ? 0 : VECTOR ? 8 : width - column;
    if constexpr (same<In, e4m3>) {
      const uint2 codes = count > 0 ? load_codes<VECTOR>(from, strides.column, count) : uint2{};
      patch[i] = dequantize<float>(codes, count > 0 ? x.scales[i64(token) * ceil_div(width, 32) + column / 32] : 0);
    } else {
      patch[i] = Eight<In>::template load<VECTOR>(from, strides.column, count);
    }
  }
}
