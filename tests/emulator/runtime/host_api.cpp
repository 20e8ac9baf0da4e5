#include "emulator/host_api.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "backtrace.h"
#include "counts.h"
#include "device_memory.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace emulator {
namespace {

// So few that small inputs already send a grid-stride loop round again.
constexpr int kMultiprocessors = 4;

struct Gpu {
  int major;
  int minor;
  int threads_per_multiprocessor;
  size_t shared_bytes;           // The most for one block.
  size_t reserved_shared_bytes;  // Per block, by the driver.

  size_t shared_bytes_per_multiprocessor() const { return shared_bytes + reserved_shared_bytes; }
};

// The T4 has the least of any supported GPU.
constexpr Gpu kT4{7, 5, 1024, 64 << 10, 0};
constexpr Gpu kH100{9, 0, 2048, kMaxSharedBytes, 1 << 10};

std::string setting(const char* name) {
  const char* value = getenv(name);
  return value ? value : "";
}

const Gpu gpu = setting("TORCHOPS_EMULATOR_GPU") == "H100" ? kH100 : kT4;
// As on hardware, a crash then fails all later calls. Otherwise a process can be shown many.
const bool crashes_spoil = setting("TORCHOPS_EMULATOR_SPOILS") == "1";
std::string first_crash;

struct Error {
  cudaError_t status = cudaSuccess;
  std::string message;
};

std::mutex device_mutex;
std::map<const void*, size_t> dynamic_shared_limits;

// Not thread_local, which is what marks shared memory: a stray write could reach it.
Error& last_error() {
  static std::mutex mutex;
  static std::map<std::thread::id, Error> errors;
  const std::lock_guard lock(mutex);
  return errors[std::this_thread::get_id()];
}

cudaError_t refuse(const KernelCall& call, const std::string& reason) {
  const std::string message = "invalid launch: " + reason + describe(call.kernel);
  return report(cudaErrorInvalidConfiguration, message.c_str());
}

}  // namespace

const char* emulator_crash() {
  return first_crash.empty() ? nullptr : first_crash.c_str();
}

cudaError_t report(cudaError_t status, const char* message) {
  last_error() = {status, message};
  return status;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call) {
  const std::lock_guard lock(device_mutex);
  if (const char* crash = emulator_crash()) return report(cudaErrorLaunchFailure, crash);
  const dim3 grid = config.gridDim;
  const dim3 block = config.blockDim;
  if (grid.y != 1 || grid.z != 1 || block.y != 1 || block.z != 1) {
    return refuse(call, "the emulator runs only one-dimensional grids");
  }
  if (grid.x == 0 || grid.x > INT32_MAX) return refuse(call, std::to_string(grid.x) + " blocks");
  if (block.x == 0 || block.x > kMaxThreads) {
    return refuse(call, std::to_string(block.x) + " threads in a block");
  }
  const auto raised = dynamic_shared_limits.find(call.kernel);
  const bool is_raised = raised != dynamic_shared_limits.end();
  if (config.dynamicSmemBytes > (is_raised ? raised->second : kDefaultSharedBytes)) {
    return refuse(call, std::to_string(config.dynamicSmemBytes) + " bytes of shared memory");
  }
  // Hardware would already have refused a raised limit that leaves no room for the static part.
  const size_t static_limit =
      is_raised ? gpu.shared_bytes - raised->second : kDefaultSharedBytes - config.dynamicSmemBytes;
  begin_shared_memory(config.dynamicSmemBytes, static_limit);
  const auto failure = run_grid(call, grid.x, block.x);
  count_finished_kernel();
  if (failure && crashes_spoil) first_crash = *failure;
  return failure ? report(cudaErrorLaunchFailure, failure->c_str()) : cudaSuccess;
}

int resident_blocks(int threads, size_t shared_bytes) {
  return std::min<int>(gpu.threads_per_multiprocessor / threads,
                       gpu.shared_bytes_per_multiprocessor() /
                           std::max<size_t>(shared_bytes + gpu.reserved_shared_bytes, 1));
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() {
  return std::exchange(last_error().status, cudaSuccess);
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaSuccess ? "no error" : last_error().message.c_str();
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  static const std::map<cudaDeviceAttr, int> attributes = {
      {cudaDevAttrComputeCapabilityMajor, gpu.major},
      {cudaDevAttrComputeCapabilityMinor, gpu.minor},
      {cudaDevAttrL2CacheSize, 2 << 20},
      {cudaDevAttrMaxSharedMemoryPerBlock, kDefaultSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.shared_bytes},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu.shared_bytes_per_multiprocessor()},
      {cudaDevAttrMaxThreadsPerBlock, kMaxThreads},
      {cudaDevAttrMaxThreadsPerMultiProcessor, gpu.threads_per_multiprocessor},
      {cudaDevAttrMultiProcessorCount, kMultiprocessors},
  };
  *value = attributes.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (size_t(value) > gpu.shared_bytes) {
    return report(cudaErrorInvalidValue, "more shared memory than the device has");
  }
  const std::lock_guard lock(device_mutex);
  dynamic_shared_limits[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = allocate_device(bytes);
  return *address ? cudaSuccess : report(cudaErrorMemoryAllocation, "out of memory");
}

cudaError_t cudaFree(void* address) {
  free_device(address);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* target, int byte, size_t bytes, cudaStream_t) {
  if (!is_device_memory(target, bytes)) return report(cudaErrorInvalidValue, "out-of-bounds fill");
  memset(target, byte, bytes);
  count_launches(1, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if ((kind != cudaMemcpyDeviceToHost && !is_device_memory(target, bytes)) ||
      (kind != cudaMemcpyHostToDevice && !is_device_memory(source, bytes))) {
    return report(cudaErrorInvalidValue, "out-of-bounds copy");
  }
  memcpy(target, source, bytes);
  if (kind == cudaMemcpyDeviceToDevice) count_launches(1, 2 * bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  ++counts.waits;
  return cudaSuccess;
}
