// Splat: each tile adds its points into rows that no other tile writes, and the spill rows are
// then added to their vertices.
#include "common/runtime.h"
#include "lattice/cpu/layout.h"
#include "lattice/cpu/lookahead.h"
#include "lattice/cpu/row.h"

namespace torchops::lattice {
namespace {

template <class T, int Width>
void splat_chunk(const Stencil<T>& stencil, const Lookahead& lookahead, const T* rows,
                 T* __restrict table) {
  using Values = Row<T, Width>;
  for (int point = 0; point < stencil.count; ++point) {
    lookahead.fetch(point);
    if (stencil.is_masked(point)) continue;
    const Values values = Values::load(rows, point);
    for (int corner = 0; corner < stencil.corners; ++corner) {
      const int32_t row = stencil.rows[corner][point];
      (Values::load(table, row) + values * stencil.weights[corner][point]).store(table, row);
    }
  }
}

template <class T>
void apply_gain(const T* __restrict gain, Stencil<T>& stencil) {
  for (int corner = 0; corner < stencil.corners; ++corner) {
    for (int point = 0; point < stencil.count; ++point) {
      stencil.weights[corner][point] *= gain[point];
    }
  }
}

template <class T, int Width>
void merge_spills(const Schedule& schedule, int64_t spill_base, int begin, int end, T* table) {
  using Values = Row<T, Width>;
  constexpr int kAhead = 8;
  const int32_t last = schedule.first_merge[end];
  for (int32_t index = schedule.first_merge[begin]; index < last; ++index) {
    const int32_t upcoming = schedule.merge_order[std::min(index + kAhead, last - 1)];
    Values::prefetch(table, spill_base + upcoming);
    Values::prefetch(table, schedule.spill_vertices[upcoming]);
    const int32_t spill = schedule.merge_order[index];
    const int32_t vertex = schedule.spill_vertices[spill];
    (Values::load(table, vertex) + Values::load(table, spill_base + spill)).store(table, vertex);
  }
}

}  // namespace

int64_t table_rows(const Topology& topology) {
  return 1 + topology.vertices + Schedule(topology).spills;
}

template <class T>
void splat(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
           const Table<T>& table) {
  const Tiling tiling(topology);
  const Schedule schedule(topology);
  const int64_t points = topology.points[side.index];
  const int64_t spill_base = topology.vertices + 1;
  const int64_t width = table.width;
  const int64_t group_size = table_rows(topology) * width;
  for (int64_t group = 0; group < table.groups; ++group) {
    std::fill_n(table.values + group * group_size, width, 0);
  }

  parallel_tasks(table.groups * tiling.size(), [&](int64_t task) {
    const int64_t group = task / tiling.size();
    const int64_t index = task % tiling.size();
    T* values = table.values + group * group_size;
    std::fill(values + schedule.first_vertex[index] * width,
              values + schedule.first_vertex[index + 1] * width, 0);
    std::fill(values + (spill_base + schedule.first_spill[index]) * width,
              values + (spill_base + schedule.first_spill[index + 1]) * width, 0);
    const Tile tile = tiling[index];
    if (tile.side != side.index) return;
    Lookahead lookahead;
    lookahead.add(topology, side, tile.item);
    lookahead.add(rows.data, group * topology.items + tile.item);
    tile.for_each_chunk([&](const Chunk& chunk) {
      lookahead.follow(chunk);
      alignas(64) T chunk_rows[kChunk * kMaxWidth<T>];
      load_rows(rows, group * topology.items + tile.item, points, chunk, width, chunk_rows);
      Stencil<T> stencil(topology, side, chunk);
      if (gain) apply_gain(gain + tile.item * points + chunk.begin, stencil);
      visit_width<T>(width, [&]<int Width>() {
        splat_chunk<T, Width>(stencil, lookahead, chunk_rows, values);
      });
    });
  });

  if (schedule.spills == 0) return;
  parallel_tasks(table.groups * Schedule::kMergeTasks, [&](int64_t task) {
    T* values = table.values + task / Schedule::kMergeTasks * group_size;
    const int range = task % Schedule::kMergeTasks;
    visit_width<T>(width, [&]<int Width>() {
      merge_spills<T, Width>(schedule, spill_base, range, range + 1, values);
    });
  });
}

template void splat(const Topology&, const Side<float>&, const PointRows<float>&, const float*,
                    const Table<float>&);
template void splat(const Topology&, const Side<double>&, const PointRows<double>&, const double*,
                    const Table<double>&);

}  // namespace torchops::lattice
