// A row holds the data's field and then its first moments. Second moments would double it, and only
// their total is wanted. So whatever a step would add to them is multiplied at once by what the
// targets' rows make of it: those rows, filtered backwards up to that step.
#include "lattice/moments.h"

#include <vector>

#include "common/runtime.h"
#include "lattice/cpu/chains.h"
#include "lattice/cpu/moment_points.h"
#include "lattice/cpu/steps.h"

namespace torchops::lattice {
namespace {

// The targets' rows on their way back, one field wide.
template <class T>
class Backwards {
 public:
  // `memory` has room for D + 2 stages.
  Backwards(const Topology& topology, const Moments<T>& moments, T* memory)
      : topology_(topology), groups_(moments.groups), memory_(memory) {
    const int dims = topology.dims;
    const Table<T> table{stage(0, 0), groups_, kFieldWidth};
    splat<T>(topology, moments.target.side, moments.target.rows, moments.target.gain, 1, table);
    for (int pass = dims; pass >= 0; --pass) {
      keep_as(pass + 1);
      blur_along(topology, moments.reverse ? dims - pass : pass, table);
    }
    fill_spills(topology, table);
  }

  // For the values after `passes` of the blur.
  T* stage(int64_t group, int passes) const {
    return memory_ + (passes * groups_ + group) * table_rows(topology_) * kFieldWidth;
  }

 private:
  void keep_as(int passes) const {
    parallel_for((topology_.vertices + 1) * kFieldWidth, 16384, [&](int64_t begin, int64_t end) {
      for (int64_t group = 0; group < groups_; ++group) {
        std::copy(stage(group, 0) + begin, stage(group, 0) + end, stage(group, passes) + begin);
      }
    });
  }

  const Topology& topology_;
  int64_t groups_;
  T* memory_;
};

// `Second` is whether there are second moments.
template <class T, int Width, bool Second>
class MomentFilter {
 public:
  MomentFilter(const Topology& topology, const Moments<T>& moments, const MomentAxes<T>& axes,
               const Backwards<T>* backwards)
      : topology_(topology),
        moments_(moments),
        axes_(axes),
        backwards_(backwards),
        tiling_(topology),
        group_size_(table_rows(topology) * Width),
        tile_totals_(Second ? moments.groups * tiling_.size() : 0),
        item_totals_(Second ? topology.items : 0) {
    for (int step = 0; step <= topology.dims; ++step) {
      T values[Width] = {};
      for (int column = 0; column < axes.count * kFieldWidth; ++column) {
        values[kFieldWidth + column] = axes.steps[step][column / kFieldWidth];
      }
      steps_[step] = Values::load(values, 0);
    }
    for (int64_t item = 0; Second && item <= topology.items; ++item) {
      first_vertex_.push_back(Schedule(topology).first_vertex[item * tiling_.per_item()]);
    }
  }

  void run(T* table) {
    parallel_tasks(moments_.groups * tiling_.size(), [&](int64_t task) {
      splat_tile(task / tiling_.size(), task % tiling_.size(), table);
    });
    finish_splat<T>(topology_, {table, moments_.groups, Width});
    for (int pass = 0; pass <= topology_.dims; ++pass) {
      blur_pass(pass, table);
    }
    fill_spills<T>(topology_, {table, moments_.groups, Width});
    parallel_tasks(tiling_.size(), [&](int64_t tile) {
      for (int64_t group = 0; group < moments_.groups; ++group) {
        check_interrupt();
        slice_tile(group, tile, table + group * group_size_);
      }
    });
    for (int64_t item = 0; Second && item < topology_.items; ++item) {
      add_totals(item);
    }
  }

 private:
  using Values = Row<T, Width>;
  using Field = simd::Vec<T, kFieldWidth>;

  struct Totals {
    double axes[Width / kFieldWidth - 1] = {};

    void add(const Values& values) {
      T columns[Width];
      values.store(columns, 0);
      for (int column = kFieldWidth; column < Width; ++column) {
        axes[column / kFieldWidth - 1] += columns[column];
      }
    }
  };

  TORCHOPS_INLINE static Values everywhere(const T* field) { return repeated<T, Width>(field); }

