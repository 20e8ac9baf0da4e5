// The kernels' threads, which are torch's.
#include <algorithm>
#include <atomic>
#include <exception>
#include <utility>
#include <vector>

#include "bindings/python.h"
#include "bindings/tensors.h"
#include "common/runtime.h"

namespace torchops {
namespace {

// Whether a thread has thrown in the parallel_for that this thread is working for, if any.
thread_local const std::atomic<bool>* team_has_failed = nullptr;

// Ends the other threads' shares. The exception that is reported is the one that came first.
struct Abandoned {};

}  // namespace

void check_interrupt() {
  if (team_has_failed && team_has_failed->load(std::memory_order_relaxed)) throw Abandoned{};
  // A handler may call an operator, which is no part of this one's team.
  const std::atomic<bool>* const team = std::exchange(team_has_failed, nullptr);
  run_signal_handlers();
  team_has_failed = team;
}

int num_threads() {
  return static_cast<int>(torch::stable::get_num_threads());
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  check_interrupt();
  if (count <= grain) return body(0, count);
  // Torch's C interface would reduce an exception to an error code.
  std::exception_ptr failure;
  std::atomic<bool> has_failed{false};
  torch::stable::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    const std::atomic<bool>* const outer = std::exchange(team_has_failed, &has_failed);
    try {
      body(begin, end);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
    team_has_failed = outer;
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
        check_interrupt();
        task(index);
      }
    }
  });
}

}  // namespace torchops
