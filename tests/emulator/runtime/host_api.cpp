#include "emulator/host_api.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "backtrace.h"
#include "device_memory.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace emulator {
namespace {

// So few that small inputs already send a grid-stride loop round again.
constexpr int kMultiprocessors = 4;
constexpr int kThreadsPerMultiprocessor = 1536;
constexpr size_t kReservedSharedBytes = 1 << 10;  // Per block, by the driver.
constexpr size_t kSharedBytesPerMultiprocessor = kMaxSharedBytes + kReservedSharedBytes;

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

cudaError_t report(cudaError_t status, const char* message) {
  last_error() = {status, message};
  return status;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const KernelCall& call) {
  const std::lock_guard lock(device_mutex);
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
      is_raised ? kMaxSharedBytes - raised->second : kDefaultSharedBytes - config.dynamicSmemBytes;
  begin_shared_memory(config.dynamicSmemBytes, static_limit);
  const auto failure = run_grid(call, grid.x, block.x);
  return failure ? report(cudaErrorLaunchFailure, failure->c_str()) : cudaSuccess;
}

int resident_blocks(int threads, size_t shared_bytes) {
  return std::min<int>(kThreadsPerMultiprocessor / threads,
                       kSharedBytesPerMultiprocessor / (shared_bytes + kReservedSharedBytes));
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
      {cudaDevAttrComputeCapabilityMajor, 8},
      {cudaDevAttrComputeCapabilityMinor, 6},
      {cudaDevAttrL2CacheSize, 2 << 20},
      {cudaDevAttrMaxSharedMemoryPerBlock, kDefaultSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, kMaxSharedBytes},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, kSharedBytesPerMultiprocessor},
      {cudaDevAttrMaxThreadsPerBlock, kMaxThreads},
      {cudaDevAttrMaxThreadsPerMultiProcessor, kThreadsPerMultiprocessor},
      {cudaDevAttrMultiProcessorCount, kMultiprocessors},
  };
  *value = attributes.at(attribute);
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaSuccess;
  if (size_t(value) > kMaxSharedBytes) {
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
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  if ((kind != cudaMemcpyDeviceToHost && !is_device_memory(target, bytes)) ||
      (kind != cudaMemcpyHostToDevice && !is_device_memory(source, bytes))) {
    return report(cudaErrorInvalidValue, "out-of-bounds copy");
  }
  memcpy(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t) {
  return cudaSuccess;
}