  void splat_tile(int64_t group, int64_t index, T* table) {
    table += group * group_size_;
    clear_tile(topology_, index, Width, table);
    const Tile tile = tiling_[index];
    if (tile.side != moments_.source.side.index) return;
    const int64_t batch = group * topology_.items + tile.item;
    const T scale = splat_scale(topology_, moments_.scale);
    const T ones[Width] = {1, 1, 1, 1};
    const Values data_field = Values::load(ones, 0);
    const T* worth = Second ? backwards_->stage(group, 0) : nullptr;
    Lookahead lookahead = MomentPoints<T>::lookahead(topology_, moments_.source, batch, tile.item);
    tile.for_each_chunk([&](const Chunk& chunk) {
      lookahead.follow(chunk);
      const MomentPoints<T> points(topology_, moments_.source, batch, chunk);
      Values second{};
      for (int point = 0; point < chunk.count; ++point) {
        lookahead.fetch(point);
        if (points.stencil.is_masked(point)) continue;
        const Values data =
            everywhere(points.rows + point * kFieldWidth) * (points.gains[point] * scale);
        points.for_each_corner(
            point, steps_, table, [&](int64_t row, T weight, const Values& offset) {
              const Values moment = data * weight * (offset + data_field);
              (Values::load(table, row) + moment).store(table, row);
              if constexpr (Second)
                second = second + moment * offset * everywhere(worth + row * kFieldWidth);
            });
      }
      if constexpr (Second) tile_totals_[group * tiling_.size() + index].add(second);
    });
  }

  // The parts' totals are added in their own order, whichever threads made them.
  void blur_pass(int pass, T* table) {
    const int axis = moments_.reverse ? topology_.dims - pass : pass;
    const ChainList list(topology_, axis);
    std::vector<std::vector<std::pair<int64_t, Values>>> totals(
        Second ? moments_.groups * list.parts() : 0);
    list.for_each_part(moments_.groups, Width, [&](int64_t group, int64_t part, Chains chains) {
      T* const values = table + group * group_size_;
      if (!Second) return void(blur_chains(chains, steps_[axis], nullptr, values));
      while (chains.begin < chains.end) {
        const auto next_item =
            std::upper_bound(first_vertex_.begin(), first_vertex_.end(), *chains.begin);
        const int32_t* end = std::partition_point(chains.begin, chains.end, [&](int32_t link) {
          return (link & kVertexBits) < *next_item;
        });
        const Values total = blur_chains({chains.begin, end}, steps_[axis],
                                         backwards_->stage(group, pass + 1), values);
        totals[group * list.parts() + part].emplace_back(next_item - first_vertex_.begin() - 1,
                                                         total);
        chains.begin = end;
      }
    });
    for (const auto& of_part : totals) {
      for (const auto& [item, total] : of_part)
        item_totals_[item].add(total);
    }
  }

  // About one vertex, a neighbour's displacements are longer by the step to it.
  static Values blur_chains(const Chains chains, const Values& step, const T* worth, T* table) {
    Values second{};
    Values moved_before{};
    Values moves_before{};
    chains.for_each([&](int64_t vertex, int64_t following, int32_t goes_on, int64_t later) {
      const int64_t next = following & goes_on;
      Values::prefetch(table, later);
      if (Second) __builtin_prefetch(worth + later * kFieldWidth);
      const Values own = Values::load(table, vertex);
      const Values moved_after =
          Values::load(table, next) + step * everywhere(table + next * Width);
      const Values moved_own = own - step * everywhere(table + vertex * Width);
      (own + (moved_before + moved_after) * T{0.5}).store(table, vertex);
      moved_before = moved_own.masked(goes_on);
      if constexpr (Second) {
        second = second + (Values::load(table, next) + moved_after - moves_before) *
                              everywhere(worth + vertex * kFieldWidth);
        moves_before = (own + moved_own).masked(goes_on);
      }
    });
    return second * step * T{0.5};
  }

