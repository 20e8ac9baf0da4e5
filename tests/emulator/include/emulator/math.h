// Device maths beyond <math.h>. The fast intrinsics are exact here, unlike on hardware.
#pragma once

#include <math.h>
#include <stdlib.h>

#include <bit>
#include <limits>
#include <type_traits>

namespace emulator {

// Device conversions saturate, where the CPU's are undefined.
template <class Integer>
Integer saturate(double whole) {
  using Limits = std::numeric_limits<Integer>;
  if (whole != whole) return sizeof(Integer) == 8 ? Integer(1ull << 63) : 0;
  if (whole <= double(Limits::min())) return Limits::min();
  return whole >= double(Limits::max()) ? Limits::max() : Integer(whole);
}

}  // namespace emulator

template <class A, class B, class T = decltype(A() + B())>
  requires std::is_arithmetic_v<T>
T min(A a, B b) {
  return T(b) < T(a) || a != a ? T(b) : T(a);
}

template <class A, class B, class T = decltype(A() + B())>
  requires std::is_arithmetic_v<T>
T max(A a, B b) {
  return T(b) > T(a) || a != a ? T(b) : T(a);
}

// glibc declares these names without exporting them.
#define __expf(x) expf(x)
#define __exp10f(x) exp10f(x)
#define __logf(x) logf(x)
#define __log2f(x) log2f(x)
#define __powf(x, y) powf(x, y)

// clang-format off
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __saturatef(float x) { return min(max(x, 0.0f), 1.0f); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fadd_rn(float x, float y) { return x + y; }
inline float __fsub_rn(float x, float y) { return x - y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __fdiv_rn(float x, float y) { return x / y; }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __drcp_rn(double x) { return 1 / x; }
inline double __dadd_rn(double x, double y) { return x + y; }
inline double __dsub_rn(double x, double y) { return x - y; }
inline double __dmul_rn(double x, double y) { return x * y; }
inline double __ddiv_rn(double x, double y) { return x / y; }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

inline int __float2int_rn(float x) { return emulator::saturate<int>(rint(x)); }
inline int __float2int_rd(float x) { return emulator::saturate<int>(floor(x)); }
inline int __float2int_ru(float x) { return emulator::saturate<int>(ceil(x)); }
inline int __float2int_rz(float x) { return emulator::saturate<int>(trunc(x)); }
inline int __double2int_rn(double x) { return emulator::saturate<int>(rint(x)); }
inline long long __float2ll_rn(float x) { return emulator::saturate<long long>(rint(x)); }
inline long long __double2ll_rn(double x) { return emulator::saturate<long long>(rint(x)); }

inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline long long __double_as_longlong(double x) { return std::bit_cast<long long>(x); }
inline double __longlong_as_double(long long x) { return std::bit_cast<double>(x); }

inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __clz(int x) { return std::countl_zero(unsigned(x)); }
inline int __clzll(long long x) { return std::countl_zero(static_cast<unsigned long long>(x)); }
inline unsigned __umulhi(unsigned x, unsigned y) { return static_cast<unsigned long long>(x) * y >> 32; }
// clang-format on

inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
  return static_cast<unsigned __int128>(x) * y >> 64;
}
