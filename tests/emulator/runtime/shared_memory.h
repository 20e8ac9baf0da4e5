// Bounds, poison and race detection for __shared__ variables.
#pragma once

#include <cstddef>

#include "image.h"

namespace emulator {

// The most that any GPU offers a block, and what a kernel gets without asking.
constexpr size_t kMaxSharedBytes = 227 << 10;
constexpr size_t kDefaultSharedBytes = 48 << 10;

// A volatile access is taken as racing on purpose.
enum class Access { kRead, kWrite, kAtomic, kVolatile };

const char* name_of(Access access);

// All __shared__ variables of all kernels, for the running launch.
extern Range shared_segment;

// Only the static bytes that a block touches count against `static_limit`.
void begin_shared_memory(size_t dynamic_bytes, size_t static_limit);

void check_shared_access(const void* address, size_t bytes, Access access);

// Leaves nothing for the next block to rely on.
void poison_used_shared_memory();

}  // namespace emulator