  void slice_tile(int64_t group, int64_t index, const T* table) {
    const Tile tile = tiling_[index];
    if (tile.side != moments_.target.side.index) return;
    const int64_t batch = group * topology_.items + tile.item;
    const int64_t stride = topology_.points[tile.side];
    const int skipped = moments_.first
                            ? std::clamp(moments_.fixed_axes - axes_.first, 0, axes_.count)
                            : axes_.count;
    const int64_t first_line = tile.item * topology_.dims + axes_.first;
    Lookahead lookahead = MomentPoints<T>::lookahead(topology_, moments_.target, batch, tile.item);
    if (moments_.first)
      lookahead.add(moments_.first + (first_line + skipped) * stride, axes_.count - skipped,
                    stride);
    if (moments_.filtered.count > 0) lookahead.add(moments_.filtered, batch);
    alignas(64) T filtered[kChunk * Width];
    alignas(64) T products[kChunk * Width] = {};
    tile.for_each_chunk([&](const Chunk& chunk) {
      lookahead.follow(chunk);
      const MomentPoints<T> points(topology_, moments_.target, batch, chunk);
      Values total{};
      for (int point = 0; point < chunk.count; ++point) {
        lookahead.fetch(point);
        Values first{};
        Values second{};
        Values own{};  // A masked or unreached point's may hold NaN.
        if (!points.stencil.is_masked(point)) {
          points.for_each_corner(
              point, steps_, table, [&](int64_t row, T weight, const Values& offset) {
                const Values moved =
                    Values::load(table, row) - offset * everywhere(table + row * Width);
                first = first + moved * weight;
                if constexpr (Second)
                  second = second - offset * weight * (Values::load(table, row) + moved);
              });
          if (points.gains[point] > 0)
            own = everywhere(points.rows + point * kFieldWidth) * points.gains[point];
        }
        first.store(filtered, point);
        (first * own).store(products, point);
        if constexpr (Second) total = total + second * own;
      }
      if constexpr (Second) tile_totals_[group * tiling_.size() + index].add(total);
      store_rows(filtered, Width, chunk, batch, moments_.filtered);
      for (int axis = skipped; axis < axes_.count; ++axis) {
        add_field_sums(products + (axis + 1) * kFieldWidth, chunk.count,
                       moments_.first + (first_line + axis) * stride + chunk.begin);
      }
    });
  }

  // Four points at a time, so that one transpose finishes four sums.
  static void add_field_sums(const T* first_field, int count, T* line) {
    T sums[kChunk];
    for (int point = 0; point < kChunk; point += 4) {
      Field fields[4];
      for (int lane = 0; lane < 4; ++lane) {
        fields[lane] = simd::load<Field>(first_field + (point + lane) * Width);
      }
      simd::transpose4(fields);
      simd::store(sums + point, fields[0] + fields[1] + (fields[2] + fields[3]));
    }
    std::transform(sums, sums + count, line, line, std::plus<>());
  }

  void add_totals(int64_t item) const {
    for (int axis = 0; axis < axes_.count; ++axis) {
      double sum = item_totals_[item].axes[axis];
      for (int64_t group = 0; group < moments_.groups; ++group) {
        for (int64_t tile = item * tiling_.per_item(); tile < (item + 1) * tiling_.per_item();
             ++tile) {
          sum += tile_totals_[group * tiling_.size() + tile].axes[axis];
        }
      }
      moments_.second[item * topology_.dims + axes_.first + axis] += sum;
    }
  }

  const Topology& topology_;
  const Moments<T>& moments_;
  const MomentAxes<T>& axes_;
  const Backwards<T>* backwards_;
  Tiling tiling_;
  int64_t group_size_;
  std::vector<Totals> tile_totals_;
  std::vector<Totals> item_totals_;    // of the blur
  std::vector<int64_t> first_vertex_;  // of each item, and the end of the last
  Values steps_[kMaxCorners];
};

template <class T>
int64_t table_size(const Topology& topology, int64_t groups, int axes) {
  int width = 0;
  visit_width<T>((axes + 1) * kFieldWidth, [&]<int Width>() { width = Width; });
  return round_up(groups * table_rows(topology) * width, kMaxWidth<T>);
}

}  // namespace

template <class T>
int64_t moment_scratch_size(const Topology& topology, const Moments<T>& moments, int axes) {
  const int64_t stages = moments.second ? topology.dims + 2 : 0;
  return table_size<T>(topology, moments.groups, axes) +
         stages * moments.groups * table_rows(topology) * kFieldWidth;
}

template <class T>
void add_moments(const Topology& topology, const Moments<T>& moments, const MomentAxes<T>& axes,
                 T* scratch) {
  const int64_t size = table_size<T>(topology, moments.groups, axes.count);
  visit_width<T>((axes.count + 1) * kFieldWidth, [&]<int Width>() {
    if constexpr (Width > kFieldWidth) {
      if (!moments.second)
        return MomentFilter<T, Width, false>(topology, moments, axes, nullptr).run(scratch);
      const Backwards<T> backwards(topology, moments, scratch + size);
      MomentFilter<T, Width, true>(topology, moments, axes, &backwards).run(scratch);
    }
  });
}

template int64_t moment_scratch_size(const Topology&, const Moments<float>&, int);
template int64_t moment_scratch_size(const Topology&, const Moments<double>&, int);
template void add_moments(const Topology&, const Moments<float>&, const MomentAxes<float>&, float*);
template void add_moments(const Topology&, const Moments<double>&, const MomentAxes<double>&,
                          double*);

}  // namespace torchops::lattice
