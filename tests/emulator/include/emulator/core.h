// What the stand-in headers need from the emulator's runtime.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

// NaN in all four float types, and far out of range as an index.
constexpr uint64_t kPoison = 0x7ffb7ffb7ffb7ffb;

struct Index3 {
  unsigned x, y, z;
};

// A kernel with its arguments bound.
struct KernelCall {
  const void* kernel;
  void (*invoke)(const void* closure);
  const void* closure;
  size_t closure_bytes;
};

enum class WarpOperation {
  kSync,
  kShuffle,
  kBallot,
  kMatch,
  kSum,
  kMinimum,
  kMaximum,
  kAnd,
  kOr,
  kXor
};

// Waits for the lanes in `mask`, then returns this lane's result. Only shuffles use `source`.
uint64_t warp_collective(WarpOperation operation, unsigned mask, uint64_t value, int source = 0);

// Waits for the block, then returns how many of its threads voted true.
int block_barrier(const char* file, int line, bool vote);

// Lets any other thread of the block run first.
void yield();

void check_atomic(const void* address, size_t bytes);

// Ends the launch, which then returns this message as its error.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

bool is_device_memory(const void* address, size_t bytes);

void poison(void* address, size_t bytes);

// For work that is not run as a kernel.
void count_launches(int launches, int64_t bytes);

template <class T>
uint64_t to_bits(T value) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <class T>
T from_bits(uint64_t bits) {
  T value;
  __builtin_memcpy(static_cast<void*>(&value), &bits, sizeof(T));
  return value;
}

}  // namespace emulator

#define EMULATOR_EXPORT __attribute__((visibility("default")))

// For the emulator's own accesses from code that is compiled with the memory checks.
#define EMULATOR_UNCHECKED __attribute__((no_sanitize_thread, noinline))
