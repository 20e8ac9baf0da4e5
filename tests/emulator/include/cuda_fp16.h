// Stands in for CUDA's header of this name: conversions only, as kernels compute in float.
#pragma once

#include <cuda_runtime.h>

struct __half {
  unsigned short bits;
};

struct alignas(4) __half2 {
  __half x, y;
};

using half = __half;
using half2 = __half2;

inline float __half2float(__half value) {
  const int exponent = value.bits >> 10 & 0x1f;
  const unsigned mantissa = value.bits & 0x3ff;
  const unsigned widened = (exponent == 0x1f ? 0xff : exponent + 112) << 23 | mantissa << 13;
  const float magnitude = exponent == 0 ? mantissa * 0x1p-24f : __uint_as_float(widened);
  return value.bits & 0x8000 ? -magnitude : magnitude;
}

inline __half __float2half_rn(float value) {
  if (value != value) return {0x7fff};
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  const unsigned magnitude = __float_as_uint(fabsf(value));
  unsigned rounded = 0x7c00;
  if (fabsf(value) < 0x1p-14f) {
    rounded = lrintf(fabsf(value) * 0x1p24f);
  } else if (fabsf(value) < 0x1p16f) {
    rounded = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
  return {static_cast<unsigned short>(sign | rounded)};
}

inline __half2 __floats2half2_rn(float x, float y) {
  return {__float2half_rn(x), __float2half_rn(y)};
}

// clang-format off
inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline unsigned short __half_as_ushort(__half value) { return value.bits; }
inline __half __float2half(float value) { return __float2half_rn(value); }
inline __half2 __float22half2_rn(float2 pair) { return __floats2half2_rn(pair.x, pair.y); }
inline __half2 __halves2half2(__half x, __half y) { return {x, y}; }
inline float __low2float(__half2 pair) { return __half2float(pair.x); }
inline float __high2float(__half2 pair) { return __half2float(pair.y); }
inline float2 __half22float2(__half2 pair) { return {__low2float(pair), __high2float(pair)}; }
// clang-format on
