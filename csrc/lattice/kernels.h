// What a device implements: cpu/ and cuda/ each define every function here.
//
// A lattice has `items` independent parts, and two sides: its points and its queries. Data may
// have `groups` times as many batch items, if one item's lattice is shared by the whole batch.
// T is float or double.
#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <optional>

#include "common/channels.h"
#include "lattice/simplex.h"

namespace torchops::lattice {

constexpr int kPoints = 0;
constexpr int kQueries = 1;

// Which vertices exist and how they connect. Vertices are numbered from 1, and row 0 of a table
// holds zeros: it stands for a missing neighbour, and for the corners of a masked point.
struct Topology {
  int dims;
  int64_t items;
  int64_t points[2];           // per item, on each side
  int64_t vertices = 0;        // over all items
  int32_t* corners = nullptr;  // for each side, (items, D+1, points): the table row of each corner
  // (D+1, 2, vertices + 1): the next and the previous vertex on each axis. For the second, the
  // CPU has a list of chains instead.
  int32_t* neighbors = nullptr;
  int32_t* schedule = nullptr;  // how this device splats; the format is its own

  TORCHOPS_INLINE int64_t corner_count(int side) const { return items * (dims + 1) * points[side]; }

  TORCHOPS_INLINE int64_t corner_count() const {
    return corner_count(kPoints) + corner_count(kQueries);
  }

  TORCHOPS_INLINE int32_t* corners_of(int side) const {
    return corners + (side == kQueries ? corner_count(kPoints) : 0);
  }

  TORCHOPS_INLINE int32_t* next_along(int axis) const {
    return neighbors + 2 * axis * (vertices + 1);
  }

  TORCHOPS_INLINE int32_t* previous_along(int axis) const {
    return next_along(axis) + vertices + 1;
  }

  // Numbers the points of both sides in one sequence.
  TORCHOPS_INLINE int64_t point_id(int side, int64_t item, int64_t point) const {
    return side == kPoints ? item * points[kPoints] + point
                           : items * points[kPoints] + item * points[kQueries] + point;
  }
};

// ---- Build ----

struct PointSet {
  Channels positions;   // (items, D, points), float32 or float64
  const uint8_t* mask;  // (items, points), or null; any byte but 0 is True, as in torch
  void* weights;        // out: (items, D+1, points), 0 where masked
  DType weight_dtype;   // float32 or float64
  uint8_t* ranks;       // out: (items, D, points), each axis's place in the stepping order
};

// The bounds of one side's unmasked positions. A NaN counts as +infinity.
struct Box {
  double low[kMaxDims];
  double high[kMaxDims];
};

using Bounds = std::array<Box, 2>;  // of each side

// Each makes an array of the finished lattice, of the given length.
struct Allocators {
  std::function<int32_t*(int64_t)> neighbors;
  std::function<int32_t*(int64_t)> schedule;
};

Box measure(const Topology& topology, int side, const PointSet& set);

// Locates all points and completes `topology`, which comes with its sizes and with room for its
// corners. Unless `cells` is null, it is filled as verify.h describes.
void connect(Topology& topology, const PointSet (&sets)[2], const Embedding& embedding,
             const Allocators& allocate, int64_t* cells);

// Both at once, where measuring first would cost another wait for the device; elsewhere it does
// nothing. It is safe for any positions, but the lattice is only right if the keys suit the bounds.
std::optional<Bounds> connect_and_measure(Topology& topology, const PointSet (&sets)[2],
                                          const Embedding& embedding, const Allocators& allocate);

// Whether no two different vertices were taken for one because their keys collided.
bool verify(const Topology& topology, const int64_t* cells);

// ---- Filter ----

// Values on the lattice: (groups, table_rows, width), channel-last.
template <class T>
struct Table {
  T* values;
  int64_t groups;
  int width;  // one that visit_width knows
};

int64_t table_rows(const Topology& topology);

template <class T>
constexpr int kMaxWidth = sizeof(T) == 4 ? 32 : 16;

// Calls `body.operator()<Width>()` with the narrowest row width that holds `channels`.
template <class T, class Body>
void visit_width(int channels, Body&& body) {
  if (channels <= 4) return body.template operator()<4>();
  if constexpr (sizeof(T) == 4) {
    if (channels <= 8) return body.template operator()<8>();
    if (channels <= 16) return body.template operator()<16>();
    if (channels <= 24) return body.template operator()<24>();
  }
  body.template operator()<kMaxWidth<T>>();
}

// One side of a lattice, with the weights to use for it.
template <class T>
struct Side {
  int index;
  const T* weights;                // (items, D+1, points)
  const uint8_t* ranks = nullptr;  // (items, D, points)
};

// What stands for each point in a table's row: its channels, zeros, and one last value.
template <class T>
struct PointRows {
  Channels data;
  bool ones = false;        // the last value is 1, which makes that column the normaliser
  const T* last = nullptr;  // or it comes from this (batch, points) array
};

// Splats, table[corner] = sum of scale * gain * weight * row, and blurs with [1/4, 1/2, 1/4] along
// each axis in turn. `gain` is (items, points), or null.
template <class T>
void spread(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
            bool reverse, T scale, const Table<T>& table);

// output = sum of weight * table[corner], divided by its last column if `normalize`. The
// reciprocal of that goes to `gain`, which is (items, points) or null.
template <class T>
void slice(const Topology& topology, const Side<T>& side, const Table<T>& table,
           const Channels& output, bool normalize, T* gain);

template <class T>
struct WeightGradient {
  T* values;           // (items, D+1, points), or (items, D, points) for positions; may be null
  bool for_positions;  // carries the gradient on through `locate`
  bool accumulate;
  // If set, the rows are the cotangent of a normalised slice. This (batch, points) array receives
  // the last value of the rows which, splatted with that slice's gain, give the table's cotangent.
  T* normalizer_cotangent = nullptr;
};

// The gradient of the weights is <row, table[corner]>, summed over the groups.
// For a normalised slice y = r * sum_k w_k L_k, with r = 1 / sum_k w_k n_k, the gradient of <g, y>
// in w_k is r * (<g, L_k> - <g, y> n_k), and <g, y> = r * sum_k w_k <g, L_k>.
template <class T>
void weight_gradient(const Topology& topology, const Side<T>& side, const PointRows<T>& rows,
                     const Table<T>& table, const WeightGradient<T>& gradient);

// The factors that make one step of the blur as wide as a unit Gaussian.
template <class T>
struct AxisScales {
  T values[kMaxDims];

  explicit AxisScales(int dims) : values() {
    for (int axis = 0; axis < dims; ++axis) {
      values[axis] = static_cast<T>(std::sqrt(2.0 / 3 / ((axis + 1) * (axis + 2))));
    }
  }
};

}  // namespace torchops::lattice
