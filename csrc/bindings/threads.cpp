// The kernels' threads, which are torch's.
#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <vector>

#include "bindings/tensors.h"
#include "common/runtime.h"

namespace torchops {

int num_threads() {
  return static_cast<int>(torch::stable::get_num_threads());
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  if (count <= grain) return body(0, count);
  // Torch's C interface would reduce an exception to an error code.
  std::exception_ptr failure;
  std::mutex failure_mutex;
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    try {
      body(begin, end);
    } catch (...) {
      const std::lock_guard lock(failure_mutex);
      failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int64_t workers = std::min<int64_t>(count, num_threads());
  std::vector<Share> shares(workers);
  for (int64_t worker = 0; worker < workers; ++worker) {
    shares[worker].next = count * worker / workers;
    shares[worker].end = count * (worker + 1) / workers;
  }
  // A thread starts on its own share, which its cache may still hold from the step before.
  parallel_for(workers, 1, [&](int64_t worker, int64_t) {
    for (int64_t step = 0; step < workers; ++step) {
      Share& share = shares[(worker + step) % workers];
      for (int64_t index = share.next++; index < share.end; index = share.next++) {
        task(index);
      }
    }
  });
}

}  // namespace torchops
