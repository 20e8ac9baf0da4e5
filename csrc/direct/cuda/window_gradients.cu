// The moments of each point's masses, which window.h derives. Blocks add up the second moments, and
// a last kernel adds the blocks' in a fixed order.
#include "common/cuda/reduce.h"
#include "direct/cuda/neighbours.h"

namespace torchops::direct {
namespace {

// The features that one thread takes.
constexpr int kFeatures = 6;

// A thread for each point, in a copy of the grid for each item.
template <class T>
__global__ void __launch_bounds__(kWindowThreads)
    split_cotangent(cuda::RepeatedGrid grid, int64_t points, WindowGradients<T> gradients,
                    Channels of_sums, T* of_normalizer) {
  const int64_t point = grid.block() * kWindowThreads + threadIdx.x;
  if (point >= points) return;
  const int64_t item = grid.copy();
  const T gain = gradients.gain[item * points + point];
  T total = 0;
  for (int channel = 0; channel < of_sums.count; ++channel) {
    const T value = *gradients.cotangent.template at<const T>(item, channel, point) * gain;
    *of_sums.at<T>(item, channel, point) = value;
    if (channel < gradients.output.count)
      total -= value * *gradients.output.template at<const T>(item, channel, point);
  }
  of_normalizer[item * points + point] = total;
}

template <class T>
struct Masses {
  Channels data;
  Channels of_sums;
  const T* of_normalizer;  // null if there is none
  int64_t points;

  // Of the pair (target, source), before its weight.
  __device__ __forceinline__ T of(int64_t item, int64_t target, int64_t source) const {
    T mass = of_normalizer ? of_normalizer[item * points + target] : 0;
    for (int channel = 0; channel < data.count; ++channel) {
      mass += __ldg(of_sums.at<const T>(item, channel, target)) *
              __ldg(data.at<const T>(item, channel, source));
    }
    return mass;
  }
};

// The grid has a copy for each group of features of each item. `block_moments` is
// (batch, features, blocks), or null.
template <class T>
__global__ void __launch_bounds__(kWindowThreads)
    find_moments(cuda::RepeatedGrid grid, const __grid_constant__ Window<T> window,
                 Masses<T> masses, int groups, T* of_guide, double* block_moments) {
  const int64_t points = window.grid.points;
  const int64_t place = grid.block() * kWindowThreads + threadIdx.x;
  const int64_t point = min(place, points - 1);
  const int64_t item = grid.copy() / groups;
  const int first = grid.copy() % groups * kFeatures;
  const int axes = window.grid.axes;
  const int count = min(kFeatures, window.features() - first);
  const T* scales = window.scales.of(item) + first;
  const Neighbours<T> neighbours(window, item, point);

  T firsts[kFeatures] = {};
  T seconds[kFeatures] = {};
  if (place < points && neighbours.is_present(point)) {
    neighbours.for_each_row([&](const WindowRows<T>& rows, auto walk) {
      walk([&](int64_t other, T weight, int offset) {
        const T outward = weight * masses.of(item, point, other);
        const T both = of_guide ? outward + weight * masses.of(item, other, point) : 0;
#pragma unroll
        for (int index = 0; index < kFeatures; ++index) {
          if (index >= count) break;
          const int feature = first + index;
          const int channel = feature - axes;
          const T difference =
              channel >= 0    ? neighbours.guide(channel, other) - neighbours.guide(channel, point)
              : channel == -1 ? offset
                              : rows.offset(feature);
          const T scaled = difference * scales[index];
          firsts[index] += both * scaled;
          seconds[index] += outward * scaled * difference;
        }
      });
    });
  }
#pragma unroll
  for (int index = 0; index < kFeatures; ++index) {
    if (index >= count) break;
    const int feature = first + index;
    if (of_guide && feature >= axes && place < points) {
      of_guide[(item * window.guide.count + feature - axes) * points + point] =
          firsts[index] * scales[index];
    }
    if (!block_moments) continue;
    const double total = cuda::block_sum<kWindowThreads>(-seconds[index]);
    if (threadIdx.x == 0)
      block_moments[(item * window.features() + feature) * grid.per_copy + grid.block()] = total;
  }
}

}  // namespace

template <class T>
void window_gradients(const Window<T>& window, const WindowGradients<T>& gradients) {
  const int64_t points = window.grid.points;
  const int channels = gradients.cotangent.count;
  const cuda::RepeatedGrid grid(points, kWindowThreads);
  Masses<T> masses{gradients.data, gradients.cotangent, nullptr, points};
  const Buffer<T> of_sums(gradients.gain ? window.batch * channels * points : 0);
  const Buffer<T> of_normalizer(gradients.gain ? window.batch * points : 0);
  if (gradients.gain) {
    masses.of_sums = planes_of(of_sums.data(), channels, points);
    masses.of_normalizer = of_normalizer.data();
    cuda::launch(split_cotangent<T>, grid.times(window.batch, kWindowThreads), grid, points,
                 gradients, masses.of_sums, of_normalizer.data());
  }
  if (gradients.of_data.count > 0) window_sum<T>(window, {masses.of_sums, gradients.of_data});
  if (!gradients.of_guide && !gradients.of_scales) return;

  const int64_t totals = gradients.of_scales ? window.batch * window.features() : 0;
  const Buffer<double> block_moments(totals * grid.per_copy);
  const int groups = ceil_div(window.features(), kFeatures);
  cuda::launch(find_moments<T>, grid.times(window.batch * groups, kWindowThreads), grid, window,
               masses, groups, gradients.of_guide,
               gradients.of_scales ? block_moments.data() : nullptr);
  if (!gradients.of_scales) return;
  cuda::fill_bytes(gradients.of_scales, 0, totals);
  cuda::add_row_sums(block_moments.data(), totals, grid.per_copy, gradients.of_scales);
}

template void window_gradients(const Window<float>&, const WindowGradients<float>&);
template void window_gradients(const Window<double>&, const WindowGradients<double>&);

}  // namespace torchops::direct
