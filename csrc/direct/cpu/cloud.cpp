// Each block of targets gathers from the sources in its reach, in the sources' order.
#include "direct/cpu/targets.h"

namespace torchops::direct {
namespace {

// Gives each channel of a batch's sources, the same in every lane.
template <class T>
class Sources {
 public:
  Sources(const Leaves<T>& leaves, int64_t item, const int32_t* places, int count) {
    for (int k = 0; k < count; ++k) {
      first_[k] = leaves.at(item, static_cast<uint32_t>(places[k]));
    }
  }

  auto from(int64_t first) const {
    return [this, start = first * kLeaf](int k, int channel) {
      return Block<T>::all(first_[k][start + channel * kLeaf]);
    };
  }

 private:
  const T* first_[kBatch];
};

// Tries the nearer child first, so that the other is most often ruled out.
template <class T>
class NearestSearch {
 public:
  NearestSearch(const Targets<T>& targets, const Tree<T>& tree, int64_t item, T limit)
      : targets_(targets), tree_(tree), item_(item) {
    // Nothing is nearer to an absent target than the -1 that it starts with.
    best_ =
        smaller(targets.keep(Block<T>::all(kFarthest)) - Block<T>::all(1), Block<T>::all(limit));
    if (!is_empty(1)) search(1);
  }

  Block<T> squared_distances() const {
    return (Block<T>::all(kFarthest) - best_).where_positive(targets_.keep(best_));
  }

 private:
  static constexpr T kFarthest = std::numeric_limits<T>::max();

  bool is_empty(int64_t node) const {
    return !(tree_.box(item_, node)[0] <= tree_.box(item_, node)[1]);
  }

  void search(int64_t node) {
    if (node >= tree_.first_leaf) {
      Block<T> best = best_;
      targets_.for_each_source((node - tree_.first_leaf) * kLeaf,
                               [&](int64_t, Block<T> squared) { best = smaller(squared, best); });
      best_ = best;
      return;
    }
    const Block<T> gaps[] = {targets_.squared_gaps(tree_.box(item_, 2 * node)),
                             targets_.squared_gaps(tree_.box(item_, 2 * node + 1))};
    const int nearer = targets_.keep(gaps[1] - gaps[0]).sum() < 0;
    for (const int child : {nearer, 1 - nearer}) {
      // A tie cannot improve on the best, and equal points would otherwise all be visited.
      const Block<T> room = (best_ - gaps[child]).where_positive(Block<T>::all(-1));
      if (room.any_at_most(Block<T>::all(-1)) && !is_empty(2 * node + child))
        search(2 * node + child);
    }
  }

