// Which points are in a window, on every device. torchops/direct/_reach.py has the same rules, and
// their reasons.
#pragma once

#include <cmath>

#include "direct/window.h"

namespace torchops::direct {

constexpr double kPiSquared = 9.869604401089358;

// How many whole steps of `scale` stay within a squared distance, on an axis of `size` points.
template <class T>
TORCHOPS_INLINE int64_t steps_within(T squared_distance, T scale, int64_t size) {
  const T steps = std::sqrt(squared_distance) / scale;
  if (scale == 0 || steps >= static_cast<T>(size - 1)) return size - 1;
  return steps > 0 ? static_cast<int64_t>(steps) : 0;
}

template <class T>
TORCHOPS_INLINE int64_t separable_radius(T scale, int64_t size) {
  return steps_within(static_cast<T>(1.5 * kPiSquared), scale, size);
}

// The squared radius of the window, in sigmas.
template <class T>
TORCHOPS_INLINE T window_reach(int axes, const T* scales) {
  T least = scales[0];
  for (int axis = 1; axis < axes; ++axis) {
    least = scales[axis] < least ? scales[axis] : least;
  }
  return static_cast<T>(kPiSquared + axes * 4.0 / 3) + (least > 1 ? least * least - 1 : 0);
}

// The rows of one point's window that lie in the grid. A row runs along the last axis.
template <class T>
class WindowRows {
 public:
  // `row` numbers the grid's rows, with the last of the other axes running fastest.
  TORCHOPS_INLINE WindowRows(const Grid& grid, const T* scales, int64_t row)
      : grid_(grid), scales_(scales), reach_(window_reach(grid.axes, scales)) {
    for (int axis = grid.axes - 2; axis >= 0; --axis) {
      const int64_t size = grid.sizes[axis];
      const int64_t before = row % size;
      const int64_t after = size - 1 - before;
      const int64_t radius = steps_within(reach_, scales[axis], size);
      low_[axis] = static_cast<int32_t>(radius < before ? -radius : -before);
      high_[axis] = static_cast<int32_t>(radius < after ? radius : after);
      row /= size;
    }
  }

  // Calls visit(shift, squared, radius) for each: how far it lies by the grid's strides and in
  // squared sigmas, and how far the window reaches along it.
  template <class Visit>
  TORCHOPS_INLINE void for_each(Visit visit) {
    const int last = grid_.axes - 1;
    for (int axis = 0; axis < last; ++axis) {
      offsets_[axis] = low_[axis];
    }
    do {
      int64_t shift = 0;
      T squared = 0;
      for (int axis = 0; axis < last; ++axis) {
        const T distance = offsets_[axis] * scales_[axis];
        shift += offsets_[axis] * grid_.strides[axis];
        squared += distance * distance;
      }
      if (squared <= reach_) {
        visit(shift, squared, steps_within(reach_ - squared, scales_[last], grid_.sizes[last]));
      }
    } while (advance());
  }

  // Of the row that is being visited, on any axis but the last.
  TORCHOPS_INLINE int32_t offset(int axis) const { return offsets_[axis]; }

 private:
  TORCHOPS_INLINE bool advance() {
    for (int axis = grid_.axes - 2; axis >= 0; --axis) {
      if (++offsets_[axis] <= high_[axis]) return true;
      offsets_[axis] = low_[axis];
    }
    return false;
  }

  const Grid& grid_;
  const T* scales_;
  T reach_;
  int32_t low_[kMaxAxes];
  int32_t high_[kMaxAxes];
  int32_t offsets_[kMaxAxes];
};

}  // namespace torchops::direct
