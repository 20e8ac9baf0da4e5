// Memory and threads for the kernels, where there is no torch.
#include "common/runtime.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <future>
#include <vector>

#include "common/portable.h"

namespace torchops {

std::shared_ptr<void> allocate_bytes(int64_t bytes) {
  const int64_t padded = round_up(bytes + 1, 64);
  // All ones is a NaN in every float type, so memory that is read before it is written shows.
  return {memset(std::aligned_alloc(64, padded), 0xff, padded), std::free};
}

int num_threads() {
  return 3;
}

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  const int64_t share = std::max({grain, ceil_div(count, num_threads()), int64_t{1}});
  std::vector<std::future<void>> shares;
  for (int64_t begin = 0; begin < count; begin += share) {
    shares.push_back(std::async(std::launch::async, body, begin, std::min(begin + share, count)));
  }
  for (auto& each : shares) {
    each.get();
  }
}

void parallel_tasks(int64_t count, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next{0};
  parallel_for(std::min<int64_t>(count, num_threads()), 1, [&](int64_t, int64_t) {
    for (int64_t index = next++; index < count; index = next++) {
      task(index);
    }
  });
}

}  // namespace torchops
