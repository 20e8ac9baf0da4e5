// Channel-first tensors, (B, C, *S), as kernels see them.
#pragma once

#include <algorithm>

#include "bindings/tensors.h"
#include "common/channels.h"

namespace torchops {

inline int64_t point_count(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  int64_t count = 1;
  for (size_t axis = 2; axis < sizes.size(); ++axis) {
    count *= sizes[axis];
  }
  return count;
}

// The shape (batch, channels, *S), with S from `like`.
inline Shape shape_like(const Tensor& like, int64_t batch, int64_t channels) {
  Shape shape = shape_of(like);
  shape[0] = batch;
  shape[1] = channels;
  return shape;
}

// A tensor seen as (batch, channels, points). It is copied only if its points have no one stride.
struct ChannelsOf {
  Tensor tensor;
  Channels view;

  explicit ChannelsOf(const Tensor& source) : tensor(source) {
    require(source.size(1) <= INT32_MAX, "the number of channels must be below 2^31");
    if (source.dim() != 3) {
      tensor = allocating(source, [&] { return torch::stable::flatten(source, 2, -1); });
    }
    view = {const_cast<void*>(tensor.const_data_ptr()),
            float_dtype(tensor),
            static_cast<int>(tensor.size(1)),
            tensor.stride(0),
            tensor.stride(1),
            tensor.stride(2)};
  }
};

inline Tensor allocate_channels(const Shape& shape, ScalarType type, bool channels_last) {
  if (!channels_last) return allocate(shape, type);
  Shape strides(shape.size(), 1);
  int64_t stride = std::max<int64_t>(shape[1], 1);
  for (size_t axis = shape.size() - 1; axis >= 2; --axis) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  strides[0] = stride;
  return allocate(shape, strides, type);
}

inline Tensor dense(const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  return allocating(tensor, [&] { return torch::stable::contiguous(tensor); });
}

}  // namespace torchops
