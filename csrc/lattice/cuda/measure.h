// The bounding box of the positions, on the device.
#pragma once

#include "lattice/kernels.h"

namespace torchops::lattice {

// A double as an unsigned integer of the same order, for atomicMax. 0 is below them all.
using Ordered = unsigned long long;

struct Extremes {
  Ordered high[kMaxDims];
  Ordered negated_low[kMaxDims];

  Box box() const;
};

// `extremes` is on the device, and starts as zeros.
void find_extremes(const Topology& topology, int side, const PointSet& set, Extremes* extremes);

}  // namespace torchops::lattice
