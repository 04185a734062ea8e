// The tensor cores' product for one warp.
#pragma once
#include "types.cuh"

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
