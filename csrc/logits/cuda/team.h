// A team is the threads that share a row. Its reductions combine in a fixed order, so they repeat
// bit for bit, and hand the result to every member. All threads of a block must call them.
#pragma once

#include "common/cuda/launch.h"
#include "logits/loss.h"

namespace torchops::logits {

constexpr int kMaxThreads = 1024;

// float64 needs more registers than the largest block leaves a thread, and so may a second operand.
// Kernels also name one block to a multiprocessor in their launch bounds, or ptxas spills registers
// to fit two.
__host__ __device__ constexpr int max_threads(int element_bytes, bool has_second = false) {
  return element_bytes == 8 || has_second ? kMaxThreads / 2 : kMaxThreads;
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return larger(a, b);
  }
};

struct Min {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a < b ? a : b;
  }
};

template <class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, int lanes, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < cuda::kWarpSize; distance *= 2) {
    if (distance < lanes) {
      value = combine(value, __shfl_xor_sync(cuda::kWholeWarp, value, distance));
    }
  }
  return value;
}

// Over `team` consecutive threads: a power of two up to a warp, or else the whole block.
template <class T, class Combine>
__device__ __forceinline__ T reduce_neighbours(T value, int team, Combine combine) {
  value = reduce_lanes(value, team, combine);
  if (team <= cuda::kWarpSize) return value;
  __shared__ T of_warp[kMaxThreads / cuda::kWarpSize];
  const int warps = team / cuda::kWarpSize;
  __syncthreads();  // An earlier reduction may still be reading.
  if (threadIdx.x % cuda::kWarpSize == 0) of_warp[threadIdx.x / cuda::kWarpSize] = value;
  __syncthreads();
  return reduce_lanes(of_warp[threadIdx.x & (warps - 1)], warps, combine);
}

// Over the threads that lie `stride` apart, a power of two. `scratch` has a number for each thread.
template <class T, class Combine>
__device__ __forceinline__ T reduce_strided(T value, int stride, T* scratch, Combine combine) {
  if (stride == static_cast<int>(blockDim.x)) return value;
  __syncthreads();  // An earlier reduction may still be reading.
  scratch[threadIdx.x] = value;
  __syncthreads();
  const int first = threadIdx.x & (stride - 1);
  value = scratch[first];
#pragma unroll 1
  for (unsigned member = first + stride; member < blockDim.x; member += stride) {
    value = combine(value, scratch[member]);
  }
  return value;
}

}  // namespace torchops::logits
