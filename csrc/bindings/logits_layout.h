// Fits tensors of any strides to the kernels' (outer, classes, inner) arrays. A dense tensor, with
// its axes in any order, is used where it lies.
#pragma once

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "bindings/tensors.h"
#include "logits/kernels.h"

namespace torchops::logits {

// A shape, and the order in which its axes lie in memory, outermost first.
class Arrangement {
 public:
  static Arrangement contiguous(const Shape& sizes) {
    Shape order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    return {sizes, order};
  }

  // The arrangement of `torch.empty_like(tensor)`.
  static Arrangement like(const Tensor& tensor) {
    Arrangement result = contiguous(shape_of(tensor));
    const auto strides = tensor.strides();
    std::stable_sort(result.order_.begin(), result.order_.end(),
                     [&](int64_t a, int64_t b) { return strides[a] > strides[b]; });
    result.strides_ = result.dense_strides();
    if (!result.describes(tensor)) {
      return like(allocating(tensor, [&] { return torch::stable::empty_like(tensor); }));
    }
    result.strides_.assign(strides.begin(), strides.end());  // Axes of size 1 may differ.
    return result;
  }

  const Shape& sizes() const { return sizes_; }

  Geometry around(int64_t axis) const {
    Geometry geometry{1, static_cast<int>(sizes_[axis]), 1};
    int64_t* side = &geometry.outer;
    for (const int64_t other : order_) {
      if (other == axis) {
        side = &geometry.inner;
      } else {
        *side *= sizes_[other];
      }
    }
    return geometry.rows() > 0 ? geometry : Geometry{0, geometry.classes, 1};
  }

  Arrangement with_innermost(int64_t axis) const {
    Shape order = order_;
    std::erase(order, axis);
    order.push_back(axis);
    return {sizes_, order};
  }

  Arrangement without(int64_t axis) const {
    Shape sizes = sizes_;
    Shape order = order_;
    sizes.erase(sizes.begin() + axis);
    std::erase(order, axis);
    for (int64_t& other : order) {
      other -= other > axis;
    }
    return {sizes, order};
  }

  Tensor empty(ScalarType type) const { return allocate(sizes_, strides_, type); }

  // The tensor itself if it is arranged this way, and otherwise a copy that is.
  Tensor fit(const Tensor& tensor, int alignment = 1) const {
    require(shape_of(tensor) == sizes_, "the shapes do not match");
    const auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    if (describes(tensor) && address % alignment == 0) return tensor;
    Tensor copy = empty(tensor.scalar_type());
    torch::stable::copy_(copy, tensor);
    return copy;
  }

 private:
  Arrangement(Shape sizes, Shape order)
      : sizes_(std::move(sizes)), order_(std::move(order)), strides_(dense_strides()) {}

  Shape dense_strides() const {
    Shape result(sizes_.size());
    int64_t stride = 1;
    for (auto axis = order_.rbegin(); axis != order_.rend(); ++axis) {
      result[*axis] = stride;
      stride *= std::max<int64_t>(sizes_[*axis], 1);
    }
    return result;
  }

  bool describes(const Tensor& tensor) const {
    if (tensor.numel() == 0) return true;
    const auto actual = tensor.strides();
    return std::ranges::all_of(
        order_, [&](int64_t axis) { return sizes_[axis] == 1 || actual[axis] == strides_[axis]; });
  }

  Shape sizes_;
  Shape order_;
  Shape strides_;
};

// Comes before anything is allocated.
inline const Tensor& with_checked_classes(const Tensor& input, int64_t axis) {
  if (axis < 0 || axis >= input.dim()) throw std::out_of_range("the class axis is out of range");
  if (input.size(axis) > kMaxClasses) {
    throw std::invalid_argument("input must have at most " + std::to_string(kMaxClasses) +
                                " classes, got " + std::to_string(input.size(axis)));
  }
  return input;
}

// The gap after each row of a matrix such as `padded[:, :classes]`, if the kernels can skip it.
inline int64_t row_gap(const Tensor& input) {
  if (!kSkipsRowGaps || input.dim() != 2 || input.size(0) < 2 || input.stride(1) != 1) return 0;
  const bool is_aligned = reinterpret_cast<uintptr_t>(input.const_data_ptr()) % kAlignment == 0;
  return is_aligned ? std::max<int64_t>(input.stride(0) - input.size(1), 0) : 0;
}

// How an operator's kernels see its full-size tensors, and how it hands such tensors back.
struct Layout {
  Arrangement results;
  Arrangement working;
  Geometry geometry;

  // With a `gap` from `row_gap`, the input is used where it lies, and is the only such tensor.
  Layout(const Tensor& input, int64_t axis, int64_t gap = 0)
      : results(gap ? Arrangement::contiguous(shape_of(with_checked_classes(input, axis)))
                    : Arrangement::like(with_checked_classes(input, axis))),
        working(results) {
    if (needs_contiguous_rows(results.around(axis))) working = results.with_innermost(axis);
    geometry = working.around(axis);
    geometry.gap = gap;
  }

  Tensor fit(const Tensor& tensor) const { return working.fit(tensor, kAlignment); }
};

inline Source source(const Tensor& tensor) {
  return {tensor.const_data_ptr(), float_dtype(tensor)};
}

inline Sink sink(const Tensor& tensor) {
  return {tensor.mutable_data_ptr(), float_dtype(tensor)};
}

inline bool holds_labels(const Tensor& target) {
  const ScalarType type = target.scalar_type();
  return type == ScalarType::Long || type == ScalarType::Int || type == ScalarType::Short ||
         type == ScalarType::Byte;
}

inline Labels labels_of(const Tensor& dense, int64_t ignored) {
  require(holds_labels(dense), "expected class indices");
  return {dense.const_data_ptr(), static_cast<int>(dense.element_size()), ignored};
}

inline void require_same_device(const Tensor& first, const Tensor& other) {
  require(first.device() == other.device(), "all tensors must be on one device");
}

}  // namespace torchops::logits
