// Makes CPU tensors the emulator's device memory, so that kernels are held to their bounds.
#include <c10/core/Allocator.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "emulator/host_api.h"
#include "runtime/device_memory.h"

namespace emulator {
namespace {

class DeviceAllocator : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    TORCH_CHECK(!emulator_crash(), "CUDA error: ", emulator_crash());
    void* data = bytes == 0 ? nullptr : allocate_device(bytes);
    TORCH_CHECK(data || bytes == 0, "the CUDA emulator can't allocate memory: ", bytes, " bytes");
    return {data, data, &free_device, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_device; }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

const bool installed = (c10::SetCPUAllocator(new DeviceAllocator, /*priority=*/1), true);

// Tensors over NumPy's memory, or older than this library, are not on the heap.
void lend_if_foreign(AtenTensorHandle tensor, const void* data) {
  if (data == nullptr || in_device_heap(data)) return;
  int32_t dtype = 0;
  int64_t offset = 0;
  int64_t bytes = 0;
  aoti_torch_get_dtype(tensor, &dtype);
  aoti_torch_get_storage_offset(tensor, &offset);
  aoti_torch_get_storage_size(tensor, &bytes);
  lend_to_device({uintptr_t(data) - offset * aoti_torch_dtype_element_size(dtype), size_t(bytes)});
}

}  // namespace

// The linker sends the bindings' requests for a tensor's data through these.
#define LENDING_WRAPPER(name)                                                     \
  extern "C" AOTITorchError __real_##name(AtenTensorHandle, void**);              \
  extern "C" AOTITorchError __wrap_##name(AtenTensorHandle tensor, void** data) { \
    const AOTITorchError status = __real_##name(tensor, data);                    \
    if (status == AOTI_TORCH_SUCCESS) lend_if_foreign(tensor, *data);             \
    return status;                                                                \
  }
LENDING_WRAPPER(aoti_torch_get_data_ptr)
LENDING_WRAPPER(torch_get_const_data_ptr)
LENDING_WRAPPER(torch_get_mutable_data_ptr)

}  // namespace emulator
