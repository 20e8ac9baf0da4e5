#include "counts.h"

#include <algorithm>
#include <bitset>
#include <unordered_map>
#include <utility>

#include "scheduler.h"

namespace emulator {
namespace {

constexpr size_t kSectorBytes = 32;  // the least that a GPU's memory moves
constexpr size_t kPageSectors = 4096;

// The sectors that the running kernel has read, and those that it has written, by page.
std::unordered_map<uintptr_t, std::bitset<kPageSectors>> touched[2];
int64_t reads_by_thread[kMaxThreads];

}  // namespace

Counts counts;
bool is_counting;

void count_launches(int launches, int64_t bytes) {
  counts.launches += launches;
  counts.bytes += bytes;
}

void count_access(const void* address, size_t bytes, bool writes) {
  const uintptr_t last = (uintptr_t(address) + bytes - 1) / kSectorBytes;
  for (uintptr_t sector = uintptr_t(address) / kSectorBytes; sector <= last; ++sector) {
    touched[writes][sector / kPageSectors][sector % kPageSectors] = true;
  }
  reads_by_thread[thread_index.x] += !writes;
}

void count_finished_thread() {
  counts.longest_thread =
      std::max(counts.longest_thread, std::exchange(reads_by_thread[thread_index.x], 0));
}

void count_finished_kernel() {
  ++counts.launches;
  for (auto& pages : touched) {
    for (const auto& [page, sectors] : pages) {
      counts.bytes += sectors.count() * kSectorBytes;
    }
    pages.clear();
  }
}

// Gives the counts since the last call, and says whether to count accesses from now on.
extern "C" EMULATOR_EXPORT void emulator_take_counts(Counts* taken, bool keep_counting) {
  *taken = std::exchange(counts, {});
  is_counting = keep_counting;
}

}  // namespace emulator
