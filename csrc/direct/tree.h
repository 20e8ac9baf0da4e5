// A cloud's points in leaves, and the tree of bounding boxes over them, on every device.
//
// The tree is implicit. Node 1 is the root, node n has the children 2n and 2n + 1, and the last
// level's nodes are the leaves, so each node covers an aligned run of the sorted points.
#pragma once

#include <limits>
#include <vector>

#include "common/runtime.h"
#include "direct/cloud.h"

namespace torchops::direct {

constexpr int kLeaf = 16;
// Points are padded to a multiple of this, which holds a whole warp, and any vector twice.
constexpr int kPadding = 32;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();

// Where the point in a sorted place came from, or -1 for padding.
template <class T>
TORCHOPS_INLINE int64_t point_at(const Points<T>& points, int64_t item, int64_t place) {
  if (place >= points.count) return -1;
  const int64_t point = points.order ? points.order[item * points.count + place] : place;
  return point < points.count ? point : -1;
}

// Values in the sorted order: (items, leaves, channels, kLeaf), with zeros for absent points.
template <class T>
struct Leaves {
  T* values;
  int64_t places;  // in each item
  int channels;

  // Channel 0 of one place. The next is kLeaf further on.
  TORCHOPS_INLINE T* at(int64_t item, int64_t place) const {
    return values + (item * places + place - place % kLeaf) * channels + place % kLeaf;
  }
};

// Fills one place. After the positions comes the shift, which is -infinity for an absent point.
template <class T>
struct FillLeaves {
  Points<T> points;
  Values values;
  Leaves<T> leaves;

  TORCHOPS_INLINE void operator()(int64_t item, int64_t place) const {
    const int64_t point = point_at(points, item, place);
    const int64_t index = item * points.count + point;
    const bool is_present = point >= 0 && points.present[index];
    T* target = leaves.at(item, place);
    const int count = values.count();
    for (int channel = 0; channel < count; ++channel) {
      target[int64_t{channel} * kLeaf] = is_present ? *values.at<const T>(item, channel, point) : 0;
    }
    if (leaves.channels == count) return;
    target[int64_t{count} * kLeaf] = !is_present     ? -kInfinity<T>
                                     : points.shifts ? points.shifts[index]
                                                     : 0;
  }
};

template <class T>
struct Tree {
  Leaves<T> points;
  int64_t first_leaf;  // a power of 2
  // (items, 2 * first_leaf, 2 * (D + 1)): the least and the greatest of each of the leaves'
  // channels, side by side. An empty box runs from infinity to -infinity.
  T* boxes;

  TORCHOPS_INLINE T* box(int64_t item, int64_t node) const {
    return boxes + (item * 2 * first_leaf + node) * 2 * points.channels;
  }

  // The node that follows a subtree in depth-first order, or 1 after the last.
  TORCHOPS_INLINE static int64_t after(int64_t node) {
    for (++node; node % 2 == 0; node /= 2) {
    }
    return node;
  }

  // Calls visit(first place) for each leaf, in order, that lies under nodes which all are `near`.
  template <class Near, class Visit>
  TORCHOPS_INLINE void for_each_leaf(int64_t item, Near near, Visit visit) const {
    int64_t node = 1;
    do {
      const T* bounds = box(item, node);
      const bool enters = bounds[0] <= bounds[1] && near(bounds);
      if (enters && node >= first_leaf) visit((node - first_leaf) * kLeaf);
      node = enters && node < first_leaf ? 2 * node : after(node);
    } while (node != 1);
  }
};

// Finds the box of one node of a level, from its points or from its children.
template <class T>
struct BoundLevel {
  Tree<T> tree;
  int64_t first_node;

  TORCHOPS_INLINE void operator()(int64_t item, int64_t index) const {
    const int64_t node = first_node + index;
    const int64_t channels = tree.points.channels;
    T* box = tree.box(item, node);
    for (int64_t channel = 0; channel < channels; ++channel) {
      T low = kInfinity<T>;
      T high = -kInfinity<T>;
      const auto include = [&](T least, T greatest) {
        low = least < low ? least : low;
        high = greatest > high ? greatest : high;
      };
      if (node < tree.first_leaf) {
        for (int child = 0; child < 2; ++child) {
          const T* bounds = tree.box(item, 2 * node + child) + 2 * channel;
          include(bounds[0], bounds[1]);
        }
      } else if (index * kLeaf < tree.points.places) {
        const T* leaf = tree.points.at(item, index * kLeaf);
        for (int lane = 0; lane < kLeaf; ++lane) {
          const T value = leaf[channel * kLeaf + lane];
          if (leaf[(channels - 1) * kLeaf + lane] > -kInfinity<T>) include(value, value);
        }
      }
      box[2 * channel] = low;
      box[2 * channel + 1] = high;
    }
  }
};

// Makes leaves and trees, and holds their memory. Each device has its own
// `Runner::run(items, count, step)`, which calls step(item, index) for all of them.
template <class T, class Runner>
class Arranged {
 public:
  explicit Arranged(int64_t items) : items_(items) {}

  Leaves<T> values(const Points<T>& points, const Values& values, int channels) {
    const int64_t places = round_up(points.count, kPadding);
    const Leaves<T> leaves{allocate(places * channels), places, channels};
    Runner::run(items_, places, FillLeaves<T>{points, values, leaves});
    return leaves;
  }

  Leaves<T> values(const Points<T>& points, const Values& given) {
    return values(points, given, given.count());
  }

  Leaves<T> positions(const Points<T>& points) {
    return values(points, {points.positions, 1}, points.positions.count + 1);
  }

  Tree<T> tree(const Points<T>& points) {
    Tree<T> tree{positions(points)};
    tree.first_leaf = int64_t{1} << ceil_log2(tree.points.places / kLeaf);
    tree.boxes = allocate(4 * tree.first_leaf * tree.points.channels);
    for (int64_t level = tree.first_leaf; level > 0; level /= 2) {
      Runner::run(items_, level, BoundLevel<T>{tree, level});
    }
    return tree;
  }

 private:
  T* allocate(int64_t per_item) { return buffers_.emplace_back(items_ * per_item).data(); }

  int64_t items_;
  std::vector<Buffer<T>> buffers_;
};

}  // namespace torchops::direct
