// All that kernels need from torch: memory, threads and the stream. bindings/ implements it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace torchops {

// Uninitialised memory from torch's allocator, on the operator's device, aligned to 64 bytes.
std::shared_ptr<void> allocate_bytes(int64_t bytes);

// An array that is freed with its last copy. On CUDA, work already queued may go on using it.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) : memory_(allocate_bytes(count * sizeof(T))) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  T& operator[](int64_t index) const { return data()[index]; }

 private:
  std::shared_ptr<void> memory_;
};

int num_threads();

// Runs body(begin, end) over one contiguous share of [0, count) per thread, or on the calling
// thread if count <= grain. An exception from `body` is rethrown once all threads have finished.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// Runs task(0) .. task(count - 1), of uneven cost: a thread that is free takes over others'.
void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task);

// Throws if the operator should stop: after Ctrl-C, or once another thread of the same parallel_for
// has thrown. parallel_for calls it as it starts, and parallel_tasks before each task; so must a
// loop that can take more than a fraction of a second. It costs about one reading of the clock.
void check_interrupt();

// The current cudaStream_t of the operator's device; null on the CPU.
void* current_stream();

}  // namespace torchops
