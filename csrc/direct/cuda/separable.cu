// A launch for each axis, with a thread for each value. Each finds its weights as it goes, which
// costs less than its reads and leaves the scales on the device.
#include "common/cuda/launch.h"
#include "common/cuda/math.h"
#include "direct/window_shape.h"

namespace torchops::direct {
namespace {

constexpr int kThreads = 256;

template <class T>
struct Pass {
  int64_t points;
  int64_t size;    // of the axis
  int64_t stride;  // likewise
  PerItem<T> scales;
  int axis;
  int power;
  PerItem<T> factors;
};

// The grid has a copy for each channel of each item.
template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    convolve_axis(cuda::RepeatedGrid grid, Pass<T> pass, Channels input, Channels output) {
  const int64_t point = grid.block() * kThreads + threadIdx.x;
  if (point >= pass.points) return;
  const int64_t item = grid.copy() / input.count;
  const int channel = grid.copy() % input.count;
  const T scale = pass.scales.of(item)[pass.axis];
  const T* factors = pass.factors.of(item);
  const int64_t before = point / pass.stride % pass.size;
  const T* source = input.at<const T>(item, channel, 0);
  const auto value_at = [&](int64_t offset) {
    if (before + offset < 0 || before + offset >= pass.size) return T{0};
    const int64_t other = point + offset * pass.stride;
    return factors ? source[other] * factors[other] : source[other];
  };
  T sum = 0;
  // The small weights come first, so that they are not rounded away.
  for (int64_t offset = separable_radius(scale, pass.size); offset > 0; --offset) {
    const T distance = offset * scale;
    T weight = cuda::Math::exp(-distance * distance / 2);
    for (int power = 0; power < pass.power; ++power) {
      weight *= offset;
    }
    sum += weight * (value_at(-offset) + value_at(offset));
  }
  *output.at<T>(item, channel, point) = pass.power == 0 ? sum + value_at(0) : sum;
}

}  // namespace

template <class T>
void separable_sum(const Window<T>& window, const SeparableSum<T>& sum) {
  const Grid& shape = window.grid;
  const int64_t count = window.batch * sum.data.count * shape.points;
  const Buffer<T> scratch(shape.axes > 1 ? count : 0);
  const cuda::RepeatedGrid grid(shape.points, kThreads);
  Channels source = sum.data;
  for (int axis = shape.axes - 1; axis >= 0; --axis) {
    const Channels target =
        axis % 2 == 0 ? sum.output : planes_of(scratch.data(), source.count, shape.points);
    const Pass<T> pass{shape.points,
                       shape.sizes[axis],
                       shape.strides[axis],
                       window.scales,
                       axis,
                       sum.powers[axis],
                       axis == shape.axes - 1 ? sum.factors : PerItem<T>{}};
    cuda::launch(convolve_axis<T>, grid.times(window.batch * source.count, kThreads), grid, pass,
                 source, target);
    source = target;
  }
}

template void separable_sum(const Window<float>&, const SeparableSum<float>&);
template void separable_sum(const Window<double>&, const SeparableSum<double>&);

}  // namespace torchops::direct
