// A thread sums a panel of channels over its point's window, row by row to bound the rounding
// error.
#include <algorithm>

#include "direct/cuda/neighbours.h"

namespace torchops::direct {
namespace {

// The grid has a copy for each panel of each item.
template <class T, int Width>
__global__ void __launch_bounds__(kWindowThreads, Width * sizeof(T) <= 16 ? 4 : 2)
    sum_window(cuda::RepeatedGrid grid, const __grid_constant__ Window<T> window, WindowSum<T> sum,
               int panels) {
  const int64_t point = grid.block() * kWindowThreads + threadIdx.x;
  if (point >= window.grid.points) return;
  const int64_t item = grid.copy() / panels;
  const int first = grid.copy() % panels * Width;
  const int count = min(Width, sum.data.count - first);
  const T* factors = sum.factors.of(item);
  const Neighbours<T> neighbours(window, item, point);

  T totals[Width] = {};
  T normalizer = 0;
  if (neighbours.is_present(point)) {
    neighbours.for_each_row([&](const WindowRows<T>&, auto walk) {
      T partial[Width] = {};
      T row_weight = 0;
      walk([&](int64_t other, T weight, int) {
        row_weight += weight;
        if (factors) weight *= factors[other];
        const T* values = sum.data.template at<const T>(item, first, other);
#pragma unroll
        for (int channel = 0; channel < Width; ++channel) {
          if (channel < count)
            partial[channel] += weight * __ldg(values + channel * sum.data.channel_stride);
        }
      });
      normalizer += row_weight;
#pragma unroll
      for (int channel = 0; channel < Width; ++channel) {
        totals[channel] += partial[channel];
      }
    });
  }
  const T gain = sum.normalize ? reciprocal_or_zero(normalizer) : 1;
  if (sum.gain && first == 0) sum.gain[item * window.grid.points + point] = gain;
#pragma unroll
  for (int channel = 0; channel < Width; ++channel) {
    if (channel < count)
      *sum.output.template at<T>(item, first + channel, point) = totals[channel] * gain;
  }
}

template <class T, int Width>
void launch_panels(const Window<T>& window, const WindowSum<T>& sum) {
  const int panels = std::max<int>(ceil_div(sum.data.count, Width), 1);
  const cuda::RepeatedGrid grid(window.grid.points, kWindowThreads);
  cuda::launch(sum_window<T, Width>, grid.times(window.batch * panels, kWindowThreads), grid,
               window, sum, panels);
}

}  // namespace

template <class T>
void window_sum(const Window<T>& window, const WindowSum<T>& sum) {
  // Each panel finds the weights again, so wide data takes as few as the registers allow.
  if (sum.data.count <= 4) return launch_panels<T, 4>(window, sum);
  launch_panels<T, sizeof(T) == 4 ? 24 : 8>(window, sum);
}

template void window_sum(const Window<float>&, const WindowSum<float>&);
template void window_sum(const Window<double>&, const WindowSum<double>&);

}  // namespace torchops::direct
