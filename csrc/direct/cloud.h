// Gaussian sums between any points. cpu/ and cuda/ each define every function here. T is float or
// double, and every array holds T.
//
// A pair of points weighs exp(-excess / 2), where the excess is their squared distance less both
// their shifts, and nothing where that is beyond the cloud's reach. With each target shifted by the
// squared distance to its nearest source, no target is too far away to have a weight of 1.
#pragma once

#include "common/channels.h"

namespace torchops::direct {

template <class T>
struct Points {
  int64_t count;           // in each item
  Channels positions;      // (items, D, count)
  const uint8_t* present;  // (items, count)
  // (items, count), or null for the order given. Any order gives the same sums up to rounding, but
  // only one that keeps near points together lets them skip far ones.
  const int32_t* order;
  const T* shifts;  // (items, count), or null for zeros
};

template <class T>
struct Cloud {
  int64_t items;
  Points<T> source;
  Points<T> target;
  T reach;

  TORCHOPS_INLINE int dims() const { return source.positions.count; }
};

// Values at one side's points. A cloud of one item serves a whole batch, as so many more channels.
struct Values {
  Channels channels;
  int64_t groups;  // batch items for each of the cloud's

  TORCHOPS_INLINE int count() const { return static_cast<int>(groups * channels.count); }

  template <class T>
  TORCHOPS_INLINE T* at(int64_t item, int channel, int64_t point) const {
    if (groups == 1) return channels.at<T>(item, channel, point);
    return channels.at<T>(channel / channels.count, channel % channels.count, point);
  }
};

// Writes the order of a k-d tree, as tree.h lays it out, with absent points last.
template <class T>
void sort_points(int64_t items, const Points<T>& points, int32_t* order);

// (items, targets): the squared distance to the nearest source, up to the cloud's reach. It is 0
// for an absent target, and in place of infinity.
template <class T>
void find_nearest(const Cloud<T>& cloud, T* squared_distances);

// The output is 0 at absent targets. A source out of reach adds nothing, even if it holds NaN.
template <class T>
void cloud_sum(const Cloud<T>& cloud, const Values& data, const Values& output, bool normalize);

// (items, D, targets): the gradient of <cotangent, unnormalised sum of data> in the targets.
template <class T>
void target_gradient(const Cloud<T>& cloud, const Values& cotangent, const Values& data,
                     T* gradient);

}  // namespace torchops::direct
