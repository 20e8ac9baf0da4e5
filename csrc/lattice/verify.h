// Where the bounding box has more than 2^63 cells, a key is only a hash of its vertex. The build
// runs on those hashes all the same, and these checks then compare every match in full.
//
// `cells` has D+1 numbers per point: for each axis the floor of u and the rank, then the item.
// A witness of a vertex is any of its corners, as point_id * (D+1) + corner.
#pragma once

#include "lattice/kernels.h"

namespace torchops::lattice {

constexpr int kRankBits = 6;

TORCHOPS_INLINE int64_t pack_cell(double cell, double rank) {
  return static_cast<int64_t>(cell) * (1 << kRankBits) + static_cast<int64_t>(rank);
}

struct Verifier {
  Topology topology;
  const int64_t* cells;
  const int32_t* spill_vertices;  // the vertex of each table row past the vertices' own
  int32_t* witnesses;             // (vertices + 1)

  static constexpr int kNoAxis = -1;

  // Calls visit(vertex, witness) for each corner of a point, unless it is masked.
  template <class Visit>
  TORCHOPS_INLINE void for_each_corner(int64_t point_id, Visit visit) const {
    const int corners = topology.dims + 1;
    const int64_t first_query = topology.point_id(kQueries, 0, 0);
    const int side = point_id < first_query ? kPoints : kQueries;
    const int64_t count = side == kPoints ? topology.points[kPoints] : topology.points[kQueries];
    const int64_t index = side == kPoints ? point_id : point_id - first_query;
    const int32_t* rows = topology.corners_of(side) + index / count * corners * count;
    for (int corner = 0; corner < corners; ++corner) {
      const int32_t row = rows[corner * count + index % count];
      if (row == 0) return;
      visit(row <= topology.vertices ? row : spill_vertices[row - topology.vertices - 1],
            static_cast<int32_t>(point_id * corners + corner));
    }
  }

  // Whether `to` lies exactly one step from `from` along a blur axis, or on it for kNoAxis.
  TORCHOPS_INLINE bool is_step(int32_t from, int32_t to, int blur_axis) const {
    const int dims = topology.dims;
    const int from_corner = from % (dims + 1);
    const int to_corner = to % (dims + 1);
    const int64_t* from_cell = cells + (from - from_corner);
    const int64_t* to_cell = cells + (to - to_corner);
    int64_t mismatch = from_cell[dims] ^ to_cell[dims];
    for (int axis = 0; axis < dims; ++axis) {
      const int step = blur_axis == axis || blur_axis == dims;
      mismatch |=
          (coordinate(from_cell[axis], from_corner) + step) ^ coordinate(to_cell[axis], to_corner);
    }
    return mismatch == 0;
  }

  TORCHOPS_INLINE bool corners_are_right(int64_t point_id) const {
    bool right = true;
    for_each_corner(point_id, [&](int32_t vertex, int32_t witness) {
      right &= is_step(witness, witnesses[vertex], kNoAxis);
    });
    return right;
  }

  TORCHOPS_INLINE bool neighbors_are_right(int64_t vertex) const {
    bool right = true;
    for (int axis = 0; axis <= topology.dims; ++axis) {
      const int32_t next = topology.next_along(axis)[vertex];
      if (next != 0) right &= is_step(witnesses[vertex], witnesses[next], axis);
    }
    return right;
  }

  TORCHOPS_INLINE static int64_t coordinate(int64_t packed, int corner) {
    return (packed >> kRankBits) + ((packed & ((1 << kRankBits) - 1)) < corner);
  }
};

}  // namespace torchops::lattice
