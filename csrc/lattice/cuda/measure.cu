#include <limits>

#include "common/cuda/launch.h"
#include "lattice/cuda/measure.h"

namespace torchops::lattice {
namespace {

constexpr int kThreads = 256;
constexpr int kPointsPerThread = 16;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr Ordered kSign = Ordered{1} << 63;

__device__ Ordered to_ordered(double value) {
  const auto bits = bit_cast<Ordered>(value);
  return bits & kSign ? ~bits : bits | kSign;
}

double from_ordered(Ordered bits) {
  return bits == 0 ? -kInfinity : bit_cast<double>(bits & kSign ? bits ^ kSign : ~bits);
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    widen_extremes(PointSet set, uint32_t points, uint32_t total, Extremes* extremes) {
  const int axis = blockIdx.x % set.positions.count;
  const uint32_t first = blockIdx.x / set.positions.count * (kThreads * kPointsPerThread);
  T high = -kInfinity;
  T low = kInfinity;
#pragma unroll
  for (int round = 0; round < kPointsPerThread; ++round) {
    // The last point is read again in place of those past the end.
    const uint32_t index = min(first + round * kThreads + threadIdx.x, total - 1);
    T value = *set.positions.at<T>(index / points, axis, index % points);
    value = value == value ? value : kInfinity;
    const bool present = !set.mask || set.mask[index];
    high = present && value > high ? value : high;
    low = present && value < low ? value : low;
  }
  for (int distance = cuda::kWarpSize / 2; distance > 0; distance /= 2) {
    high = max(high, __shfl_xor_sync(cuda::kWholeWarp, high, distance));
    low = min(low, __shfl_xor_sync(cuda::kWholeWarp, low, distance));
  }
  if (threadIdx.x % cuda::kWarpSize != 0) return;
  atomicMax(&extremes->high[axis], to_ordered(high));
  atomicMax(&extremes->negated_low[axis], to_ordered(-low));
}

}  // namespace

Box Extremes::box() const {
  Box box;
  for (int axis = 0; axis < kMaxDims; ++axis) {
    box.low[axis] = -from_ordered(negated_low[axis]);
    box.high[axis] = from_ordered(high[axis]);
  }
  return box;
}

void find_extremes(const Topology& topology, int side, const PointSet& set, Extremes* extremes) {
  const int64_t total = topology.items * topology.points[side];
  const cuda::Grid grid{ceil_div(total, kThreads * kPointsPerThread) * topology.dims, kThreads};
  visit_compute(set.positions.dtype, [&]<class T>() {
    cuda::launch(widen_extremes<T>, grid, set, topology.points[side], total, extremes);
  });
}

Box measure(const Topology& topology, int side, const PointSet& set) {
  const Buffer<Extremes> extremes(1);
  cuda::fill_bytes(extremes.data(), 0, 1);
  find_extremes(topology, side, set, extremes.data());
  return cuda::read_back(extremes.data()).box();
}

}  // namespace torchops::lattice
