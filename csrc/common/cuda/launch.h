// The one way that kernels are launched: on torch's current stream, and checked.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <utility>

#include "common/portable.h"
#include "common/runtime.h"

namespace torchops::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kWholeWarp = 0xffffffff;

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that a later call is not blamed for it.
  throw std::runtime_error(std::string("CUDA error in torchops: ") + cudaGetErrorString(status));
}

inline cudaStream_t stream() {
  return static_cast<cudaStream_t>(current_stream());
}

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// A grid with at least one thread for each of `count` items.
inline Grid covering(int64_t count, int threads) {
  return {ceil_div(count, threads), threads};
}

// A grid that repeats `per_copy` blocks for each group or batch item.
struct RepeatedGrid {
  uint32_t per_copy;

  RepeatedGrid(int64_t count, int per_block) : per_copy(ceil_div(count, per_block)) {}

  Grid times(int64_t copies, int threads) const { return {copies * per_copy, threads}; }
  __device__ int64_t copy() const { return blockIdx.x / per_copy; }
  __device__ int64_t block() const { return blockIdx.x % per_copy; }
};

// Where a kernel's launch bounds name a small number of blocks, that is to keep ptxas from spilling
// registers to fit one more block than the kernel's needs allow.
template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Arguments&&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX) throw std::invalid_argument("the input is too large for CUDA");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream();
  check(cudaLaunchKernelEx(&config, kernel, std::forward<Arguments>(arguments)...));
}

__device__ inline int64_t global_thread() {
  return static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
}

template <class T>
void fill_bytes(T* target, int byte, int64_t count) {
  if (count > 0) check(cudaMemsetAsync(target, byte, count * sizeof(T), stream()));
}

template <class T>
void copy(const T* source, T* target, int64_t count) {
  check(cudaMemcpyAsync(target, source, count * sizeof(T), cudaMemcpyDeviceToDevice, stream()));
}

// Waits for the stream, so it cannot be captured in a graph.
template <class T>
T read_back(const T* source) {
  T value;
  check(cudaMemcpyAsync(&value, source, sizeof(T), cudaMemcpyDeviceToHost, stream()));
  check(cudaStreamSynchronize(stream()));
  return value;
}

}  // namespace torchops::cuda
