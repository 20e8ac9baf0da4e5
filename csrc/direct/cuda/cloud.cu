// A thread for each target. A warp goes through the sources' tree together, into every node that
// any of its targets can reach, so all its lanes read the same source at once.
#include "common/cuda/launch.h"
#include "common/cuda/math.h"
#include "direct/tree.h"

namespace torchops::direct {
namespace {

constexpr int kThreads = 64;

template <class Step>
__global__ void __launch_bounds__(kThreads)
    run_step(cuda::RepeatedGrid grid, int64_t count, Step step) {
  const int64_t index = grid.block() * kThreads + threadIdx.x;
  if (index < count) step(grid.copy(), index);
}

struct Launches {
  template <class Step>
  static void run(int64_t items, int64_t count, const Step& step) {
    const cuda::RepeatedGrid grid(count, kThreads);
    cuda::launch(run_step<Step>, grid.times(items, kThreads), grid, count, step);
  }
};

// One channel of a leaf, read in as few loads as can be.
template <class T>
struct alignas(16) Line {
  T values[kLeaf];

  __device__ static const Line& of(const T* leaf, int64_t channel) {
    return reinterpret_cast<const Line*>(leaf)[channel];
  }
};

template <class T>
struct Walk {
  Cloud<T> cloud;
  Tree<T> tree;
  Leaves<T> targets;
  int panels;  // copies of the grid for each item

  Walk(const Cloud<T>& given, Arranged<T, Launches>& arranged, int panel_count)
      : cloud(given),
        tree(arranged.tree(given.source)),
        targets(arranged.positions(given.target)),
        panels(panel_count) {}

  template <class Kernel, class... Arguments>
  void launch(Kernel kernel, Arguments... arguments) const {
    const cuda::RepeatedGrid grid(targets.places, kThreads);
    cuda::launch(kernel, grid.times(cloud.items * panels, kThreads), grid, *this, arguments...);
  }
};

// A thread's target. Places are padded to whole warps, so a warp exists or leaves as a whole.
template <class T>
struct Target {
  const Walk<T>& walk;
  int64_t item;
  int64_t place;
  int panel;

  __device__ Target(const cuda::RepeatedGrid& grid, const Walk<T>& given)
      : walk(given),
        item(grid.copy() / given.panels),
        place(grid.block() * kThreads + threadIdx.x),
        panel(grid.copy() % given.panels) {}

  __device__ bool exists() const { return place < walk.targets.places; }
  __device__ int64_t point() const { return point_at(walk.cloud.target, item, place); }
  __device__ T position(int64_t axis) const { return walk.targets.at(item, place)[axis * kLeaf]; }
  __device__ T shift() const { return position(walk.cloud.dims()); }

  // Rounding is monotonic, so no point in the box comes out nearer than this.
  __device__ __forceinline__ T squared_gap(const T* box) const {
    T sum = 0;
    for (int axis = 0; axis < walk.cloud.dims(); ++axis) {
      const T own = position(axis);
      const T gap = fmin(fmax(own, box[2 * axis]), box[2 * axis + 1]) - own;
      sum = fma(gap, gap, sum);
    }
    return sum;
  }

  // To a leaf's sources, less their shifts.
  __device__ __forceinline__ Line<T> squared_distances(int64_t first_place) const {
    const T* leaf = walk.tree.points.at(item, first_place);
    Line<T> sums{};
    for (int axis = 0; axis < walk.cloud.dims(); ++axis) {
      const T own = position(axis);
      const Line<T> others = Line<T>::of(leaf, axis);
#pragma unroll
      for (int lane = 0; lane < kLeaf; ++lane) {
        sums.values[lane] =
            fma(others.values[lane] - own, others.values[lane] - own, sums.values[lane]);
      }
    }
    const Line<T> shifts = Line<T>::of(leaf, walk.cloud.dims());
#pragma unroll
    for (int lane = 0; lane < kLeaf; ++lane) {
      sums.values[lane] -= shifts.values[lane];
    }
    return sums;
  }

