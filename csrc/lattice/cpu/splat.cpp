// Splat: each tile adds its points into rows that no other tile writes, and the spill rows are
// then added to their vertices.
#include "common/runtime.h"
#include "lattice/cpu/layout.h"
#include "lattice/cpu/steps.h"

namespace torchops::lattice {
namespace {

template <class T, int Width>
void splat_rows(const Stencil<T>& stencil, const Lookahead& lookahead, const T* rows, T scale,
                T* __restrict table) {
  using Values = Row<T, Width>;
  for (int point = 0; point < stencil.count; ++point) {
    lookahead.fetch(point);
    if (stencil.is_masked(point)) continue;
    const Values values = Values::load(rows, point) * scale;
    for (int corner = 0; corner < stencil.corners; ++corner) {
      const int32_t row = stencil.rows[corner][point];
      (Values::load(table, row) + values * stencil.weights[corner][point]).store(table, row);
    }
  }
}

template <class T, int Width>
void merge_spills(const Schedule& schedule, int64_t spill_base, int task, T* table) {
  using Values = Row<T, Width>;
  constexpr int kAhead = 16;
  const int32_t last = schedule.first_merge[task + 1];
  for (int32_t index = schedule.first_merge[task]; index < last; ++index) {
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
void clear_tile(const Topology& topology, int64_t tile, int width, T* table) {
  const Schedule schedule(topology);
  const auto clear = [&](int64_t begin, int64_t end) {
    std::fill(table + begin * width, table + end * width, 0);
  };
  const int64_t spill_base = topology.vertices + 1;
  clear(schedule.first_vertex[tile], schedule.first_vertex[tile + 1]);
  clear(spill_base + schedule.first_spill[tile], spill_base + schedule.first_spill[tile + 1]);
}

template <class T>
void splat_chunk(const Stencil<T>& stencil, const Lookahead& lookahead, const T* rows, T scale,
                 int width, T* table) {
  visit_width<T>(
      width, [&]<int Width>() { splat_rows<T, Width>(stencil, lookahead, rows, scale, table); });
}

template <class T>
void finish_splat(const Topology& topology, const Table<T>& table) {
  const Schedule schedule(topology);
  const int64_t group_size = table_rows(topology) * table.width;
  for (int64_t group = 0; group < table.groups; ++group) {
    std::fill_n(table.values + group * group_size, table.width, 0);
  }
  if (schedule.spills == 0) return;
  parallel_tasks(table.groups * Schedule::kMergeTasks, [&](int64_t task) {
    T* values = table.values + task / Schedule::kMergeTasks * group_size;
    visit_width<T>(table.width, [&]<int Width>() {
      merge_spills<T, Width>(schedule, topology.vertices + 1, task % Schedule::kMergeTasks, values);
    });
  });
}

template <class T>
void splat(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
           T scale, const Table<T>& table) {
  const Tiling tiling(topology);
  const int64_t points = topology.points[side.index];
  const int64_t group_size = table_rows(topology) * table.width;
  parallel_tasks(table.groups * tiling.size(), [&](int64_t task) {
    const int64_t group = task / tiling.size();
    T* values = table.values + group * group_size;
    clear_tile(topology, task % tiling.size(), table.width, values);
    const Tile tile = tiling[task % tiling.size()];
    if (tile.side != side.index) return;
    const int64_t batch = group * topology.items + tile.item;
    Lookahead lookahead;
    lookahead.add(topology, side, tile.item);
    lookahead.add(rows.data, batch);
    tile.for_each_chunk([&](const Chunk& chunk) {
      lookahead.follow(chunk);
      alignas(64) T chunk_rows[kChunk * kMaxWidth<T>];
      load_rows(rows, batch, points, chunk, table.width, chunk_rows);
      Stencil<T> stencil(topology, side, chunk);
      if (gain) stencil.multiply(gain + tile.item * points + chunk.begin);
      splat_chunk(stencil, lookahead, chunk_rows, scale, table.width, values);
    });
  });
  finish_splat(topology, table);
}

template void clear_tile(const Topology&, int64_t, int, float*);
template void clear_tile(const Topology&, int64_t, int, double*);
template void splat_chunk(const Stencil<float>&, const Lookahead&, const float*, float, int,
                          float*);
template void splat_chunk(const Stencil<double>&, const Lookahead&, const double*, double, int,
                          double*);
template void finish_splat(const Topology&, const Table<float>&);
template void finish_splat(const Topology&, const Table<double>&);
template void splat(const Topology&, const Side<float>&, const PointRows<float>&, const float*,
                    float, const Table<float>&);
template void splat(const Topology&, const Side<double>&, const PointRows<double>&, const double*,
                    double, const Table<double>&);

}  // namespace torchops::lattice
