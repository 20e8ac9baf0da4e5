#include "lattice/filter.h"

#include <algorithm>
#include <vector>

#include "common/runtime.h"
#include "lattice/moments.h"
#include "lattice/panels.h"

namespace torchops::lattice {
namespace {

struct PanelTable : Panel {
  int64_t offset;  // among the kept tables
  int64_t size;
};

template <class T>
std::vector<PanelTable> plan_tables(const Filter<T>& filter, int channels) {
  const int64_t rows = filter.groups * table_rows(filter.topology);
  std::vector<PanelTable> tables;
  int64_t offset = 0;
  for (const Panel& panel : plan_panels<T>(channels, filter.normalize)) {
    tables.push_back({panel, offset, rows * panel.width});
    offset += round_up(tables.back().size, kMaxWidth<T>);  // keeps each table aligned
  }
  return tables;
}

// Takes the channels a field at a time, and the axes from `first_axis` on in even groups.
template <class T>
void add_all_moments(const Topology& topology, Moments<T> moments, int first_axis, T* scratch) {
  const PointRows<T> source = moments.source.rows;
  const PointRows<T> target = moments.target.rows;
  const Channels filtered = moments.filtered;
  const int columns = source.data.count + (source.ones || source.last);
  for (int first = 0; first < columns; first += kFieldWidth) {
    const auto field_of = [&](const PointRows<T>& rows) {
      const Channels data = rows.data.part(first, std::min(kFieldWidth, rows.data.count - first));
      return first + kFieldWidth < columns ? PointRows<T>{data}
                                           : PointRows<T>{data, rows.ones, rows.last};
    };
    moments.source.rows = field_of(source);
    moments.target.rows = field_of(target);
    moments.filtered =
        filtered.count > first ? filtered.part(first, moments.source.rows.data.count) : Channels{};
    for (int axis = first_axis; axis < topology.dims;) {
      const int count =
          ceil_div(topology.dims - axis, ceil_div(topology.dims - axis, kMostMomentAxes<T>));
      add_moments(topology, moments, MomentAxes<T>(topology.dims, axis, count), scratch);
      moments.filtered = {};
      axis += count;
    }
  }
}

// The smooth gradients of <cotangent's rows, unnormalised filter of the data's rows>. With the
// sources' comes the data's, in `of_data`.
template <class T>
void add_smooth_gradients(const Filter<T>& filter, const PointRows<T>& data,
                          const PointRows<T>& cotangent, const T* gain, const Channels& of_data,
                          const typename Filter<T>::Gradients& gradients) {
  const MomentSide<T> source{filter.source, data, nullptr};
  const MomentSide<T> target{filter.target, cotangent, gain};
  const Moments<T> at_targets{source,
                              target,
                              filter.groups,
                              filter.reverse,
                              filter.scale,
                              gradients.target_positions,
                              gradients.fixed_axes,
                              gradients.second_moments,
                              {}};
  const Moments<T> at_sources{target,
                              source,
                              filter.groups,
                              !filter.reverse,
                              filter.scale,
                              gradients.source_positions,
                              gradients.fixed_axes,
                              nullptr,
                              of_data};
  const int first_axis = at_targets.second ? 0 : gradients.fixed_axes;
  const int most_axes = std::min(filter.topology.dims - first_axis, kMostMomentAxes<T>);
  const Buffer<T> scratch(moment_scratch_size(filter.topology, at_targets, most_axes));
  if (at_targets.first || at_targets.second) {
    add_all_moments(filter.topology, at_targets, first_axis, scratch.data());
  }
  if (at_sources.first) {
    add_all_moments(filter.topology, at_sources, gradients.fixed_axes, scratch.data());
  }
}

}  // namespace

template <class T>
int64_t Filter<T>::kept_size(int channels) const {
  const PanelTable last = plan_tables(*this, channels).back();
  return last.offset + last.size;
}

template <class T>
void Filter<T>::forward(const Channels& data, const Channels& output, T* kept, T* gain) const {
  const std::vector<PanelTable> panels = plan_tables(*this, data.count);
  const Buffer<T> own_table(kept ? 0 : panels[0].size);
  for (const PanelTable& panel : panels) {
    const Table<T> table{kept ? kept + panel.offset : own_table.data(), groups, panel.width};
    spread<T>(topology, source, {panel.of(data), normalize}, nullptr, reverse, scale, table);
    slice(topology, target, table, panel.of(output), normalize, panel.first == 0 ? gain : nullptr);
  }
}

template <class T>
void Filter<T>::backward(const Channels& cotangent, const Channels& data, const T* kept,
                         const T* gain, const Gradients& gradients) const {
  const bool moves_points =
      gradients.source_positions || gradients.target_positions || gradients.second_moments;
  T* const exact_source = gradients.smooth ? nullptr : gradients.source_positions;
  T* const exact_target = gradients.smooth ? nullptr : gradients.target_positions;
  // Only the positions depend on the normaliser's column; without it, panels may be narrower.
  Filter adjoint = *this;
  adjoint.normalize = normalize && moves_points;
  const std::vector<PanelTable> panels = plan_tables(adjoint, cotangent.count);
  const int64_t batch_targets = groups * topology.items * topology.points[target.index];
  const Buffer<T> own_table(panels[0].size);
  const Buffer<T> normalizer_cotangent(adjoint.normalize ? batch_targets : 0);
  T* const last = adjoint.normalize ? normalizer_cotangent.data() : nullptr;

  for (const PanelTable& panel : panels) {
    const bool accumulate = panel.first > 0;
    if (exact_target || last) {
      const Table<T> blurred{const_cast<T*>(kept) + panel.offset, groups, panel.width};
      weight_gradient<T>(topology, target, {panel.of(cotangent)}, blurred,
                         {exact_target, true, accumulate, last});
    }
    if (gradients.smooth && moves_points) {
      add_smooth_gradients<T>(*this, {panel.of(data), normalize},
                              {panel.of(cotangent), false, last}, normalize ? gain : nullptr,
                              gradients.data ? panel.of(*gradients.data) : Channels{}, gradients);
      if (gradients.source_positions && gradients.fixed_axes < topology.dims) continue;
    }
    if (!gradients.data && !exact_source) continue;

    const Table<T> table{own_table.data(), groups, panel.width};
    spread<T>(topology, target, {panel.of(cotangent), false, last}, normalize ? gain : nullptr,
              !reverse, scale, table);
    if (gradients.data)
      slice<T>(topology, source, table, panel.of(*gradients.data), false, nullptr);
    if (exact_source) {
      const bool shared = exact_source == exact_target;
      weight_gradient<T>(topology, source, {panel.of(data), normalize}, table,
                         {exact_source, true, accumulate || shared});
    }
  }
}

template <class T>
void Filter<T>::target_weight_gradient(const Channels& cotangent, const Channels& data,
                                       T* gradient) const {
  const std::vector<PanelTable> panels = plan_tables(*this, data.count);
  const Buffer<T> own_table(panels[0].size);
  for (const PanelTable& panel : panels) {
    const Table<T> table{own_table.data(), groups, panel.width};
    spread<T>(topology, source, {panel.of(data)}, nullptr, reverse, scale, table);
    weight_gradient<T>(topology, target, {panel.of(cotangent)}, table,
                       {gradient, false, panel.first > 0});
  }
}

template struct Filter<float>;
template struct Filter<double>;

}  // namespace torchops::lattice
