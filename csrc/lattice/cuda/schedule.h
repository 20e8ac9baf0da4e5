// A view of Topology::schedule on CUDA: each side's corners, stably sorted by vertex. Splatting
// gathers along that order, so it needs no atomics and repeats bit for bit.
#pragma once

#include "lattice/kernels.h"

namespace torchops::lattice {

struct SortedCorners {
  int64_t count;
  int32_t* vertices;  // ascending; the corners of masked points come first, as vertex 0
  int32_t* corners;   // indices into the side's (items, D+1, points) arrays

  static int64_t schedule_length(const Topology& topology) { return 2 * topology.corner_count(); }

  SortedCorners(const Topology& topology, int side)
      : count(topology.corner_count(side)),
        vertices(topology.schedule + (side == kQueries ? 2 * topology.corner_count(kPoints) : 0)),
        corners(vertices + count) {}
};

}  // namespace torchops::lattice
