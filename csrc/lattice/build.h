// Building a lattice, on whichever device the library serves.
#pragma once

#include <string>

#include "lattice/kernels.h"

namespace torchops::lattice {

// Completes `topology`, as `connect` does. `offset` shifts the lattice off the pixel grid.
// Throws std::invalid_argument for positions that cannot be located, calling them `pos_name`.
void build(Topology& topology, const PointSet (&sets)[2], bool offset, const Allocators& allocate,
           const std::string& pos_name = "pos");

}  // namespace torchops::lattice
