// A block of a cloud's targets, and its way through the sources' tree.
#pragma once

#include <algorithm>

#include "direct/cpu/block.h"
#include "direct/tree.h"

namespace torchops::direct {

// Sources are taken from this many consecutive places at a time.
constexpr int kBatch = 128;

struct Threads {
  template <class Step>
  static void run(int64_t items, int64_t count, const Step& step) {
    parallel_for(items * count, 1024, [&](int64_t begin, int64_t end) {
      for (int64_t item = begin / count; item * count < end; ++item) {
        const int64_t last = std::min(end - item * count, count);
        for (int64_t index = std::max<int64_t>(begin - item * count, 0); index < last; ++index) {
          step(item, index);
        }
      }
    });
  }
};

// Calls the worker that make_worker() gives each task with (item, first place) of every block.
template <class T, class MakeWorker>
void for_each_block(const Cloud<T>& cloud, MakeWorker make_worker) {
  constexpr int64_t kTasksPerThread = 32;
  const int64_t per_item = ceil_div(cloud.target.count, Block<T>::kLanes);
  const int64_t count = cloud.items * per_item;
  const int64_t tasks = std::min(count, kTasksPerThread * num_threads());
  parallel_tasks(tasks, [&](int64_t task) {
    auto worker = make_worker();
    for (int64_t index = count * task / tasks; index < count * (task + 1) / tasks; ++index) {
      check_interrupt();
      worker(index / per_item, index % per_item * Block<T>::kLanes);
    }
  });
}

template <class T>
class Targets {
 public:
  static constexpr int kLanes = Block<T>::kLanes;

  Targets(const Cloud<T>& cloud, const Tree<T>& tree, const Leaves<T>& positions, int64_t item,
          int64_t first)
      : cloud_(cloud),
        tree_(tree),
        item_(item),
        first_(first),
        dims_(cloud.dims()),
        position_(channels_of(positions)),
        shifts_(position_(dims_)) {}

  // Gives each channel of this block in the targets' leaves.
  struct Reader {
    const T* low;
    const T* high;

    Reader from(int64_t channel) const { return {low + channel * kLeaf, high + channel * kLeaf}; }

    TORCHOPS_INLINE Block<T> operator()(int64_t channel) const {
      using Part = typename Block<T>::Part;
      return {simd::load<Part>(low + channel * kLeaf), simd::load<Part>(high + channel * kLeaf)};
    }
  };

  Reader channels_of(const Leaves<T>& leaves) const {
    return {leaves.at(item_, first_), leaves.at(item_, first_ + Block<T>::kPartLanes)};
  }

  // Rounding is monotonic, so no point in the box comes out nearer than this.
  TORCHOPS_INLINE Block<T> squared_gaps(const T* box) const {
    Block<T> sum{};
    for (int axis = 0; axis < dims_; ++axis) {
      const Block<T> own = position_(axis);
      const Block<T> nearest =
          smaller(larger(own, Block<T>::all(box[2 * axis])), Block<T>::all(box[2 * axis + 1]));
      sum += (nearest - own) * (nearest - own);
    }
    return sum;
  }

  // Calls visit(place, squared distances less the source's shift) for each source of a leaf.
  template <class Visit>
  TORCHOPS_INLINE void for_each_source(int64_t first_place, Visit visit) const {
    constexpr int kTogether = 4;
    const T* leaf = tree_.points.at(item_, first_place);
    for (int first = 0; first < kLeaf; first += kTogether) {
      Block<T> sums[kTogether] = {};
      const T* coordinates = leaf + first;
      for (int axis = 0; axis < dims_; ++axis, coordinates += kLeaf) {
        const Block<T> own = position_(axis);
#pragma GCC unroll 4
        for (int lane = 0; lane < kTogether; ++lane) {
          const Block<T> difference = Block<T>::all(coordinates[lane]) - own;
          sums[lane] += difference * difference;
        }
      }
#pragma GCC unroll 4
      for (int lane = 0; lane < kTogether; ++lane) {
        visit(first_place + first + lane, sums[lane] - Block<T>::all(coordinates[lane]));
      }
    }
  }

  // Calls visit(count, sum of weights) for each batch of the sources that are in some target's
  // reach. Batches end at fixed places, so no target's sums depend on the others in its block.
  template <class Visit>
  TORCHOPS_INLINE void for_each_batch(Block<T>* __restrict weights, int32_t* __restrict places,
                                      Visit visit) const {
    const Block<T> reach = Block<T>::all(cloud_.reach);
    const Block<T> shifts = shifts_;
    int count = 0;
    int64_t batch = 0;
    const auto finish_batch = [&] {
      const Falloff<T, 5> falloff(cloud_.reach, 1);
      Block<T> total{};
      for (int k = 0; k < count; ++k) {
        total += weights[k] = falloff(weights[k]);
      }
      if (count > 0) visit(count, total);
      count = 0;
    };
    const auto is_near = [&](const T* box) {
      return (squared_gaps(box) - Block<T>::all(box[2 * dims_ + 1]) - shifts).any_at_most(reach);
    };
    tree_.for_each_leaf(item_, is_near, [&](int64_t first_place) {
      if (first_place / kBatch != batch) {
        finish_batch();
        batch = first_place / kBatch;
        if (batch % 256 == 0) check_interrupt();
      }
      int kept = count;
      for_each_source(first_place, [&](int64_t place, Block<T> squared) {
        const Block<T> excess = squared - shifts;
        weights[kept] = excess;
        places[kept] = place;
        kept += excess.any_at_most(reach);
      });
      count = kept;
    });
    finish_batch();
  }

  // Writes result(channel) to each of the block's points.
  template <class Result>
  TORCHOPS_INLINE void write(const Values& output, Result result) const {
    const Points<T>& points = cloud_.target;
    const int channels = output.count();
    if (!points.order && output.channels.point_stride == 1 && first_ + kLanes <= points.count) {
      for (int channel = 0; channel < channels; ++channel) {
        result(channel).store(output.at<T>(item_, channel, first_));
      }
      return;
    }
    int64_t offsets[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int64_t point = point_at(points, item_, first_ + lane);
      offsets[lane] = point < 0 ? -1 : point * output.channels.point_stride;
    }
    for (int channel = 0; channel < channels; ++channel) {
      T values[kLanes];
      result(channel).store(values);
      T* line = output.at<T>(item_, channel, 0);
      for (int lane = 0; lane < kLanes; ++lane) {
        if (offsets[lane] >= 0) line[offsets[lane]] = values[lane];
      }
    }
  }

  // `values` where a target is present, and elsewhere 0.
  TORCHOPS_INLINE Block<T> keep(Block<T> values) const {
    return (shifts_ + Block<T>::all(1)).where_positive(values);
  }

 private:
  const Cloud<T>& cloud_;
  const Tree<T>& tree_;
  int64_t item_;
  int64_t first_;
  int dims_;
  Reader position_;
  Block<T> shifts_;
};

}  // namespace torchops::direct
