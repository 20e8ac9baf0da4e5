// One radix sort for each level of the tree. A key is the node's number, and then the position on
// that node's widest axis in the bits that are left.
#include <utility>

#include "common/cuda/launch.h"
#include "common/cuda/primitives.h"
#include "direct/tree.h"

namespace torchops::direct {
namespace {

constexpr int kThreads = 128;
constexpr int kKeyBits = 31;

template <class T>
struct Split {
  int axis;
  T low;
  T extent;
};

struct Level {
  int64_t capacity;  // of a node
  int64_t nodes;     // in each item
  int position_bits;
};

__global__ void __launch_bounds__(kThreads)
    number_points(int64_t total, int64_t count, int32_t* order) {
  const int64_t index = cuda::global_thread();
  if (index < total) order[index] = static_cast<int32_t>(index % count);
}

// A warp for each node, which judges by one sample for each of its lanes.
template <class T>
__global__ void __launch_bounds__(kThreads)
    choose_splits(int64_t items, Points<T> points, Level level, const int32_t* order,
                  Split<T>* splits) {
  const int64_t node = cuda::global_thread() / cuda::kWarpSize;
  if (node >= items * level.nodes) return;
  const int lane = threadIdx.x % cuda::kWarpSize;
  const int64_t item = node / level.nodes;
  const int64_t begin = node % level.nodes * level.capacity;
  const int64_t size = min(level.capacity, points.count - begin);
  // The extra step keeps the samples from following a grid's column.
  const int64_t place =
      begin +
      (lane * size / cuda::kWarpSize + lane * 37 % max(size / cuda::kWarpSize, int64_t{1})) % size;
  const int32_t point = order[item * points.count + place];
  const bool is_present = points.present[item * points.count + point];
  Split<T> widest{0, 0, 0};
  for (int axis = 0; axis < points.positions.count; ++axis) {
    const T position = *points.positions.template at<const T>(item, axis, point);
    T low = is_present ? position : kInfinity<T>;
    T high = is_present ? position : -kInfinity<T>;
    for (int distance = cuda::kWarpSize / 2; distance > 0; distance /= 2) {
      low = fmin(low, __shfl_xor_sync(cuda::kWholeWarp, low, distance));
      high = fmax(high, __shfl_xor_sync(cuda::kWholeWarp, high, distance));
    }
    if (high - low > widest.extent) widest = {axis, low, high - low};
  }
  if (lane == 0) splits[node] = widest;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    make_keys(int64_t items, Points<T> points, Level level, const int32_t* order,
              const Split<T>* splits, int32_t* keys) {
  const int64_t index = cuda::global_thread();
  if (index >= items * points.count) return;
  const int64_t item = index / points.count;
  const int64_t node = item * level.nodes + index % points.count / level.capacity;
  const Split<T> split = splits[node];
  const int64_t absent = (int64_t{1} << level.position_bits) - 1;
  int64_t rank = absent;
  if (points.present[item * points.count + order[index]]) {
    const T share =
        (*points.positions.template at<const T>(item, split.axis, order[index]) - split.low) /
        split.extent;
    rank = share >= 1  ? absent - 1
           : share > 0 ? min(static_cast<int64_t>(share * absent), absent - 1)
                       : 0;
  }
  keys[index] = static_cast<int32_t>(node << level.position_bits | rank);
}

}  // namespace

template <class T>
void sort_points(int64_t items, const Points<T>& points, int32_t* order) {
  const int64_t total = items * points.count;
  const int levels = ceil_log2(ceil_div(points.count, kLeaf));
  const Buffer<int32_t> spare(total);
  const Buffer<int32_t> keys(total);
  const Buffer<int32_t> sorted_keys(total);
  const Buffer<Split<T>> splits(items * ceil_div(points.count, 2 * kLeaf));
  int32_t* current = levels % 2 == 0 ? order : spare.data();
  int32_t* next = levels % 2 == 0 ? spare.data() : order;
  cuda::launch(number_points, cuda::covering(total, kThreads), total, points.count, current);
  for (int height = levels; height > 0; --height) {
    Level level{int64_t{kLeaf} << height};
    level.nodes = ceil_div(points.count, level.capacity);
    level.position_bits = kKeyBits - ceil_log2(items * level.nodes);
    cuda::launch(choose_splits<T>, cuda::covering(items * level.nodes * cuda::kWarpSize, kThreads),
                 items, points, level, current, splits.data());
    cuda::launch(make_keys<T>, cuda::covering(total, kThreads), items, points, level, current,
                 splits.data(), keys.data());
    cuda::sort_pairs(keys.data(), current, static_cast<int32_t>(total), kKeyBits,
                     sorted_keys.data(), next);
    std::swap(current, next);
  }
}

template void sort_points(int64_t, const Points<float>&, int32_t*);
template void sort_points(int64_t, const Points<double>&, int32_t*);

}  // namespace torchops::direct
