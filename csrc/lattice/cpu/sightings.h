// The first step of the build: each tile lists the vertices that it touches.
#pragma once

#include <vector>

#include "common/runtime.h"
#include "lattice/cpu/tiling.h"

namespace torchops::lattice {

// A tile's note that it touched a vertex. A few vertices are noted more than once by one tile.
struct Sighting {
  Key key;
  // First the sighting that this one defers to, and in the end its table row.
  int32_t link;
  // Unrelated to the fields above: in a tile's nth slot, the index of the nth sighting it made.
  int32_t nth_made;
};

// Each item's keys are split by hash into parts, which threads merge on their own.
struct Sightings {
  Buffer<Sighting> all;
  int part_bits;
  std::vector<int32_t> part_starts;  // (tiles, parts + 1): a tile's sightings are grouped by part

  int64_t parts() const { return int64_t{1} << part_bits; }
  const int32_t* starts(int64_t tile) const { return &part_starts[tile * (parts() + 1)]; }
  int32_t begin(int64_t tile) const { return starts(tile)[0]; }
  int32_t end(int64_t tile) const { return starts(tile)[parts()]; }
};

// The top bits of a hash choose the part, and those below them the place within it.
TORCHOPS_INLINE int64_t part_of(uint64_t hash, int part_bits) {
  return hash >> 32 >> (32 - part_bits);
}

// A branch would be mispredicted at each new vertex, and compilers turn `?:` into one.
TORCHOPS_INLINE int32_t choose(bool condition, int32_t if_true, int32_t if_false) {
  return if_false ^ ((if_true ^ if_false) & -static_cast<int32_t>(condition));
}

// Locates all points. Each corner receives n for its tile's nth sighting, from 1, or 0 if masked.
Sightings sight_vertices(const Topology& topology, const PointSet (&sets)[2],
                         const Embedding& embedding, int64_t* cells);

}  // namespace torchops::lattice
