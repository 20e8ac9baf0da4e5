// Poisoned allocations whose exact bounds can be found from any address in constant time.
#pragma once

#include "image.h"

namespace emulator {

// Null if there is no room.
void* allocate_device(size_t bytes);
void free_device(void* address);

// Lets kernels use memory from another allocator, such as NumPy's, for the next few operators.
void lend_to_device(Range range);

bool in_device_heap(const void* address);

// The allocation that an address in the heap belongs or is nearest to; empty if that was freed.
Range nearest_allocation(const void* address);

}  // namespace emulator