  // Calls visit(first place, weights) for each leaf in the reach of any target of the warp.
  template <class Visit>
  __device__ __forceinline__ void for_each_leaf(Visit visit) const {
    const T own_shift = shift();
    const T reach = walk.cloud.reach;
    const auto is_near = [&](const T* box) {
      return __any_sync(cuda::kWholeWarp,
                        squared_gap(box) - box[2 * walk.cloud.dims() + 1] - own_shift <= reach);
    };
    walk.tree.for_each_leaf(item, is_near, [&](int64_t first_place) {
      Line<T> weights = squared_distances(first_place);
#pragma unroll
      for (T& weight : weights.values) {
        const T excess = weight - own_shift;
        weight = excess <= reach ? cuda::Math::exp(-excess / 2) : 0;
      }
      visit(first_place, weights);
    });
  }
};

// Each thread first goes down to a near leaf, which rules out most of the others.
template <class T>
__global__ void __launch_bounds__(kThreads)
    search_nearest(cuda::RepeatedGrid grid, const __grid_constant__ Walk<T> walk,
                   T* squared_distances) {
  const Target<T> target(grid, walk);
  if (!target.exists() || target.point() < 0) return;
  const Tree<T>& tree = walk.tree;
  T best = target.shift() > -kInfinity<T> ? walk.cloud.reach : 0;
  const auto try_leaf = [&](int64_t first_place) {
    const Line<T> squared = target.squared_distances(first_place);
#pragma unroll
    for (const T value : squared.values) {
      best = fmin(best, value);
    }
  };
  if (best > 0) {
    int64_t node = 1;
    while (node < tree.first_leaf) {
      node *= 2;
      node += target.squared_gap(tree.box(target.item, node + 1)) <
              target.squared_gap(tree.box(target.item, node));
    }
    if ((node - tree.first_leaf) * kLeaf < tree.points.places)
      try_leaf((node - tree.first_leaf) * kLeaf);
    tree.for_each_leaf(
        target.item, [&](const T* box) { return target.squared_gap(box) < best; }, try_leaf);
  }
  squared_distances[target.item * walk.cloud.target.count + target.point()] =
      best < kInfinity<T> ? best : 0;
}

// A factor of 0 in `a` hides even a NaN in `b`.
template <class T>
__device__ __forceinline__ T dot(const Line<T>& a, const Line<T> b) {
  T sum = 0;
#pragma unroll
  for (int lane = 0; lane < kLeaf; ++lane) {
    if (a.values[lane] != 0) sum += a.values[lane] * b.values[lane];
  }
  return sum;
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 4)
    sum_sources(cuda::RepeatedGrid grid, const __grid_constant__ Walk<T> walk, Leaves<T> data,
                Values output, bool normalize) {
  const Target<T> target(grid, walk);
  if (!target.exists()) return;
  const int first = target.panel * Width;
  const int count = min(Width, data.channels - first);
  T totals[Width] = {};
  T normalizer = 0;
  target.for_each_leaf([&](int64_t first_place, const Line<T>& weights) {
    const T* leaf = data.at(target.item, first_place);
    T leaf_weight = 0;
#pragma unroll
    for (const T weight : weights.values) {
      leaf_weight += weight;
    }
    if (leaf_weight == 0) return;
    normalizer += leaf_weight;
#pragma unroll
    for (int channel = 0; channel < Width; ++channel) {
      if (channel < count) totals[channel] += dot(weights, Line<T>::of(leaf, first + channel));
    }
  });
  const int64_t point = target.point();
  const T gain = normalize ? reciprocal_or_zero(normalizer) : 1;
#pragma unroll
  for (int channel = 0; channel < Width; ++channel) {
    if (point >= 0 && channel < count)
      *output.at<T>(target.item, first + channel, point) = totals[channel] * gain;
  }
}

// The axes that one thread takes.
constexpr int kAxes = 16;

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    pull_targets(cuda::RepeatedGrid grid, const __grid_constant__ Walk<T> walk, Leaves<T> cotangent,
                 Leaves<T> data, T* gradient) {
  const Target<T> target(grid, walk);
  if (!target.exists()) return;
  const int first = target.panel * kAxes;
  const int count = min(kAxes, walk.cloud.dims() - first);
  const T* own = cotangent.at(target.item, target.place);
  T moments[kAxes] = {};
  target.for_each_leaf([&](int64_t first_place, const Line<T>& weights) {
    Line<T> masses{};
    for (int64_t channel = 0; channel < data.channels; ++channel) {
      const Line<T> values = Line<T>::of(data.at(target.item, first_place), channel);
#pragma unroll
      for (int lane = 0; lane < kLeaf; ++lane) {
        masses.values[lane] += own[channel * kLeaf] * values.values[lane];
      }
    }
#pragma unroll
    for (int lane = 0; lane < kLeaf; ++lane) {
      masses.values[lane] =
          weights.values[lane] > 0 ? masses.values[lane] * weights.values[lane] : 0;
    }
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis >= count) break;
      Line<T> differences =
          Line<T>::of(walk.tree.points.at(target.item, first_place), first + axis);
      const T position = target.position(first + axis);
#pragma unroll
      for (T& difference : differences.values) {
        difference -= position;
      }
      moments[axis] += dot(masses, differences);
    }
  });
  const int64_t point = target.point();
  const bool is_present = target.shift() > -kInfinity<T>;
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    if (point < 0 || axis >= count) break;
    gradient[(target.item * walk.cloud.dims() + first + axis) * walk.cloud.target.count + point] =
        is_present ? moments[axis] : 0;
  }
}

}  // namespace

template <class T>
void find_nearest(const Cloud<T>& cloud, T* squared_distances) {
  Arranged<T, Launches> arranged(cloud.items);
  Walk<T>(cloud, arranged, 1).launch(search_nearest<T>, squared_distances);
}

template <class T>
void cloud_sum(const Cloud<T>& cloud, const Values& data, const Values& output, bool normalize) {
  // Each panel finds the weights again, so wide data takes as few as the registers allow.
  constexpr int kNarrow = 4;
  constexpr int kWide = 128 / sizeof(T);
  const bool is_narrow = data.count() <= kNarrow;
  Arranged<T, Launches> arranged(cloud.items);
  const Walk<T> walk(cloud, arranged, ceil_div(data.count(), is_narrow ? kNarrow : kWide));
  walk.launch(is_narrow ? sum_sources<T, kNarrow> : sum_sources<T, kWide>,
              arranged.values(cloud.source, data), output, normalize);
}

template <class T>
void target_gradient(const Cloud<T>& cloud, const Values& cotangent, const Values& data,
                     T* gradient) {
  Arranged<T, Launches> arranged(cloud.items);
  const Walk<T> walk(cloud, arranged, ceil_div(cloud.dims(), kAxes));
  walk.launch(pull_targets<T>, arranged.values(cloud.target, cotangent),
              arranged.values(cloud.source, data), gradient);
}

template void find_nearest(const Cloud<float>&, float*);
template void find_nearest(const Cloud<double>&, double*);
template void cloud_sum(const Cloud<float>&, const Values&, const Values&, bool);
template void cloud_sum(const Cloud<double>&, const Values&, const Values&, bool);
template void target_gradient(const Cloud<float>&, const Values&, const Values&, float*);
template void target_gradient(const Cloud<double>&, const Values&, const Values&, double*);

}  // namespace torchops::direct
