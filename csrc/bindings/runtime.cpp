// Memory and the stream, from torch.
#include "common/runtime.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "bindings/python.h"
#include "bindings/tensors.h"
#include "common/portable.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace torchops {
namespace {

#ifdef USE_CUDA
constexpr bool kOnCuda = true;
#else
constexpr bool kOnCuda = false;
#endif

constexpr uintptr_t kHugePage = 2 << 20;

// Touching fresh memory 4 KiB at a time can cost more than the kernel that fills it.
void prefer_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first = (begin + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t last = (begin + tensor.numel() * tensor.element_size()) & ~(kHugePage - 1);
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

int32_t device_index() {
  return kOnCuda ? torch::stable::accelerator::getCurrentDeviceIndex() : 0;
}

int32_t type_code(ScalarType type) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

}  // namespace

void fail_to_allocate(const Shape& sizes, ScalarType type) {
  std::string shape;
  for (const int64_t size : sizes) {
    shape += (shape.empty() ? "" : " x ") + std::to_string(size);
  }
  const std::string device = kOnCuda ? "cuda:" + std::to_string(device_index()) : "cpu";
  throw_failed_allocation(device, shape.empty() ? "1" : shape,
                          aoti_torch_dtype_element_size(type_code(type)));
}

Tensor allocate(const Shape& sizes, const Shape& strides, ScalarType type) {
  const int32_t device = kOnCuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), type_code(type), device,
                               device_index(), &handle) != AOTI_TORCH_SUCCESS) {
    fail_to_allocate(sizes, type);
  }
  Tensor tensor(handle);
  if (!kOnCuda) prefer_huge_pages(tensor);
  return tensor;
}

Tensor allocate(const Shape& sizes, ScalarType type) {
  Shape strides(sizes.size());
  int64_t stride = 1;
  for (size_t axis = sizes.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(sizes[axis], 1);
  }
  return allocate(sizes, strides, type);
}

std::shared_ptr<void> allocate_bytes(int64_t bytes) {
  // A large buffer lies on whole huge pages: its two ends would otherwise fault far more often
  // than all the rest.
  const int64_t alignment = !kOnCuda && bytes >= 8 * int64_t{kHugePage} ? kHugePage : 1;
  const int64_t padded = round_up(bytes, alignment) + alignment - 1;
  const auto owner = std::make_shared<Tensor>(allocate({padded}, ScalarType::Byte));
  auto* first = pointer<char>(*owner);
  return {owner, first + (-reinterpret_cast<uintptr_t>(first) & (alignment - 1))};
}

DType float_dtype(const Tensor& tensor) {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return DType::kFloat32;
    case ScalarType::Double:
      return DType::kFloat64;
    case ScalarType::Half:
      return DType::kFloat16;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    default:
      throw std::invalid_argument("expected a float32, float64, float16 or bfloat16 tensor");
  }
}

#ifdef USE_CUDA
void* current_stream() {
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index(), &stream));
  return stream;
}
#else
void* current_stream() {
  return nullptr;
}
#endif

}  // namespace torchops
