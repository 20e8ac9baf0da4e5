#pragma once

#include <cuda_runtime.h>

namespace torchops::cuda {

extern __shared__ __align__(16) unsigned char dynamic_shared_bytes[];

// The block's `Grid::shared_bytes` of shared memory, aligned to 16 bytes.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

}  // namespace torchops::cuda
