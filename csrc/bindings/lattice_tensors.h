// Tensors as the lattice's kernels see them.
#pragma once

#include "bindings/channel_first.h"
#include "lattice/kernels.h"

namespace torchops::lattice {

// A built lattice, from its points' weights and the number of queries in each item.
inline Topology topology_of(const Tensor& weights, int64_t queries, const Tensor& corners,
                            const Tensor& neighbors, const Tensor& schedule) {
  const char* mismatch = "the lattice's tensors do not belong together";
  require(weights.dim() >= 3 && weights.size(1) >= 2 && weights.size(1) <= kMaxCorners, mismatch);
  const int dims = weights.size(1) - 1;
  const auto array = [](const Tensor& tensor) {
    return const_cast<int32_t*>(pointer<const int32_t>(tensor));
  };
  const Topology topology{dims,
                          weights.size(0),
                          {point_count(weights), queries},
                          neighbors.numel() / (2 * (dims + 1)) - 1,
                          array(corners),
                          array(neighbors),
                          array(schedule)};
  require(corners.numel() == topology.corner_count(), mismatch);
  return topology;
}

}  // namespace torchops::lattice
