// Checks every load and store in the .cu files. They are compiled with g++'s sanitizer
// instrumentation but linked without its runtime, so the calls that it inserts arrive here.
#include <cassert>

#include "counts.h"
#include "device_memory.h"
#include "scheduler.h"
#include "shared_memory.h"

namespace emulator {
namespace {

const Range constants = find_image().mapped;

void check_global_access(const void* address, size_t bytes, Access access) {
  const bool on_heap = in_device_heap(address);
  if (!on_heap && (is_kernel_parameter(address) || constants.contains(address))) return;
  if (is_counting && bytes > 0) count_access(address, bytes, access != Access::kRead);
  if (!on_heap) {
    if (is_device_memory(address, bytes)) return;
    fail("out-of-bounds %s of %zu bytes at %p, which is not device memory", name_of(access), bytes,
         address);
  }
  const Range allocation = nearest_allocation(address);
  if (allocation.contains(address, bytes)) return;
  if (allocation.bytes == 0) {
    fail("out-of-bounds %s of %zu bytes in freed or unallocated memory", name_of(access), bytes);
  }
  fail("out-of-bounds %s of %zu bytes at offset %td of an allocation of %zu bytes", name_of(access),
       bytes, ptrdiff_t(uintptr_t(address) - allocation.begin), allocation.bytes);
}

inline void check_access(const void* address, size_t bytes, Access access) {
  if (on_fiber_stack(address)) return;
  if (!in_kernel()) {
    if (in_device_heap(address)) fail("%s of device memory by host code", name_of(access));
  } else if (shared_segment.contains(address, bytes)) {
    check_shared_access(address, bytes, access);
  } else {
    check_global_access(address, bytes, access);
  }
}

void check_volatile(const void* address, size_t bytes) {
  if (in_kernel()) yield();  // The thread may be polling.
  check_access(address, bytes, Access::kVolatile);
}

// How the undefined-behaviour sanitizer's descriptions of a check begin.
struct Site {
  const char* file;
  unsigned line;
};

}  // namespace

void check_atomic(const void* address, size_t bytes) {
  if (on_fiber_stack(address)) fail("atomic on a thread's local memory");
  check_access(address, bytes, Access::kAtomic);
}

#define ACCESS_HOOKS(bytes)                          \
  void __tsan_read##bytes(void* address) {           \
    check_access(address, bytes, Access::kRead);     \
  }                                                  \
  void __tsan_write##bytes(void* address) {          \
    check_access(address, bytes, Access::kWrite);    \
  }                                                  \
  void __tsan_volatile_read##bytes(void* address) {  \
    check_volatile(address, bytes);                  \
  }                                                  \
  void __tsan_volatile_write##bytes(void* address) { \
    check_volatile(address, bytes);                  \
  }

// Host code in the .cu files has atomics of its own, in shared_ptr and in guarded statics.
#define ATOMIC_HOOKS(bits, T)                                \
  T __tsan_atomic##bits##_load(T* at, int) {                 \
    return __atomic_load_n(at, __ATOMIC_SEQ_CST);            \
  }                                                          \
  void __tsan_atomic##bits##_store(T* at, T value, int) {    \
    __atomic_store_n(at, value, __ATOMIC_SEQ_CST);           \
  }                                                          \
  T __tsan_atomic##bits##_exchange(T* at, T value, int) {    \
    return __atomic_exchange_n(at, value, __ATOMIC_SEQ_CST); \
  }                                                          \
  T __tsan_atomic##bits##_fetch_add(T* at, T value, int) {   \
    return __sync_fetch_and_add(at, value);                  \
  }                                                          \
  T __tsan_atomic##bits##_fetch_or(T* at, T value, int) {    \
    return __sync_fetch_and_or(at, value);                   \
  }

extern "C" {

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
ATOMIC_HOOKS(8, uint8_t)
ATOMIC_HOOKS(32, uint32_t)
ATOMIC_HOOKS(64, uint64_t)

void __tsan_read_range(void* address, size_t bytes) {
  check_access(address, bytes, Access::kRead);
}

void __tsan_write_range(void* address, size_t bytes) {
  check_access(address, bytes, Access::kWrite);
}

void __tsan_init() {}

void __tsan_vptr_update(void*, void*) {}

void __ubsan_handle_type_mismatch_v1_abort(const Site* site, void* address) {
  fail("misaligned address %p at %s:%u", address, site->file, site->line);
}

void __ubsan_handle_out_of_bounds_abort(const Site* site, intptr_t index) {
  fail("out-of-bounds array index %td at %s:%u", index, site->file, site->line);
}

void __ubsan_handle_shift_out_of_bounds_abort(const Site* site, intptr_t, intptr_t distance) {
  fail("shift by %td bits at %s:%u", distance, site->file, site->line);
}

void __ubsan_handle_divrem_overflow_abort(const Site* site, intptr_t, intptr_t) {
  fail("integer division by zero at %s:%u", site->file, site->line);
}

// The linker sends failed assertions here.
void __wrap___assert_fail(const char* condition, const char* file, unsigned line, const char*) {
  fail("device-side assert `%s` at %s:%u", condition, file, line);
}

}  // extern "C"

}  // namespace emulator
