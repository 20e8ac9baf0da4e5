// Values at points, as the filters' kernels take them.
#pragma once

#include "common/dtype.h"
#include "common/portable.h"

namespace torchops {

// A (batch, count, points) array in the user's own layout and dtype. Strides count elements.
struct Channels {
  void* data;
  DType dtype;
  int count;
  int64_t batch_stride;
  int64_t channel_stride;
  int64_t point_stride;

  template <class Stored>
  TORCHOPS_INLINE Stored* at(int64_t batch, int64_t channel, int64_t point) const {
    return static_cast<Stored*>(data) + batch * batch_stride + channel * channel_stride +
           point * point_stride;
  }

  Channels part(int first, int length) const {
    Channels some = *this;
    visit_dtype(dtype, [&]<class Stored>() { some.data = at<Stored>(0, first, 0); });
    some.count = length;
    return some;
  }
};

// A contiguous (batch, count, points) array.
template <class T>
Channels planes_of(const T* data, int count, int64_t points) {
  const DType dtype = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  return {const_cast<T*>(data), dtype, count, count * points, points, 1};
}

// Where no point is in reach, the normalised result is 0. No epsilon: normalisers can be tiny.
template <class T>
TORCHOPS_INLINE T reciprocal_or_zero(T normalizer) {
  constexpr T kSmallestNormal = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
  return normalizer >= kSmallestNormal ? 1 / normalizer : 0;
}

}  // namespace torchops
