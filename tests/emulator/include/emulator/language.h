// CUDA's keywords and built-in variables.
#pragma once

#include <cassert>
#include <cstdio>
#include <cstring>

#include "emulator/core.h"

// Inlining everything, as nvcc does, also shows the memory checks the structs that are passed by
// value.
#define __global__ __attribute__((flatten))
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) assert(condition)
#define __builtin_assume_aligned(pointer, ...) ((void*)(pointer))

// Blocks run one at a time on the launching thread. The runtime knows shared memory by its lying
// in the library's thread-local segment.
#define __shared__ thread_local

// The scheduler writes these, but each fiber only ever sees one value.
extern const emulator::Index3 threadIdx asm("emulator_thread_index");
extern const emulator::Index3 blockIdx asm("emulator_block_index");
extern const emulator::Index3 blockDim asm("emulator_block_size");
extern const emulator::Index3 gridDim asm("emulator_grid_size");
constexpr int warpSize = 32;

[[noreturn]] inline void __trap() {
  emulator::fail("trap");
}

// Every write is visible at once here, so a missing fence goes unnoticed.
inline void __threadfence() {
  asm volatile("" ::: "memory");
}

inline void __threadfence_block() {
  __threadfence();
}

#define EMULATOR_LOAD(name)  \
  template <class T>         \
  T name(const T* address) { \
    return *address;         \
  }
EMULATOR_LOAD(__ldg)
EMULATOR_LOAD(__ldca)
EMULATOR_LOAD(__ldcg)
EMULATOR_LOAD(__ldcs)
EMULATOR_LOAD(__ldcv)
EMULATOR_LOAD(__ldlu)
#undef EMULATOR_LOAD

#define EMULATOR_STORE(name)             \
  template <class T, class Value>        \
  void name(T* address, Value&& value) { \
    *address = value;                    \
  }
EMULATOR_STORE(__stcg)
EMULATOR_STORE(__stcs)
EMULATOR_STORE(__stwb)
EMULATOR_STORE(__stwt)
#undef EMULATOR_STORE
