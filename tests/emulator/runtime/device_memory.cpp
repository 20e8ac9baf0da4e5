// The heap has one region per power of two, cut into slots of that size. A slot opens with the
// length of its allocation, which lies between two guard zones.
#include "device_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "emulator/core.h"

namespace emulator {
namespace {

constexpr int kRegionBits = 33;
constexpr int kRegions = kRegionBits + 1;
constexpr size_t kHeapBytes = size_t{kRegions} << kRegionBits;
constexpr size_t kGuardBytes = 256;    // Also CUDA's alignment.
constexpr int kReleasedSlotBits = 24;  // Slots from this size up go back to the system when freed.
constexpr int kLoans = 256;

struct Region {
  size_t slots_made = 0;
  std::vector<char*> free_slots;
};

struct Books {
  std::mutex mutex;
  Region regions[kRegions];
  Range loans[kLoans];
  size_t loans_made = 0;
};

char* reserve_heap() {
  void* heap = mmap(nullptr, kHeapBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (heap == MAP_FAILED) {
    perror("the CUDA emulator could not reserve address space for its heap");
    abort();
  }
  return static_cast<char*>(heap);
}

char* const heap = reserve_heap();
Books& books = *new Books;  // Never destroyed: tensors are still freed while the process exits.

int slot_bits_of(const void* address) {
  return (uintptr_t(address) - uintptr_t(heap)) >> kRegionBits;
}

char* slot_of(const void* address) {
  const int bits = slot_bits_of(address);
  return heap + ((uintptr_t(address) - uintptr_t(heap)) >> bits << bits);
}

size_t& length_in(char* slot) {
  return *reinterpret_cast<size_t*>(slot);
}

char* take_slot(int bits) {
  const std::lock_guard lock(books.mutex);
  Region& region = books.regions[bits];
  if (!region.free_slots.empty()) {
    char* slot = region.free_slots.back();
    region.free_slots.pop_back();
    return slot;
  }
  if (region.slots_made >> (kRegionBits - bits)) return nullptr;
  return heap + (size_t(bits) << kRegionBits) + (region.slots_made++ << bits);
}

}  // namespace

void* allocate_device(size_t bytes) {
  if (bytes > (size_t{1} << kRegionBits) - 2 * kGuardBytes) return nullptr;
  char* slot = take_slot(std::bit_width(bytes + 2 * kGuardBytes - 1));
  if (slot == nullptr) return nullptr;
  length_in(slot) = bytes;
  poison(slot + kGuardBytes, bytes);
  return slot + kGuardBytes;
}

void free_device(void* address) {
  if (address == nullptr) return;
  const int bits = slot_bits_of(address);
  char* slot = slot_of(address);
  length_in(slot) = 0;
  if (bits >= kReleasedSlotBits) madvise(slot, size_t{1} << bits, MADV_DONTNEED);
  const std::lock_guard lock(books.mutex);
  books.regions[bits].free_slots.push_back(slot);
}

void lend_to_device(Range range) {
  const std::lock_guard lock(books.mutex);
  books.loans[books.loans_made++ % kLoans] = range;
}

bool in_device_heap(const void* address) {
  return uintptr_t(address) - uintptr_t(heap) < kHeapBytes;
}

Range nearest_allocation(const void* address) {
  char* slot = slot_of(address);
  return {uintptr_t(slot) + kGuardBytes, length_in(slot)};
}

bool is_device_memory(const void* address, size_t bytes) {
  if (bytes == 0) return true;
  if (in_device_heap(address)) return nearest_allocation(address).contains(address, bytes);
  const std::lock_guard lock(books.mutex);
  for (size_t age = 1; age <= kLoans; ++age) {
    if (books.loans[(books.loans_made - age) % kLoans].contains(address, bytes)) return true;
  }
  return false;
}

void poison(void* address, size_t bytes) {
  auto* byte = static_cast<unsigned char*>(address);
  const auto* end = byte + bytes;
  for (; byte < end && uintptr_t(byte) % 8 != 0; ++byte) {
    *byte = kPoison >> uintptr_t(byte) % 8 * 8;
  }
  const size_t words = (end - byte) / 8;
  std::fill_n(reinterpret_cast<uint64_t*>(byte), words, kPoison);
  for (byte += words * 8; byte < end; ++byte) {
    *byte = kPoison >> uintptr_t(byte) % 8 * 8;
  }
}

}  // namespace emulator
