#include "emulator/cub.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace emulator {
namespace {

bool overlap(SortColumn column, int64_t count) {
  const auto input = reinterpret_cast<intptr_t>(column.input);
  const auto output = reinterpret_cast<intptr_t>(column.output);
  return static_cast<size_t>(std::abs(input - output)) < count * column.item_bytes;
}

const char* item(const SortColumn& column, int64_t index) {
  return static_cast<const char*>(column.input) + index * column.item_bytes;
}

}  // namespace

cudaError_t use_cub_scratch(void* scratch, size_t bytes) {
  if (bytes < kCubScratchBytes || !is_device_memory(scratch, bytes)) {
    return report(cudaErrorInvalidValue, "too little scratch memory for CUB");
  }
  poison(scratch, kCubScratchBytes);
  return cudaSuccess;
}

cudaError_t sort_pairs(SortColumn keys, SortColumn values, bool signed_keys, int64_t count,
                       int begin_bit, int end_bit) {
  const int key_bits = keys.item_bytes * 8;
  if (begin_bit < 0 || begin_bit > end_bit || end_bit > key_bits) {
    return report(cudaErrorInvalidValue, "the sort's bits lie outside its keys");
  }
  for (const SortColumn& column : {keys, values}) {
    if (!is_device_memory(column.input, count * column.item_bytes) ||
        !is_device_memory(column.output, count * column.item_bytes)) {
      return report(cudaErrorInvalidValue, "out-of-bounds sort");
    }
    if (overlap(column, count)) return report(cudaErrorInvalidValue, "CUB cannot sort in place");
  }

  // CUB's Onesweep makes two fills, a histogram and its scan, then a fill and a pass for each byte.
  const int passes = (end_bit - begin_bit + 7) / 8;
  count_launches(4 + 2 * passes,
                 count * (keys.item_bytes + 2 * passes * (keys.item_bytes + values.item_bytes)));

  // Ties fall to the index, which makes the sort stable.
  std::vector<std::pair<uint64_t, int64_t>> order(count);
  for (int64_t index = 0; index < count; ++index) {
    uint64_t key = 0;
    memcpy(&key, item(keys, index), keys.item_bytes);
    key ^= uint64_t{signed_keys} << (key_bits - 1);
    const int width = end_bit - begin_bit;
    order[index] = {width == 0 ? 0 : key >> begin_bit << (64 - width), index};
  }
  std::sort(order.begin(), order.end());
  for (const SortColumn& column : {keys, values}) {
    for (int64_t rank = 0; rank < count; ++rank) {
      memcpy(static_cast<char*>(column.output) + rank * column.item_bytes,
             item(column, order[rank].second), column.item_bytes);
    }
  }
  return cudaSuccess;
}

}  // namespace emulator
