// Threads move table rows in pieces of 16 bytes, neighbouring threads taking neighbouring pieces.
#pragma once

#include "common/cuda/launch.h"
#include "lattice/kernels.h"

namespace torchops::lattice {

using cuda::RepeatedGrid;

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

}  // namespace torchops::lattice
