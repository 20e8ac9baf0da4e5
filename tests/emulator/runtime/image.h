// Where the library or program that holds the emulator lies in memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace emulator {

struct Range {
  uintptr_t begin = 0;
  size_t bytes = 0;

  bool contains(const void* address, size_t length = 1) const {
    const uintptr_t offset = uintptr_t(address) - begin;
    return offset < bytes && length <= bytes - offset;
  }
};

struct Image {
  const char* path;  // Empty for a program.
  uintptr_t load_bias;
  Range mapped;         // Code, constants and __device__ variables.
  Range thread_locals;  // The calling thread's, once it has used one.
};

Image find_image();

}  // namespace emulator
