#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "common/cuda/launch.h"
#include "common/cuda/primitives.h"

namespace torchops::cuda {
namespace {

// CUB's algorithms are called twice: for the size of their scratch memory, and then with it.
template <class Algorithm>
void run_with_scratch(Algorithm algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  const Buffer<char> scratch(bytes + 1);
  check(algorithm(scratch.data(), bytes));
}

}  // namespace

void inclusive_sum_in_place(int32_t* values, int32_t count) {
  run_with_scratch([&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, count, stream());
  });
}

void sort_pairs(const int32_t* keys, const int32_t* values, int32_t count, int key_bits,
                int32_t* sorted_keys, int32_t* sorted_values) {
  run_with_scratch([&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, reinterpret_cast<const uint32_t*>(keys),
                                           reinterpret_cast<uint32_t*>(sorted_keys), values,
                                           sorted_values, count, 0, key_bits, stream());
  });
}

}  // namespace torchops::cuda
