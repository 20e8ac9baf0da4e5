// Rows of fields, and a chunk of points as the moments' splat and slice read it.
#pragma once

#include "common/cpu/lanes.h"
#include "lattice/cpu/layout.h"
#include "lattice/cpu/lookahead.h"
#include "lattice/cpu/row.h"
#include "lattice/moments.h"

namespace torchops::lattice {

template <class V, int... Lane>
TORCHOPS_INLINE V repeat_lanes(const simd::Element<V>* field, std::integer_sequence<int, Lane...>) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<V, simd::Vec<float, 8>>) {
    return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(field));
  }
#endif
  return V{field[Lane % kFieldWidth]...};
}

// One field, in every field of a row.
template <class T, int Width>
TORCHOPS_INLINE Row<T, Width> repeated(const T* field) {
  using Values = Row<T, Width>;
  return Values::generate([&](int part) {
    return repeat_lanes<typename Values::Part>(field + part * Values::kLanes % kFieldWidth,
                                               std::make_integer_sequence<int, Values::kLanes>{});
  });
}

template <class T>
struct MomentPoints {
  Stencil<T> stencil;
  alignas(64) T rows[kChunk * kFieldWidth];
  alignas(64) T gains[kChunk];
  uint8_t order[kMaxDims][kChunk];  // the axis of each step from one corner to the next

  MomentPoints(const Topology& topology, const MomentSide<T>& side, int64_t batch,
               const Chunk& chunk)
      : stencil(topology, side.side, chunk) {
    const int64_t points = topology.points[side.side.index];
    load_rows(side.rows, batch, points, chunk, kFieldWidth, rows);
    std::fill_n(gains, kChunk, 1);
    if (side.gain) std::copy_n(side.gain + chunk.item * points + chunk.begin, chunk.count, gains);
    memset(order, 0, topology.dims * kChunk);
    for (int axis = 0; axis < topology.dims; ++axis) {
      uint8_t ranks[kChunk] = {};
      memcpy(ranks, side.side.ranks + (chunk.item * topology.dims + axis) * points + chunk.begin,
             chunk.count);
      for (int step = 0; step < topology.dims; ++step) {
        for (int point = 0; point < kChunk; ++point) {
          order[step][point] =
              ranks[point] == static_cast<uint8_t>(step) ? axis : order[step][point];
        }
      }
    }
  }

  static Lookahead lookahead(const Topology& topology, const MomentSide<T>& side, int64_t batch,
                             int64_t item) {
    const int64_t points = topology.points[side.side.index];
    Lookahead streams;
    streams.add(topology, side.side, item);
    streams.add(side.side.ranks + item * topology.dims * points, topology.dims, points);
    streams.add(side.rows.data, batch);
    if (side.rows.last) streams.add(side.rows.last + batch * points, 1, 0);
    if (side.gain) streams.add(side.gain + item * points, 1, 0);
    return streams;
  }

  // Calls visit(row, weight, the point less the corner) for each corner. `steps` has a row for each
  // axis. A tile's part of `table` outgrows the L2 cache, so a later point's rows are fetched.
  template <int Width, class Visit>
  TORCHOPS_INLINE void for_each_corner(int point, const Row<T, Width>* steps, const T* table,
                                       Visit visit) const {
    constexpr int kPointsAhead = 4;
    const int dims = stencil.corners - 1;
    const int later = std::min(point + kPointsAhead, kChunk - 1);
    Row<T, Width> offset{};
    T fraction = 0;
    for (int step = dims - 1; step >= 0; --step) {
      fraction += stencil.weights[step + 1][point];
      offset = offset + steps[order[step][point]] * fraction;
    }
    for (int corner = 0;; ++corner) {
      Row<T, Width>::prefetch(table, stencil.rows[corner][later]);
      visit(int64_t{stencil.rows[corner][point]}, stencil.weights[corner][point], offset);
      if (corner == dims) break;
      offset = offset - steps[order[corner][point]];
    }
  }
};

}  // namespace torchops::lattice
