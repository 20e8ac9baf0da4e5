// The kernels' threads without torch or OpenMP, which ThreadSanitizer cannot follow.
#include <algorithm>
#include <future>
#include <vector>

#include "common/portable.h"
#include "common/runtime.h"

namespace torchops {

int num_threads() {
  return 3;
}

void check_interrupt() {}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  if (count <= 0) return;
  if (count <= grain) return body(0, count);
  const int64_t share = std::max(grain, ceil_div(count, num_threads()));
  std::vector<std::future<void>> shares;
  for (int64_t begin = 0; begin < count; begin += share) {
    shares.push_back(std::async(std::launch::async, body, begin, std::min(begin + share, count)));
  }
  for (auto& each : shares) {
    each.get();
  }
}

// Dealt out in turn: a shared counter would order the tasks, and so hide their races.
void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  parallel_for(std::min<int64_t>(count, num_threads()), 1, [&](int64_t first, int64_t) {
    for (int64_t index = first; index < count; index += num_threads()) {
      task(index);
    }
  });
}

}  // namespace torchops
