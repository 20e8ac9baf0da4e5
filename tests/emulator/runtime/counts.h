// What the work would cost a GPU, in the terms that need none to count. tools/counting.py reads it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Counts {
  int64_t launches;  // kernels, fills and copies within the device
  int64_t waits;
  int64_t bytes;           // as if a launch's cache held all that it touches, and nothing older
  int64_t longest_thread;  // the most reads of global memory that one thread made
};

extern Counts counts;
extern bool is_counting;  // Accesses are only counted on request, as that takes time.

void count_access(const void* address, size_t bytes, bool writes);
void count_finished_thread();
void count_finished_kernel();

}  // namespace emulator
