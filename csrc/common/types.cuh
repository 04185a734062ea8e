// Names that every kernel uses. NVRTC has no standard headers.
#pragma once

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

struct bf16 { u16 bits; };
struct fp16 { u16 bits; };
struct e4m3 { u8 bits; };
struct e2m1 { u8 pair; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

struct alignas(64) TensorMap { u8 opaque[128]; };

// An entry of Groups.chunks. kernels/operands.py describes it, and every other layout that the kernels read and write.
struct alignas(16) Chunk { int group, first_row, rows, unused; };

// A kernel takes one struct, whose fields kernels/cuda/runtime/arguments.py reads from the source and fills by name.
// A field is a pointer, a number, a TensorMap, or a struct of those. These three are as in kernels/operands.py.
struct Operand { u8 *codes, *scales; };

struct Groups {
  int *starts, *chunk_starts;
  Chunk* chunks;
  float* fill;
  u32* tickets;
  int num_groups;
};

// Either pointer may be null.
struct RowWeights {
  const float* values;
  const int* slots;

  DEVICE int slot(int row) const { return slots ? slots[row] : row; }
  DEVICE float operator[](int row) const { return values ? values[slot(row)] : 1.0f; }
};

struct Strides {
  i64 row, column;

  DEVICE i64 at(i64 i, i64 j) const { return i * row + j * column; }
};

struct BatchStrides {
  i64 batch, row, column;

  DEVICE i64 at(i64 b, i64 i, i64 j) const { return b * batch + i * row + j * column; }
};

constexpr int TILE = 128;
constexpr int TILE_SCALES = 512;
constexpr u32 ALL_LANES = 0xFFFFFFFF;

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// For a value that a whole warp agrees on. Knowing that, the compiler keeps it and what follows from it in uniform
// registers, and leaves the others free.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

// Where the four scales of a tile's row begin, in the blocked layout.
DEVICE int scale_offset(int row) { return row % 32 * 16 + row / 32 * 4; }

// The last i below `count` with starts[i] <= x.
DEVICE int last_at_most(const int* starts, int count, int x) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (starts[middle] <= x) low = middle;
    else high = middle;
  }
  return low;
}
