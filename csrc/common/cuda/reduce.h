// Sums over many threads, in float64 and in a fixed order.
#pragma once

#include "common/cuda/launch.h"

namespace torchops::cuda {

// Every thread of the block must call it, and gets the sum.
template <int Threads>
__device__ __forceinline__ double block_sum(double value) {
  __shared__ double warps[Threads / kWarpSize];
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_down_sync(kWholeWarp, value, distance);
  }
  if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  double total = 0;
  for (const double part : warps) {
    total += part;
  }
  __syncthreads();
  return total;
}

// totals[row] += the sum of that row of `values`, (rows, length).
template <class T>
void add_row_sums(const double* values, int64_t rows, int64_t length, T* totals);

}  // namespace torchops::cuda
