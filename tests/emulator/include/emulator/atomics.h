// Atomics. Fibers never run at the same time, so a plain update is atomic.
#pragma once

#include <type_traits>

#include "emulator/core.h"

namespace emulator {

template <class T, class Update>
EMULATOR_UNCHECKED T atomic_update(T* address, Update update) {
  check_atomic(address, sizeof(T));
  const T old = *address;
  *address = update(old);
  return old;
}

}  // namespace emulator

#define EMULATOR_ATOMIC(name, T, result)                                                          \
  inline T name(T* address, T value) {                                                            \
    return emulator::atomic_update(address, [=]([[maybe_unused]] T old) -> T { return result; }); \
  }

// Yielding first lets another thread take a slot that this one has just seen empty.
#define EMULATOR_COMPARE_AND_SWAP(T)                                                               \
  inline T atomicCAS(T* address, T expected, T value) {                                            \
    emulator::yield();                                                                             \
    return emulator::atomic_update(address, [=](T old) { return old == expected ? value : old; }); \
  }

#define EMULATOR_ORDER_AND_BIT_ATOMICS(T)                  \
  EMULATOR_ATOMIC(atomicMin, T, value < old ? value : old) \
  EMULATOR_ATOMIC(atomicMax, T, value > old ? value : old) \
  EMULATOR_ATOMIC(atomicAnd, T, (old & value))             \
  EMULATOR_ATOMIC(atomicOr, T, (old | value))              \
  EMULATOR_ATOMIC(atomicXor, T, (old ^ value))

#define EMULATOR_INTEGER_ATOMICS(T)                                   \
  EMULATOR_ATOMIC(atomicAdd, T, std::make_unsigned_t<T>(old) + value) \
  EMULATOR_ATOMIC(atomicExch, T, value)                               \
  EMULATOR_COMPARE_AND_SWAP(T)                                        \
  EMULATOR_ORDER_AND_BIT_ATOMICS(T)

// The overloads that CUDA has, and no others: it cannot add or swap a signed 64-bit integer.
EMULATOR_INTEGER_ATOMICS(int)
EMULATOR_INTEGER_ATOMICS(unsigned)
EMULATOR_INTEGER_ATOMICS(unsigned long long)
EMULATOR_ORDER_AND_BIT_ATOMICS(long long)
EMULATOR_COMPARE_AND_SWAP(unsigned short)
EMULATOR_ATOMIC(atomicSub, int, unsigned(old) - value)
EMULATOR_ATOMIC(atomicSub, unsigned, old - value)
EMULATOR_ATOMIC(atomicInc, unsigned, old >= value ? 0 : old + 1)
EMULATOR_ATOMIC(atomicAdd, float, old + value)
EMULATOR_ATOMIC(atomicAdd, double, old + value)
EMULATOR_ATOMIC(atomicExch, float, value)

#undef EMULATOR_INTEGER_ATOMICS
#undef EMULATOR_ORDER_AND_BIT_ATOMICS
#undef EMULATOR_COMPARE_AND_SWAP
#undef EMULATOR_ATOMIC
