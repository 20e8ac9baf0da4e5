#include "lattice/filter.h"

#include <algorithm>
#include <vector>

#include "common/runtime.h"

namespace torchops::lattice {
namespace {

struct Panel {
  int first;
  int count;
  int width;
  int64_t offset;  // of its table among the kept ones
  int64_t size;    // of its table

  Channels of(Channels all) const {
    visit_dtype(all.dtype, [&]<class Stored>() { all.data = all.at<Stored>(0, first, 0); });
    all.count = count;
    return all;
  }
};

// The first panel is the widest.
template <class T>
std::vector<Panel> plan_panels(const Filter<T>& filter, int channels) {
  const int capacity = kMaxWidth<T> - filter.normalize;
  const int64_t rows = filter.groups * table_rows(filter.topology);
  std::vector<Panel> panels;
  int64_t offset = 0;
  int first = 0;
  // Even with no channels there is one panel, so that every output is written.
  do {
    const int count = std::min(capacity, channels - first);
    visit_width<T>(count + filter.normalize, [&]<int Width>() {
      panels.push_back({first, count, Width, offset, rows * Width});
    });
    offset += round_up(panels.back().size, kMaxWidth<T>);  // keeps each table aligned
    first += count;
  } while (first < channels);
  return panels;
}

// Splats and blurs into `table`.
template <class T>
void spread(const Filter<T>& filter, const Side<T>& side, const PointRows<T>& rows, const T* gain,
            bool reverse, Table<T> table, T* scratch) {
  Table<T> other{scratch, table.groups, table.width};
  if (blur_ends_in_other(filter.topology.dims)) std::swap(table, other);
  splat(filter.topology, side, rows, gain, table);
  blur(filter.topology, table, other, reverse, filter.scale);
}

}  // namespace

template <class T>
int64_t Filter<T>::kept_size(int channels) const {
  const Panel last = plan_panels(*this, channels).back();
  return last.offset + last.size;
}

template <class T>
void Filter<T>::forward(const Channels& data, const Channels& output, T* kept, T* gain) const {
  const std::vector<Panel> panels = plan_panels(*this, data.count);
  const Buffer<T> own_table(kept ? 0 : panels[0].size);
  const Buffer<T> scratch(panels[0].size);
  for (const Panel& panel : panels) {
    const Table<T> table{kept ? kept + panel.offset : own_table.data(), groups, panel.width};
    spread<T>(*this, source, {panel.of(data), normalize}, nullptr, reverse, table, scratch.data());
    slice(topology, target, table, panel.of(output), normalize, panel.first == 0 ? gain : nullptr);
  }
}

template <class T>
void Filter<T>::backward(const Channels& cotangent, const Channels& data, const T* kept,
                         const T* gain, const Gradients& gradients) const {
  const bool moves_points = gradients.source_positions || gradients.target_positions;
  // Only the positions depend on the normaliser's column; without it, panels may be narrower.
  Filter adjoint = *this;
  adjoint.normalize = normalize && moves_points;
  const std::vector<Panel> panels = plan_panels(adjoint, cotangent.count);
  const int64_t batch_targets = groups * topology.items * topology.points[target.index];
  const Buffer<T> own_table(panels[0].size);
  const Buffer<T> scratch(panels[0].size);
  const Buffer<T> normalizer_cotangent(adjoint.normalize ? batch_targets : 0);
  T* const last = adjoint.normalize ? normalizer_cotangent.data() : nullptr;

  for (const Panel& panel : panels) {
    const bool accumulate = panel.first > 0;
    if (gradients.target_positions || last) {
      const Table<T> blurred{const_cast<T*>(kept) + panel.offset, groups, panel.width};
      weight_gradient<T>(topology, target, {panel.of(cotangent)}, blurred,
                         {gradients.target_positions, true, accumulate, last});
    }
    if (!gradients.data && !gradients.source_positions) continue;

    const Table<T> table{own_table.data(), groups, panel.width};
    spread<T>(*this, target, {panel.of(cotangent), false, last}, normalize ? gain : nullptr,
              !reverse, table, scratch.data());
    if (gradients.data)
      slice<T>(topology, source, table, panel.of(*gradients.data), false, nullptr);
    if (gradients.source_positions) {
      const bool shared = gradients.source_positions == gradients.target_positions;
      weight_gradient<T>(topology, source, {panel.of(data), normalize}, table,
                         {gradients.source_positions, true, accumulate || shared});
    }
  }
}

template <class T>
void Filter<T>::target_weight_gradient(const Channels& cotangent, const Channels& data,
                                       T* gradient) const {
  const std::vector<Panel> panels = plan_panels(*this, data.count);
  const Buffer<T> own_table(panels[0].size);
  const Buffer<T> scratch(panels[0].size);
  for (const Panel& panel : panels) {
    const Table<T> table{own_table.data(), groups, panel.width};
    spread<T>(*this, source, {panel.of(data)}, nullptr, reverse, table, scratch.data());
    weight_gradient<T>(topology, target, {panel.of(cotangent)}, table,
                       {gradient, false, panel.first > 0});
  }
}

template struct Filter<float>;
template struct Filter<double>;

}  // namespace torchops::lattice
