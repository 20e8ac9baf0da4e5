// What smooth gradients are made of: the first and second moments of the displacement from a target
// to its sources, weighted by the filter. cpu/ and cuda/ each define these functions.
//
// Filtering position * data would give them too, as a difference of terms as large as the
// positions. Instead each vertex holds its moments about itself. Splat takes them about each
// corner, and blur and slice move them to a new centre, so no term exceeds the kernel's width.
#pragma once

#include "lattice/kernels.h"

namespace torchops::lattice {

// A table holds fields of this many channels: the data, and its moments on some of the axes.
constexpr int kFieldWidth = 4;

template <class T>
constexpr int kMostMomentAxes = kMaxWidth<T> / kFieldWidth - 1;

// Some consecutive position axes, and how far along them one step on each of the blur's axes goes.
template <class T>
struct MomentAxes {
  int first;
  int count;
  T steps[kMaxCorners][kMostMomentAxes<T>];

  // The inverse of `locate`'s elevation, whose columns are orthogonal.
  MomentAxes(int dims, int first_axis, int axis_count)
      : first(first_axis), count(axis_count), steps() {
    for (int index = 0; index < count; ++index) {
      const int axis = first + index;
      const double unit = std::sqrt(1.5 / ((axis + 1) * (axis + 2)));
      for (int step = 0; step <= dims; ++step) {
        const int entry = step <= axis ? 1 : step == axis + 1 ? -(axis + 1) : 0;
        steps[step][index] = static_cast<T>(step < dims ? entry * unit : -entry * unit);
      }
    }
  }
};

// One side's points, with rows of kFieldWidth values.
template <class T>
struct MomentSide {
  Side<T> side;
  PointRows<T> rows;
  const T* gain;  // (items, points), or null
};

// The sums over j of K_ij <target's row i, source's row j> (p_j - q_i)^n, with both gains.
template <class T>
struct Moments {
  MomentSide<T> source;
  MomentSide<T> target;
  int64_t groups;
  bool reverse;
  T scale;
  // These get the sums added, unless they are null: for n = 1, (items, D, points), but for the
  // first `fixed_axes`; and for n = 2, (items, D), over all targets.
  T* first;
  int fixed_axes;
  T* second;
  Channels filtered;  // receives the filter of the source's channels, if it has any
};

// The room that `add_moments` needs for up to so many axes.
template <class T>
int64_t moment_scratch_size(const Topology& topology, const Moments<T>& moments, int axes);

template <class T>
void add_moments(const Topology& topology, const Moments<T>& moments, const MomentAxes<T>& axes,
                 T* scratch);

}  // namespace torchops::lattice
