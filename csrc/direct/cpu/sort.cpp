// Each node's points are split across the axis on which they spread the most.
#include <algorithm>
#include <vector>

#include "direct/tree.h"

namespace torchops::direct {
namespace {

// Enough of a node's points to tell its widest axis.
constexpr int64_t kSamples = 64;
// A subtree of at most this many points is one task.
constexpr int64_t kTaskPoints = 2048;

template <class T>
class Sorter {
 public:
  Sorter(const Points<T>& points, int64_t item, int32_t* order)
      : positions_(points.positions), item_(item), order_(order) {}

  // The node has room for `capacity` points, and its first child is filled first.
  void split(int64_t begin, int64_t end, int64_t capacity) {
    if (end - begin <= capacity / 2) return;
    const int axis = widest_axis(begin, end);
    keyed_.resize(end - begin);
    for (int64_t place = begin; place < end; ++place) {
      const T key = position(axis, place);
      keyed_[place - begin] = {key == key ? key : 0, order_[place]};  // NaN has no order.
    }
    std::nth_element(keyed_.begin(), keyed_.begin() + capacity / 2, keyed_.end(),
                     [](const Keyed& a, const Keyed& b) { return a.key < b.key; });
    for (int64_t place = begin; place < end; ++place) {
      order_[place] = keyed_[place - begin].point;
    }
  }

  void split_subtree(int64_t begin, int64_t end, int64_t capacity) {
    if (capacity <= kLeaf || begin >= end) return;
    split(begin, end, capacity);
    const int64_t middle = std::min(begin + capacity / 2, end);
    split_subtree(begin, middle, capacity / 2);
    split_subtree(middle, end, capacity / 2);
  }

 private:
  struct Keyed {
    T key;
    int32_t point;
  };

  T position(int axis, int64_t place) const {
    return *positions_.at<const T>(item_, axis, order_[place]);
  }

  int widest_axis(int64_t begin, int64_t end) const {
    const int64_t step = (end - begin) / kSamples | 1;  // An even one could follow a grid's column.
    int widest = 0;
    T widest_extent = 0;
    for (int axis = 0; axis < positions_.count; ++axis) {
      T low = kInfinity<T>;
      T high = -kInfinity<T>;
      for (int64_t place = begin; place < end; place += step) {
        low = std::min(low, position(axis, place));
        high = std::max(high, position(axis, place));
      }
      if (high - low > widest_extent) {
        widest = axis;
        widest_extent = high - low;
      }
    }
    return widest;
  }

  const Channels& positions_;
  int64_t item_;
  int32_t* order_;
  std::vector<Keyed> keyed_;
};

// Returns how many are present.
int64_t put_present_first(const uint8_t* present, int64_t count, int32_t* order) {
  int64_t front = 0;
  int64_t back = count;
  for (int64_t point = 0; point < count; ++point) {
    order[present[point] ? front++ : --back] = point;
  }
  return front;
}

}  // namespace

template <class T>
void sort_points(int64_t items, const Points<T>& points, int32_t* order) {
  const int64_t count = points.count;
  std::vector<int64_t> present(items);
  parallel_tasks(items, [&](int64_t item) {
    present[item] = put_present_first(points.present + item * count, count, order + item * count);
  });
  for (int64_t capacity = int64_t{1} << ceil_log2(count); capacity > kLeaf; capacity /= 2) {
    const int64_t nodes = ceil_div(count, capacity);
    const bool is_last = capacity <= kTaskPoints;
    parallel_tasks(items * nodes, [&](int64_t task) {
      const int64_t item = task / nodes;
      const int64_t begin = task % nodes * capacity;
      const int64_t end = std::min(begin + capacity, present[item]);
      Sorter<T> sorter(points, item, order + item * count);
      if (is_last) return sorter.split_subtree(begin, end, capacity);
      sorter.split(begin, end, capacity);
    });
    if (is_last) break;
  }
}

template void sort_points(int64_t, const Points<float>&, int32_t*);
template void sort_points(int64_t, const Points<double>&, int32_t*);

}  // namespace torchops::direct
