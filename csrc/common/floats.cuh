// Reading and writing bf16, fp16, fp32 and MXFP8 values, one or eight at a time.
#pragma once
#include "common/ptx.cuh"

DEVICE float not_a_number() { return __uint_as_float(0x7FFFFFFF); }

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float to_float(fp16 x) { return fp16_to_float(x.bits); }

template <class T>
DEVICE u32 pack(float low, float high) {
  return same<T, bf16> ? pack_bf16(low, high) : pack_fp16(low, high);
}

template <class T>
DEVICE T from_float(float x) {
  if constexpr (same<T, float>) return x;
  else return T{u16(pack<T>(x, 0))};
}

// An e8m0 byte. 0 is a subnormal in fp32, and 255 shifts to Inf, which the product with zero turns into NaN.
DEVICE float scale_value(u32 byte) {
  const float value = __uint_as_float(max(byte << 23, 1u << 22));
  return fmaf(value, 0.0f, value);
}

// Eight consecutive values, packed as in memory. Index them only with constants, or they leave the registers.
template <class T>
struct Eight {
  static constexpr int WORDS = 2 * sizeof(T);
  u32 words[WORDS];

  DEVICE float operator[](int i) const {
    if constexpr (same<T, float>) return __uint_as_float(words[i]);
    else if constexpr (same<T, bf16>) return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
    else return fp16_to_float(words[i / 2] >> i % 2 * 16);
  }

  static DEVICE Eight of(const float (&values)[8]) {
    Eight x;
    UNROLL for (int i = 0; i < WORDS; ++i) {
      if constexpr (same<T, float>) x.words[i] = __float_as_uint(values[i]);
      else x.words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
    }
    return x;
  }

  // From an address aligned to 16 bytes. Zeros if not `wanted`.
  static DEVICE Eight load(const T* from, bool wanted) {
    Eight x;
    UNROLL for (int i = 0; i < WORDS; i += 4) {
      const uint4 v = load_vector(reinterpret_cast<const u32*>(from) + i, wanted);
      x.words[i] = v.x, x.words[i + 1] = v.y, x.words[i + 2] = v.z, x.words[i + 3] = v.w;
    }
    return x;
  }

  // The first `count` values and then zeros. VECTOR promises alignment, a stride of 1 and a count that 8 divides.
  template <bool VECTOR>
  static DEVICE Eight load(const T* from, i64 stride, int count) {
    if constexpr (VECTOR) return load(from, count > 0);
    float values[8];
    UNROLL for (int i = 0; i < 8; ++i) values[i] = i < count ? to_float(from[i * stride]) : 0.0f;
    return of(values);
  }

  DEVICE void store(T* to) const {
    UNROLL for (int i = 0; i < WORDS; i += 4)
      reinterpret_cast<uint4*>(to)[i / 4] = uint4{words[i], words[i + 1], words[i + 2], words[i + 3]};
  }
};

// The first `count` of the values. VECTOR promises alignment, and that all eight are wanted.
template <bool VECTOR, class T>
DEVICE void store_floats(T* to, const float (&values)[8], int count) {
  if constexpr (VECTOR) Eight<T>::of(values).store(to);
  else UNROLL for (int j = 0; j < 8; ++j) if (j < count) to[j] = from_float<T>(values[j]);
}

template <class T>
DEVICE Eight<T> dequantize(uint2 codes, u32 scale_byte) {
  const float scale = scale_value(scale_byte);
  float values[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    const u32 pair = e4m3_to_fp16_pair((i < 4 ? codes.x : codes.y) >> i % 4 * 8);
    values[i] = fp16_to_float(pair) * scale;
    values[i + 1] = fp16_to_float(pair >> 16) * scale;
  }
  return Eight<T>::of(values);
}
