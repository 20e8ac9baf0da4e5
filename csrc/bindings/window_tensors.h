// Tensors as the window's kernels see them.
#pragma once

#include "bindings/channel_first.h"
#include "direct/window.h"

namespace torchops::direct {

// The kernels take one type throughout, and batch size 1 for what the items share.
inline void require_like(const Tensor& tensor, const Tensor& data, int64_t channels) {
  const bool is_shared = tensor.dim() >= 1 && tensor.size(0) == 1;
  require(shape_of(tensor) == shape_like(data, is_shared ? 1 : data.size(0), channels) &&
              tensor.scalar_type() == data.scalar_type(),
          "the window does not fit the data");
}

// Holds the copies that a Window points into.
class WindowOf {
 public:
  // `data` gives the grid, the batch size and the type.
  WindowOf(const Tensor& data, const OptionalTensor& guide, const Tensor& scales,
           const OptionalTensor& mask)
      : scales_(dense(scales)), batch_(data.dim() ? data.size(0) : 0) {
    require(
        data.dim() >= 3 && data.dim() - 2 <= kMaxAxes && data.scalar_type() == compute_type(data),
        "data must be (B, C, *S) with at most 32 spatial axes, in float32 or float64");
    grid_.axes = data.dim() - 2;
    grid_.points = 1;
    for (int axis = grid_.axes - 1; axis >= 0; --axis) {
      grid_.sizes[axis] = data.size(axis + 2);
      grid_.strides[axis] = grid_.points;
      grid_.points *= grid_.sizes[axis];
      require(grid_.sizes[axis] <= INT32_MAX, "an axis must have fewer than 2^31 points");
    }
    if (guide) {
      require(guide->dim() == data.dim() && guide->size(1) <= kMaxAxes - grid_.axes,
              "a window has at most 32 spatial axes and guide channels together");
      require_like(*guide, data, guide->size(1));
      guide_.emplace(*guide);
      if (guide->size(0) != batch_) guide_->view.batch_stride = 0;
    }
    const int64_t features = grid_.axes + (guide ? guide->size(1) : 0);
    require(scales.dim() == 2 && scales.size(1) == features && fits_batch(scales) &&
                scales.scalar_type() == data.scalar_type(),
            "the window needs a scale for each feature, of the data's type");
    if (!mask) return;
    require(mask->dim() >= 1 && fits_batch(*mask) && mask->scalar_type() == ScalarType::Bool &&
                mask->numel() == mask->size(0) * grid_.points,
            "the mask does not fit the data");
    mask_ = dense(*mask);
  }

  template <class T>
  Window<T> view() const {
    return {grid_, batch_, guide_ ? guide_->view : Channels{}, per_item<T>(scales_),
            mask_ ? per_item<uint8_t>(*mask_) : PerItem<uint8_t>{}};
  }

 private:
  bool fits_batch(const Tensor& tensor) const {
    return tensor.size(0) == 1 || tensor.size(0) == batch_;
  }

  template <class Value>
  static PerItem<Value> per_item(const Tensor& tensor) {
    return {pointer<const Value>(tensor), tensor.size(0) > 1 ? tensor.numel() / tensor.size(0) : 0};
  }

  Grid grid_{};
  Tensor scales_;
  int64_t batch_;
  std::optional<ChannelsOf> guide_;
  OptionalTensor mask_;
};

}  // namespace torchops::direct
