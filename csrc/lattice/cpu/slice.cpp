// Slice: each point interpolates the rows at its corners.
#include "common/runtime.h"
#include "lattice/cpu/layout.h"
#include "lattice/cpu/row.h"

namespace torchops::lattice {
namespace {

template <class T, int Width>
void slice_chunk(const Stencil<T>& stencil, const T* table, bool normalize, T* __restrict rows,
                 T* __restrict gains) {
  for (int point = 0; point < stencil.count; ++point) {
    Row<T, Width> values = stencil.template interpolate<Width>(table, point);
    if (normalize) {
      gains[point] = reciprocal_or_zero(values.last());
      values = values * gains[point];
    }
    values.store(rows, point);
  }
}

}  // namespace

template <class T>
void slice(const Topology& topology, const Side<T>& side, const Table<T>& table,
           const Channels& output, bool normalize, T* gain) {
  const Tiling tiling(topology);
  const int64_t group_size = table_rows(topology) * table.width;
  parallel_tasks(table.groups * tiling.size(), [&](int64_t task) {
    const int64_t group = task / tiling.size();
    const Tile tile = tiling[task % tiling.size()];
    if (tile.side != side.index) return;
    tile.for_each_chunk([&](const Chunk& chunk) {
      alignas(64) T rows[kChunk * kMaxWidth<T>];
      T unused_gains[kChunk];
      T* gains = gain && group == 0 ? gain + tile.item * topology.points[side.index] + chunk.begin
                                    : unused_gains;
      const Stencil<T> stencil(topology, side, chunk);
      visit_width<T>(table.width, [&]<int Width>() {
        slice_chunk<T, Width>(stencil, table.values + group * group_size, normalize, rows, gains);
      });
      store_rows(rows, table.width, chunk, group * topology.items + tile.item, output);
    });
  });
}

template void slice(const Topology&, const Side<float>&, const Table<float>&, const Channels&, bool,
                    float*);
template void slice(const Topology&, const Side<double>&, const Table<double>&, const Channels&,
                    bool, double*);

}  // namespace torchops::lattice
