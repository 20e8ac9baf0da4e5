// A few classes of one row, as a thread moves them between memory and its registers.
#pragma once

#include "common/cuda/half.h"
#include "common/cuda/launch.h"

namespace torchops::logits {

constexpr int kPackBytes = 16;  // The widest load.

template <class Stored>
constexpr int kPackWidth = kPackBytes / sizeof(Stored);

// The type of an operand that is not there. Loading it does nothing.
struct Absent {};

template <class Stored>
constexpr bool kIsPresent = !std::is_same_v<std::remove_const_t<Stored>, Absent>;

template <class Stored>
constexpr int kBytesOf = kIsPresent<Stored> ? sizeof(Stored) : 0;

template <class T, int N>
struct Values {
  T at[N];
};

// N neighbours in memory. 16-bit numbers are kept and converted in pairs.
template <class Stored, int N>
struct alignas(kPackBytes) Pack {
  static constexpr bool kInPairs = sizeof(Stored) == 2;
  std::conditional_t<kInPairs, uint32_t, Stored> words[kInPairs ? N / 2 : N];

  __device__ __forceinline__ Values<Compute<Stored>, N> unpack() const {
    Values<Compute<Stored>, N> values;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (std::is_same_v<Stored, BFloat16>) {
        values.at[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
      } else if constexpr (std::is_same_v<Stored, Float16>) {
        values.at[i] = cuda::widen(Float16{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)});
      } else {
        values.at[i] = words[i];
      }
    }
    return values;
  }

  __device__ __forceinline__ explicit Pack(const Values<Compute<Stored>, N>& values) {
#pragma unroll
    for (int i = 0; i < (kInPairs ? N / 2 : N); ++i) {
      if constexpr (std::is_same_v<Stored, BFloat16>) {
        words[i] =
            bit_cast<uint32_t>(__floats2bfloat162_rn(values.at[2 * i], values.at[2 * i + 1]));
      } else if constexpr (std::is_same_v<Stored, Float16>) {
        words[i] = bit_cast<uint32_t>(__floats2half2_rn(values.at[2 * i], values.at[2 * i + 1]));
      } else {
        words[i] = values.at[i];
      }
    }
  }

  Pack() = default;
};

template <int N>
struct Pack<Absent, N> {
  __device__ __forceinline__ Absent unpack() const { return {}; }
};

template <int N, class Stored>
__device__ __forceinline__ Pack<Stored, N> load_pack(const Stored* source, int offset) {
  if constexpr (kIsPresent<Stored>) {
    return *reinterpret_cast<const Pack<Stored, N>*>(source + offset);
  } else {
    return {};
  }
}

// Copies 16 bytes from global to shared memory, without waiting and without passing registers.
__device__ __forceinline__ void start_copy(void* target, const void* source) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(target));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
#else
  *static_cast<uint4*>(target) = *static_cast<const uint4*>(source);
#endif
}

__device__ __forceinline__ void finish_copies() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// N numbers that lie a stride apart in memory.
template <class Stored, int N>
struct Spread {
  Stored at[N];

  template <class Index>
  __device__ __forceinline__ void load(const Stored* source, int first, Index stride) {
    if constexpr (kIsPresent<Stored>) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        at[i] = source[(first + i) * stride];
      }
    }
  }

  __device__ __forceinline__ auto unpack() const {
    if constexpr (kIsPresent<Stored>) {
      Values<Compute<Stored>, N> values;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        values.at[i] = cuda::widen(at[i]);
      }
      return values;
    } else {
      return Absent{};
    }
  }
};

// Replaces each value by `change(value, index)`.
template <class T, int N, class Change>
__device__ __forceinline__ void update(Values<T, N>& values, Change change) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values.at[i] = change(values.at[i], i);
  }
}

// Calls `body(value, index)` for each value.
template <class T, int N, class Body>
__device__ __forceinline__ void for_each(const Values<T, N>& values, Body body) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    body(values.at[i], i);
  }
}

}  // namespace torchops::logits