  const Targets<T>& targets_;
  const Tree<T>& tree_;
  int64_t item_;
  Block<T> best_;
};

// Only then may a weight of 0 be multiplied, which is faster than leaving it out.
template <class T>
bool all_finite(const T* values, int64_t count) {
  Block<T> zeros{};
  for (int64_t index = 0; index < count; index += Block<T>::kLanes) {
    zeros += Block<T>::load(values + index) * Block<T>{};
  }
  return zeros.sum() == 0;
}

}  // namespace

template <class T>
void find_nearest(const Cloud<T>& cloud, T* squared_distances) {
  Arranged<T, Threads> arranged(cloud.items);
  const Tree<T> tree = arranged.tree(cloud.source);
  const Leaves<T> positions = arranged.positions(cloud.target);
  const Values output{planes_of(squared_distances, 1, cloud.target.count), 1};
  for_each_block(cloud, [&] {
    return [&](int64_t item, int64_t first) {
      const Targets<T> targets(cloud, tree, positions, item, first);
      targets.write(output, [&](int) {
        return NearestSearch<T>(targets, tree, item, cloud.reach).squared_distances();
      });
    };
  });
}

template <class T>
void cloud_sum(const Cloud<T>& cloud, const Values& data, const Values& output, bool normalize) {
  Arranged<T, Threads> arranged(cloud.items);
  const Tree<T> tree = arranged.tree(cloud.source);
  const Leaves<T> positions = arranged.positions(cloud.target);
  const Leaves<T> values = arranged.values(cloud.source, data);
  constexpr int64_t kLanes = Block<T>::kLanes;
  const int channels = data.count();
  const bool is_finite = all_finite(values.values, cloud.items * values.places * channels);
  for_each_block(cloud, [&] {
    return [&, sums = Buffer<T>(channels * kLanes)](int64_t item, int64_t first) {
      const Targets<T> targets(cloud, tree, positions, item, first);
      Block<T> weights[kBatch];
      int32_t places[kBatch];
      Block<T> normalizer{};
      std::fill_n(sums.data(), channels * kLanes, 0);
      targets.for_each_batch(weights, places, [&](int count, Block<T> total) {
        const Sources<T> sources(values, item, places, count);
        for (int channel = 0; !is_finite && channel < channels; ++channel) {
          const auto in_reach = [&](int k, int) {
            return weights[k].where_positive(sources.from(channel)(k, 0));
          };
          add_weighted<1, false>(
              count, [&](int k) { return weights[k]; }, in_reach, &sums[channel * kLanes], kLanes);
        }
        for_each_group<6>(is_finite ? channels : 0, [&]<int Size>(int channel) {
          add_weighted<Size, false>(
              count, [&](int k) { return weights[k]; }, sources.from(channel),
              &sums[channel * kLanes], kLanes);
        });
        normalizer += total;
      });
      const Block<T> gain =
          normalize ? Block<T>{1 / normalizer.low, 1 / normalizer.high} : Block<T>::all(1);
      targets.write(output, [&, all = sums.data()](int channel) {
        return normalizer.where_positive(Block<T>::load(all + channel * kLanes) * gain);
      });
    };
  });
}

template <class T>
void target_gradient(const Cloud<T>& cloud, const Values& cotangent, const Values& data,
                     T* gradient) {
  Arranged<T, Threads> arranged(cloud.items);
  const Tree<T> tree = arranged.tree(cloud.source);
  const Leaves<T> positions = arranged.positions(cloud.target);
  const Leaves<T> values = arranged.values(cloud.source, data);
  const Leaves<T> cotangents = arranged.values(cloud.target, cotangent);
  constexpr int64_t kLanes = Block<T>::kLanes;
  const int dims = cloud.dims();
  const Values output{planes_of(gradient, dims, cloud.target.count), 1};
  for_each_block(cloud, [&] {
    return [&, moments = Buffer<T>(dims * kLanes)](int64_t item, int64_t first) {
      const Targets<T> targets(cloud, tree, positions, item, first);
      Block<T> weights[kBatch];
      Block<T> dots[kBatch];
      int32_t places[kBatch];
      std::fill_n(moments.data(), dims * kLanes, 0);
      targets.for_each_batch(weights, places, [&](int count, Block<T>) {
        const Sources<T> sources(values, item, places, count);
        for_each_group<4>(data.count(), [&]<int Size>(int channel) {
          fold_channels<Size>(
              count, [&](int k) { return channel == 0 ? Block<T>{} : dots[k]; },
              targets.channels_of(cotangents).from(channel), sources.from(channel), kAddProduct,
              [&](int k, Block<T> dot) { dots[k] = dot; });
        });
        const Sources<T> coordinates(tree.points, item, places, count);
        for_each_group<3>(dims, [&]<int Size>(int axis) {
          add_moments<Size, false, T>(
              count, [&](int k) { return weights[k].where_positive(weights[k] * dots[k]); },
              targets.channels_of(positions).from(axis), coordinates.from(axis),
              &moments[axis * kLanes], nullptr, kLanes);
        });
      });
      targets.write(
          output, [&](int axis) { return targets.keep(Block<T>::load(&moments[axis * kLanes])); });
    };
  });
}

template void find_nearest(const Cloud<float>&, float*);
template void find_nearest(const Cloud<double>&, double*);
template void cloud_sum(const Cloud<float>&, const Values&, const Values&, bool);
template void cloud_sum(const Cloud<double>&, const Values&, const Values&, bool);
template void target_gradient(const Cloud<float>&, const Values&, const Values&, float*);
template void target_gradient(const Cloud<double>&, const Values&, const Values&, double*);

}  // namespace torchops::direct
