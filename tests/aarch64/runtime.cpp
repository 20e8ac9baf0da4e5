// Memory for the kernels, where there is no torch.
#include "common/runtime.h"

#include <cstdlib>
#include <cstring>

#include "common/portable.h"

namespace torchops {

std::shared_ptr<void> allocate_bytes(int64_t bytes) {
  const int64_t padded = round_up(bytes + 1, 64);
  // All ones is a NaN in every float type, so memory that is read before it is written shows.
  return {memset(std::aligned_alloc(64, padded), 0xff, padded), std::free};
}

}  // namespace torchops
