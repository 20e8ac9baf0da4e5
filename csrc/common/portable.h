// What lets one piece of maths compile for the CPU and for CUDA.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define TORCHOPS_INLINE __host__ __device__ __forceinline__
#else
#define TORCHOPS_INLINE inline __attribute__((always_inline))
#endif

namespace torchops {

template <class To, class From>
TORCHOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

TORCHOPS_INLINE constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

TORCHOPS_INLINE constexpr int64_t round_up(int64_t value, int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The smallest n with 2^n >= value.
constexpr int ceil_log2(uint64_t value) {
  return value <= 1 ? 0 : 64 - __builtin_clzll(value - 1);
}

}  // namespace torchops
