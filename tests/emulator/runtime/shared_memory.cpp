#include "shared_memory.h"

#include <algorithm>
#include <vector>

#include "collectives.h"
#include "scheduler.h"

namespace torchops::cuda {

// What `dynamic_shared` declares. Twice the limit, so that an overrun lands in here.
alignas(128) thread_local unsigned char dynamic_shared_bytes[2 * emulator::kMaxSharedBytes];

}  // namespace torchops::cuda

namespace emulator {

Range shared_segment;

namespace {

struct Event {
  uint64_t time : 48;
  uint64_t thread : 16;
};

// The history of one byte. An access of 4 bytes or more is kept at the first byte of each word.
struct History {
  Event write;
  Event atomic;
  Event reads[2];  // By two different threads, so that a writer's own read hides nobody's.
  uint8_t used_bytes;
};

std::vector<History> histories;
std::vector<size_t> used_offsets;
Range dynamic_array;
Range dynamic_part;
size_t static_bytes_allowed;
size_t static_bytes_used;

void check_order(Event earlier, Access earlier_access, Access access) {
  if (happened_before(earlier.thread, earlier.time)) return;
  fail("race on shared memory: no barrier between this %s and the %s by thread %d", name_of(access),
       name_of(earlier_access), int(earlier.thread));
}

void record(History& history, Access access) {
  if (access == Access::kVolatile) return;
  const Event event{barrier_clock(), thread_index.x};
  check_order(history.write, Access::kWrite, access);
  if (access != Access::kAtomic) check_order(history.atomic, Access::kAtomic, access);
  if (access == Access::kRead) {
    if (history.reads[0].thread != event.thread) history.reads[1] = history.reads[0];
    history.reads[0] = event;
    return;
  }
  check_order(history.reads[0], Access::kRead, access);
  check_order(history.reads[1], Access::kRead, access);
  (access == Access::kWrite ? history.write : history.atomic) = event;
}

}  // namespace

const char* name_of(Access access) {
  constexpr const char* kNames[] = {"read", "write", "atomic", "volatile access"};
  return kNames[static_cast<int>(access)];
}

void begin_shared_memory(size_t dynamic_bytes, size_t static_limit) {
  using torchops::cuda::dynamic_shared_bytes;
  poison(dynamic_shared_bytes, dynamic_bytes);
  dynamic_array = {uintptr_t(dynamic_shared_bytes), sizeof(dynamic_shared_bytes)};
  dynamic_part = {dynamic_array.begin, dynamic_bytes};
  static_bytes_allowed = static_limit;
  // Each host thread has the segment at another address, but with the same layout.
  static const Range first_segment = find_image().thread_locals;
  static const size_t array_offset = dynamic_array.begin - first_segment.begin;
  shared_segment = {dynamic_array.begin - array_offset, first_segment.bytes};
  histories.resize(shared_segment.bytes);
}

void check_shared_access(const void* address, size_t bytes, Access access) {
  const bool is_dynamic = dynamic_array.contains(address);
  if (is_dynamic && !dynamic_part.contains(address, bytes)) {
    fail("out-of-bounds %s of %zu bytes at offset %zu of %zu bytes of dynamic shared memory",
         name_of(access), bytes, uintptr_t(address) - dynamic_part.begin, dynamic_part.bytes);
  }
  const size_t first = uintptr_t(address) - shared_segment.begin;
  const size_t step = (first | bytes) % 4 == 0 ? 4 : 1;
  for (size_t offset = first; offset < first + bytes; offset += step) {
    History& history = histories[offset];
    if (history.used_bytes == 0) {
      used_offsets.push_back(offset);
      if (!is_dynamic) static_bytes_used += step;
    }
    history.used_bytes = std::max<uint8_t>(history.used_bytes, step);
    record(history, access);
  }
  if (static_bytes_used > static_bytes_allowed) {
    fail("static and dynamic shared memory together exceed the device's limit");
  }
}

void poison_used_shared_memory() {
  for (const size_t offset : used_offsets) {
    poison(reinterpret_cast<void*>(shared_segment.begin + offset), histories[offset].used_bytes);
    histories[offset].used_bytes = 0;
  }
  used_offsets.clear();
  static_bytes_used = 0;
}

}  // namespace emulator
