// Cooperative threads on a fixed pool of stacks. Not thread-safe: launches take turns.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 128 << 10;

// Where a suspended fiber goes on from.
using Context = void*;

extern char* const stack_pool;

inline bool on_fiber_stack(const void* address) {
  const uintptr_t offset = uintptr_t(address) - uintptr_t(stack_pool);
  return offset < kMaxThreads * kStackBytes;
}

// Tells device code from host code, on any host thread.
inline bool in_kernel() {
  return on_fiber_stack(__builtin_frame_address(0));
}

// A context that calls `entry`, which must never return, on stack number `stack`.
Context make_context(int stack, void (*entry)());

extern "C" void emulator_switch(Context* suspended, Context resumed);

}  // namespace emulator
