// A fourth warpgroup, which applies SwiGLU to each staged tile of the GEMM, and quantizes it rowwise.
//
// A tile's first half is 128 columns of the gate, and its second the same columns of up. The results are the bits that
// layer/activate.cu gives, without reading h back from memory.
#pragma once
#include "common/activation.cuh"
#include "common/patch.cuh"
#include "gemm/ring.cuh"

constexpr int ACTIVATING_WARPS = 4;
constexpr int FEWER_MATH_REGISTERS = 216;  // the other two warpgroups are slow with fewer than OTHER_REGISTERS

static_assert(2 * FEWER_MATH_REGISTERS + 2 * OTHER_REGISTERS <= 65536 / 128, "or a warpgroup waits for ever");

template <class T>
struct Activator {
  RowWeights weights;
  Operand out;
  int width, rceil;
  Staging staging;
  u32 parities = 0;

  // Sixteen lanes share a row, and take sixteen rows in turn. Lane l keeps the weight and the scale of turn l % 16,
  // which puts the threads' scales in the order of the blocked layout.
  static DEVICE u32 row_of(u32 turn) { return turn % 4 * 32 + threadIdx.x % TILE / 16 * 4 + turn / 4; }

  static DEVICE Eight<T> read(u32 address) {
    const uint4 v = load_shared_vector(address);
    return {v.x, v.y, v.z, v.w};
  }

  // Returns the scale's byte.
  DEVICE u32 encode(u32 address, float weight, uint2 (&codes)[1]) const {
    const Eight<T> gate = read(address), up = read(address + 2 * PIECE_BYTES);
    const Activation<Function::SILU, Gating::HALVES, false> activation{};
    float v[8];
    UNROLL for (int j = 0; j < 8; ++j) v[j] = activation(gate[j], up[j], weight, 0.0f).result;
    const Eight<T> result[] = {Eight<T>::of(v)};
    return encode_row(result, rceil, codes);
  }

  DEVICE void take(const Tile& tile) {
    if (tile.rows <= 0) return;
    const u32 own = threadIdx.x % 16;
    const float own_weight = row_of(own) < tile.rows ? weights[tile.row + row_of(own)] : 0.0f;
    u8* corner = out.codes + u64(tile.row) * u32(width) + (u32(tile.column) / 2 + 8 * own);
    u32 own_byte = 0;
    _Pragma("unroll 1") for (int warpgroup = 0; warpgroup * PIECE_ROWS < tile.rows; parities ^= 1 << warpgroup++) {
      barrier_wait(staging.staged(warpgroup), parities >> warpgroup & 1);
      _Pragma("unroll 1") for (u32 i = 0; i < 8; ++i) {
        const u32 turn = 2 * warpgroup + i % 2 + i / 2 * 4, row = row_of(turn);
        uint2 eight[1];
        const u32 byte = encode(staging.piece(warpgroup, own / 8) + swizzled(row % PIECE_ROWS, own % 8),
                                __shfl_sync(ALL_LANES, own_weight, turn, 16), eight);
        if (row < tile.rows) {
          __stcs(reinterpret_cast<uint2*>(corner + row * width), eight[0]);
          if (turn == own) own_byte = byte;
        }
      }
      barrier_arrive_once(staging.sent(warpgroup));
    }
    const u32 index = tile.row_tile * (u32(width) / TILE) + u32(tile.column) / (2 * TILE);
    reinterpret_cast<u32*>(out.scales + u64(index) * TILE_SCALES)[threadIdx.x % TILE] = own_byte * 0x01010101;
  }
};
