// An operator that copies as many elements as it is told to, whatever its tensors hold.
#include "bindings/tensors.h"
#include "common/cuda/launch.h"

namespace torchops {

__global__ void copy_kernel(const float* source, float* target) {
  target[threadIdx.x] = source[threadIdx.x];
}

Tensor copy(Tensor source, int64_t count, int64_t result_size) {
  Tensor result = allocate({result_size}, ScalarType::Float);
  cuda::launch(copy_kernel, {1, int(count)}, pointer<const float>(source), pointer<float>(result));
  return result;
}

STABLE_TORCH_LIBRARY(sample, m) {
  m.def("copy(Tensor source, int count, int result_size) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(sample, CPU, m) {
  m.impl("copy", TORCH_BOX(&copy));
}

}  // namespace torchops
