// From positions to the keys, weights and ranks of a chunk of points.
#pragma once

#include "lattice/cpu/tiling.h"

namespace torchops::lattice {

struct alignas(64) ChunkKeys {
  Key values[kMaxCorners][kChunk];
};

inline const uint8_t* chunk_mask(const PointSet& set, int64_t points, const Chunk& chunk) {
  return set.mask ? set.mask + chunk.item * points + chunk.begin : nullptr;
}

// Writes the chunk's weights and ranks into `set`, and its cells unless `cells` is null. The keys
// leave out the item, and those of a masked point mean nothing.
void locate_chunk(const Topology& topology, int side, const PointSet& set,
                  const Embedding& embedding, const Chunk& chunk, ChunkKeys& keys, int64_t* cells);

}  // namespace torchops::lattice
