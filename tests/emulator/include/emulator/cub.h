// CUB's device-wide scan and sort, as host loops that hold the caller to CUB's rules.
#pragma once

#include <type_traits>

#include "emulator/host_api.h"

namespace emulator {

constexpr size_t kCubScratchBytes = 768;

// Fails unless the caller allocated the scratch that it was asked for.
cudaError_t use_cub_scratch(void* scratch, size_t bytes);

struct SortColumn {
  const void* input;
  void* output;
  size_t item_bytes;
};

cudaError_t sort_pairs(SortColumn keys, SortColumn values, bool signed_keys, int64_t count,
                       int begin_bit, int end_bit);

template <class Input, class Output>
EMULATOR_UNCHECKED cudaError_t scan(void* scratch, size_t& scratch_bytes, const Input* input,
                                    Output* output, int64_t count, bool inclusive) {
  if (scratch == nullptr) {
    scratch_bytes = kCubScratchBytes;
    return cudaSuccess;
  }
  if (!is_device_memory(input, count * sizeof(Input)) ||
      !is_device_memory(output, count * sizeof(Output))) {
    return report(cudaErrorInvalidValue, "out-of-bounds scan");
  }
  count_launches(2, count * (sizeof(Input) + sizeof(Output)));
  // As in CUB, the output's type does not widen the sum.
  decltype(Input() + Input()) sum = 0;
  for (int64_t index = 0; index < count; ++index) {
    const auto before = sum;
    sum += input[index];
    output[index] = inclusive ? sum : before;
  }
  return use_cub_scratch(scratch, scratch_bytes);
}

}  // namespace emulator

namespace cub {

struct DeviceScan {
  template <class Input, class Output>
  static cudaError_t ExclusiveSum(void* scratch, size_t& scratch_bytes, const Input* input,
                                  Output* output, int64_t count, cudaStream_t = nullptr) {
    return emulator::scan(scratch, scratch_bytes, input, output, count, false);
  }

  template <class Input, class Output>
  static cudaError_t InclusiveSum(void* scratch, size_t& scratch_bytes, const Input* input,
                                  Output* output, int64_t count, cudaStream_t = nullptr) {
    return emulator::scan(scratch, scratch_bytes, input, output, count, true);
  }

  template <class T>
  static cudaError_t ExclusiveSum(void* scratch, size_t& scratch_bytes, T* data, int64_t count,
                                  cudaStream_t = nullptr) {
    return emulator::scan(scratch, scratch_bytes, data, data, count, false);
  }

  template <class T>
  static cudaError_t InclusiveSum(void* scratch, size_t& scratch_bytes, T* data, int64_t count,
                                  cudaStream_t = nullptr) {
    return emulator::scan(scratch, scratch_bytes, data, data, count, true);
  }
};

struct DeviceRadixSort {
  template <class Key, class Value>
  static cudaError_t SortPairs(void* scratch, size_t& scratch_bytes, const Key* keys,
                               Key* sorted_keys, const Value* values, Value* sorted_values,
                               int64_t count, int begin_bit = 0, int end_bit = sizeof(Key) * 8,
                               cudaStream_t = nullptr) {
    static_assert(std::is_integral_v<Key>, "the emulator sorts only integer keys");
    if (scratch == nullptr) {
      scratch_bytes = emulator::kCubScratchBytes;
      return cudaSuccess;
    }
    if (const cudaError_t status = emulator::use_cub_scratch(scratch, scratch_bytes)) return status;
    return emulator::sort_pairs({keys, sorted_keys, sizeof(Key)},
                                {values, sorted_values, sizeof(Value)}, std::is_signed_v<Key>,
                                count, begin_bit, end_bit);
  }
};

}  // namespace cub
