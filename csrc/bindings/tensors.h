// Helpers shared by the bindings, which are compiled once into each library.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <stdexcept>
#include <vector>

#include "bindings/arguments.h"
#include "common/dtype.h"

// Opens a block of `m.impl(...)` calls for the device that this library serves.
#ifdef USE_CUDA
#define TORCHOPS_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(torchops, CUDA, m)
#else
#define TORCHOPS_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(torchops, CPU, m)
#endif

namespace torchops {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::vector<int64_t>;

// Guards memory safety where an operator is called directly; the wrappers explain mistakes first.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Makes a tensor's device the one that memory comes from and kernels run on. Every operator
// opens with one.
class OnDeviceOf {
 public:
  explicit OnDeviceOf([[maybe_unused]] const Tensor& tensor) {
#ifdef USE_CUDA
    guard_.emplace(tensor.get_device_index());
#endif
  }

 private:
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
};

// An uninitialised tensor on the operator's device.
Tensor allocate(const Shape& sizes, const Shape& strides, ScalarType type);
Tensor allocate(const Shape& sizes, ScalarType type);

DType float_dtype(const Tensor& tensor);

inline Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return Shape(sizes.begin(), sizes.end());
}

// The caller gets torch.OutOfMemoryError, or whatever else keeps torch from allocating.
[[noreturn]] void fail_to_allocate(const Shape& sizes, ScalarType type);

// Calls an operator of torch's that allocates a tensor the size of `tensor`. The stable ABI would
// only report that a call failed.
template <class Operator>
Tensor allocating(const Tensor& tensor, Operator call) {
  try {
    return call();
  } catch (const std::runtime_error&) {
    fail_to_allocate(shape_of(tensor), tensor.scalar_type());
  }
}

// float64 for float64, and float32 for the other float types.
inline ScalarType compute_type(const Tensor& tensor) {
  return tensor.scalar_type() == ScalarType::Double ? ScalarType::Double : ScalarType::Float;
}

template <class T>
T* pointer(const Tensor& tensor) {
  if constexpr (std::is_const_v<T>) {
    return static_cast<T*>(tensor.const_data_ptr());
  } else {
    return static_cast<T*>(tensor.mutable_data_ptr());
  }
}

template <class T>
T* pointer(const OptionalTensor& tensor) {
  return tensor ? pointer<T>(*tensor) : nullptr;
}

}  // namespace torchops
