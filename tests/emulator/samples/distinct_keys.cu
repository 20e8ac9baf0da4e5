// Counts keys in a hash table with atomics, then sorts and scans the table with CUB.
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "sample.h"

using Key = unsigned long long;
constexpr Key kEmpty = ~0ull;
constexpr int kSlots = 64;
constexpr int kDistinct = 50;
constexpr int kRepeats = 20;

__global__ void count_keys(Key* table, int* counts) {
  if (global_thread() >= kDistinct * kRepeats) return;
  const Key key = Key(global_thread() % kDistinct) << 32;
  for (int slot = key % 7;; slot = (slot + 1) % kSlots) {
    Key found = table[slot];
    if (found == kEmpty) found = atomicCAS(&table[slot], kEmpty, key);
    if (found != kEmpty && found != key) continue;
    atomicAdd(&counts[slot], 1);
    return;
  }
}

template <class Algorithm>
void with_scratch(Algorithm algorithm) {
  size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  check(algorithm(allocate<char>(bytes), bytes));
}

void check_sort_is_stable_within_its_bits() {
  const int* keys = upload<int>({0x21, 0x110, 0x20, 0x1f, -0x100});
  const int* values = upload<int>({0, 1, 2, 3, 4});
  int* sorted_keys = allocate<int>(5);
  int* order = allocate<int>(5);
  with_scratch([&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, order, 5, 4,
                                           8);
  });
  expect(download(order, 5) == std::vector{4, 1, 3, 0, 2}, "sort by bits 4 to 7");
  with_scratch([&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted_keys, values, order, 5);
  });
  expect(download(order, 5) == std::vector{4, 3, 2, 0, 1}, "sort of signed keys");
}

void run_sample(const std::string&) {
  Key* table = allocate<Key>(kSlots);
  int* counts = allocate<int>(kSlots);
  fill_bytes(table, 0xff, kSlots);
  fill_bytes(counts, 0, kSlots);
  launch(count_keys, covering(kDistinct * kRepeats, 128), table, counts);

  Key* keys = allocate<Key>(kSlots);
  int* starts = allocate<int>(kSlots);
  int* ends = allocate<int>(kSlots);
  with_scratch([&](void* scratch, size_t& bytes) {
    return cub::DeviceRadixSort::SortPairs(scratch, bytes, table, keys, counts, starts, kSlots);
  });
  with_scratch([&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, starts, ends, kSlots, stream());
  });
  with_scratch([&](void* scratch, size_t& bytes) {
    return cub::DeviceScan::ExclusiveSum(scratch, bytes, starts, starts, kSlots, stream());
  });
  for (int rank = 0; rank < kDistinct; ++rank) {
    expect(read_back(keys + rank) == Key(rank) << 32, "keys");
    expect(read_back(starts + rank) == rank * kRepeats, "exclusive sum");
    expect(read_back(ends + rank) == (rank + 1) * kRepeats, "inclusive sum");
  }
  check_sort_is_stable_within_its_bits();
}
