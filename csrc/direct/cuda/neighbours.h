// One thread's walk over its point's window. Neighbouring threads read neighbouring points, and
// their windows overlap, so the L1 cache serves most reads.
#pragma once

#include "common/cuda/launch.h"
#include "common/cuda/math.h"
#include "direct/window_shape.h"

namespace torchops::direct {

constexpr int kWindowThreads = 128;

template <class T>
class Neighbours {
 public:
  __device__ __forceinline__ Neighbours(const Window<T>& window, int64_t item, int64_t point)
      : window_(window),
        point_(point),
        guide_(window.guide.template at<const T>(item, 0, 0)),
        mask_(window.mask.of(item)),
        scales_(window.scales.of(item)) {
#pragma unroll
    for (int channel = 0; channel < kHeld; ++channel) {
      const bool exists = channel < window.guide.count;
      own_[channel] = exists ? guide(channel, point) : 0;
      guide_scales_[channel] = exists ? scales_[window.grid.axes + channel] : 0;
    }
  }

  __device__ bool is_present(int64_t point) const { return !mask_ || mask_[point]; }

  __device__ T guide(int channel, int64_t point) const {
    return __ldg(guide_ + channel * window_.guide.channel_stride +
                 point * window_.guide.point_stride);
  }

  // For each row calls visit_row(rows, walk), where walk(visit) calls
  // visit(point, weight, offset along the row) for those of its points that are present.
  template <class VisitRow>
  __device__ __forceinline__ void for_each_row(VisitRow visit_row) const {
    const int last = window_.grid.axes - 1;
    const int64_t width = window_.grid.sizes[last];
    const int64_t before = point_ % width;
    const T scale = scales_[last];
    WindowRows<T> rows(window_.grid, scales_, point_ / width);
    rows.for_each([&](int64_t shift, T squared, int64_t radius) {
      const int low = static_cast<int>(-min(radius, before));
      const int high = static_cast<int>(min(radius, width - 1 - before));
      visit_row(rows, [&](auto visit) {
        for (int offset = low; offset <= high; ++offset) {
          const int64_t other = point_ + shift + offset;
          if (!is_present(other)) continue;
          const T distance = offset * scale;
          const T total = squared + distance * distance + squared_guide_distance(other);
          visit(other, cuda::Math::exp(-total / 2), offset);
        }
      });
    });
  }

 private:
  // The guide's channels that stay in registers.
  static constexpr int kHeld = 3;

  __device__ __forceinline__ T squared_guide_distance(int64_t other) const {
    T sum = 0;
#pragma unroll
    for (int channel = 0; channel < kHeld; ++channel) {
      if (channel >= window_.guide.count) break;
      const T distance = (guide(channel, other) - own_[channel]) * guide_scales_[channel];
      sum += distance * distance;
    }
    for (int channel = kHeld; channel < window_.guide.count; ++channel) {
      const T distance =
          (guide(channel, other) - guide(channel, point_)) * scales_[window_.grid.axes + channel];
      sum += distance * distance;
    }
    return sum;
  }

  const Window<T>& window_;
  int64_t point_;
  const T* guide_;
  const uint8_t* mask_;
  const T* scales_;
  T own_[kHeld];
  T guide_scales_[kHeld];
};

}  // namespace torchops::direct
