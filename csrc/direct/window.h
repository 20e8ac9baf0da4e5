// Gaussian sums over a grid, each point with those in a window around it. cpu/ and cuda/ each
// define every function here. T is float or double, and every array holds T.
#pragma once

#include "common/channels.h"

namespace torchops::direct {

constexpr int kMaxAxes = 32;

// The shape of a grid, and how many points apart neighbours lie along each axis.
struct Grid {
  int axes;
  int64_t points;
  int64_t sizes[kMaxAxes];
  int64_t strides[kMaxAxes];
};

// An array with a run of values for each batch item.
template <class Value>
struct PerItem {
  const Value* values = nullptr;
  int64_t stride = 0;  // 0 if the items share one

  TORCHOPS_INLINE const Value* of(int64_t item) const {
    return values ? values + item * stride : nullptr;
  }
};

// A point's features are its index on each axis and then the guide's channels. A pair of points
// weighs exp(-|scales * difference of features|^2 / 2).
template <class T>
struct Window {
  Grid grid;
  int64_t batch;
  Channels guide;
  PerItem<T> scales;      // one for each feature
  PerItem<uint8_t> mask;  // may be null

  TORCHOPS_INLINE int features() const { return grid.axes + guide.count; }
};

template <class T>
struct WindowSum {
  Channels data;
  Channels output;  // 0 at masked points
  bool normalize = false;
  T* gain = nullptr;        // (batch, points): receives the normaliser's reciprocal
  PerItem<T> factors = {};  // multiply the data, point by point
};

// The guide must have a channel.
template <class T>
void window_sum(const Window<T>& window, const WindowSum<T>& sum);

// The gradients of <cotangent, sum>. Each is written unless it is null or has no channels.
//
// With u the cotangent of the data's sum and v that of the normaliser, the pair (i, j) adds the
// mass w_ij (<u_i, x_j> + v_i) to the loss. Its derivative in a feature of i is that mass times the
// scaled difference, so the guide's gradient is a first moment of the masses, and a scale's is a
// second. Windows are symmetric, so i also gathers what it gets as a source, from the pair (j, i).
template <class T>
struct WindowGradients {
  Channels data;
  Channels cotangent;
  // A normalised sum's result and gain give u and v. Without them, u is the cotangent and v is 0.
  Channels output;
  const T* gain;
  Channels of_data;
  T* of_guide;   // (batch, guide's channels, points)
  T* of_scales;  // (batch, features)
};

template <class T>
void window_gradients(const Window<T>& window, const WindowGradients<T>& gradients);

// A sum without a guide, one axis after another. It ignores the window's guide and mask.
template <class T>
struct SeparableSum {
  Channels data;    // with its points side by side
  Channels output;  // likewise; on the CPU, it may be `data`
  PerItem<T> factors = {};
  int powers[kMaxAxes] = {};  // even: a weight is multiplied by each axis's offset to this power
};

template <class T>
void separable_sum(const Window<T>& window, const SeparableSum<T>& sum);

}  // namespace torchops::direct
