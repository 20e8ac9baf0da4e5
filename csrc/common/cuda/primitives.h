// The two device-wide algorithms that CUB provides. They compile slowly, so they compile once.
#pragma once

#include <cstdint>

namespace torchops::cuda {

void inclusive_sum_in_place(int32_t* values, int32_t count);

// A stable sort by the low `key_bits` bits of non-negative keys.
void sort_pairs(const int32_t* keys, const int32_t* values, int32_t count, int key_bits,
                int32_t* sorted_keys, int32_t* sorted_values);

}  // namespace torchops::cuda
