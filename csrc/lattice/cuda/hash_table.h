// One open-addressing table of vertices for the whole batch. A single atomicCAS publishes a key,
// so no thread ever waits for another.
#pragma once

#include "common/cuda/launch.h"
#include "lattice/simplex.h"

namespace torchops::lattice {

// All bits set means empty.
struct alignas(16) Slot {
  unsigned long long key;
  uint32_t first_corner;  // the lowest point_id * (D+1) + corner on this vertex, which owns it
  int32_t vertex;
};

constexpr uint32_t kNoSlot = ~0u;

struct HashTable {
  Slot* slots;
  uint32_t size;

  // At most two thirds full, even if no two corners share a vertex.
  static int64_t size_for(int64_t corners) { return corners + corners / 2 + 1; }

  __device__ uint32_t home(Key key) const { return (hash_key(key) >> 32) * size >> 32; }
  __device__ uint32_t after(uint32_t slot) const { return slot + 1 == size ? 0 : slot + 1; }

  // The whole warp calls this, with ascending `corner`s; idle lanes pass kNoKey. Neighbouring
  // points share most vertices, so only the first lane with each key goes to memory.
  __device__ uint32_t insert(Key key, uint32_t corner) const {
    const unsigned long long bits = key;
    const int leader = __ffs(__match_any_sync(cuda::kWholeWarp, bits)) - 1;
    uint32_t slot = kNoSlot;
    if (key != kNoKey && leader == static_cast<int>(threadIdx.x % cuda::kWarpSize)) {
      for (slot = home(key);; slot = after(slot)) {
        const Key before = atomicCAS(&slots[slot].key, ~0ull, bits);
        if (before == kNoKey || before == key) break;
      }
      atomicMin(&slots[slot].first_corner, corner);
    }
    return __shfl_sync(cuda::kWholeWarp, slot, leader);
  }

  // Returns 0 if the key is missing.
  __device__ int32_t find(Key key) const {
    for (uint32_t index = home(key);; index = after(index)) {
      const Slot slot = slots[index];
      if (slot.key == key) return slot.vertex;
      if (slot.key == kNoKey) return 0;
    }
  }
};

}  // namespace torchops::lattice
