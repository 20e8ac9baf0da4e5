// Threads move table rows in pieces of 16 bytes, neighbouring threads taking neighbouring pieces.
#pragma once

#include "common/cuda/launch.h"
#include "lattice/kernels.h"

namespace torchops::lattice {

template <class T>
struct alignas(16) Piece {
  static constexpr int kLength = 16 / sizeof(T);

  T values[kLength];

  __device__ void add(const Piece other, T weight = 1) {
#pragma unroll
    for (int index = 0; index < kLength; ++index) {
      values[index] += weight * other.values[index];
    }
  }
};

template <class T, int Width>
constexpr int kPieces = Width / Piece<T>::kLength;

template <class T>
Piece<T>* as_pieces(T* values) {
  return reinterpret_cast<Piece<T>*>(values);
}

template <class T>
const Piece<T>* as_pieces(const T* values) {
  return reinterpret_cast<const Piece<T>*>(values);
}

// A grid that repeats `per_copy` blocks for each group or batch item.
struct RepeatedGrid {
  uint32_t per_copy;

  RepeatedGrid(int64_t count, int per_block) : per_copy(ceil_div(count, per_block)) {}

  cuda::Grid times(int64_t copies, int threads) const { return {copies * per_copy, threads}; }
  __device__ int64_t copy() const { return blockIdx.x / per_copy; }
  __device__ int64_t block() const { return blockIdx.x % per_copy; }
};

}  // namespace torchops::lattice
