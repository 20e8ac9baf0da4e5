// Slice: each point interpolates the rows at its corners.
#include "common/runtime.h"
#include "lattice/cpu/layout.h"
#include "lattice/cpu/steps.h"

namespace torchops::lattice {
namespace {

// Several points at a time, as far as registers allow: their sums do not wait for each other.
// Calls finish(point, row) for each.
template <class T, int Width, class Finish>
TORCHOPS_INLINE void interpolate(const Stencil<T>& stencil, const Lookahead& lookahead,
                                 const T* table, Finish finish) {
  using Values = Row<T, Width>;
  constexpr int kTogether = Values::kParts <= 3 ? 4 : 1;
  for (int first = 0; first < stencil.count; first += kTogether) {
    Values sums[kTogether] = {};
    for (int corner = 0; corner < stencil.corners; ++corner) {
#pragma GCC unroll 4
      for (int lane = 0; lane < kTogether; ++lane) {
        const Values values = Values::load(table, stencil.rows[corner][first + lane]);
        sums[lane] = sums[lane] + values * stencil.weights[corner][first + lane];
      }
    }
#pragma GCC unroll 4
    for (int lane = 0; lane < kTogether; ++lane) {
      lookahead.fetch(first + lane);
      finish(first + lane, sums[lane]);
    }
  }
}

// Normalises unless `gains` is null.
template <class T, int Width>
void slice_chunk(const Stencil<T>& stencil, const Lookahead& lookahead, const T* table,
                 T* __restrict rows, T* __restrict gains) {
  interpolate<T, Width>(stencil, lookahead, table, [=](int point, Row<T, Width> values) {
    if (gains) {
      gains[point] = reciprocal_or_zero(values.last());
      values = values * gains[point];
    }
    values.store(rows, point);
  });
}

}  // namespace

template <class T>
void add_slice(const Stencil<T>& stencil, const Lookahead& lookahead, const T* table, int width,
               const T* factors, T* rows) {
  visit_width<T>(width, [&]<int Width>() {
    using Values = Row<T, Width>;
    const Values scale = Values::load(factors, 0);
    interpolate<T, Width>(stencil, lookahead, table, [=](int point, const Values& values) {
      (Values::load(rows, point) + values * scale).store(rows, point);
    });
  });
}

template <class T>
void slice(const Topology& topology, const Side<T>& side, const Table<T>& table,
           const Channels& output, bool normalize, T* gain) {
  const Tiling tiling(topology);
  const int64_t group_size = table_rows(topology) * table.width;
  parallel_tasks(table.groups * tiling.size(), [&](int64_t task) {
    const int64_t group = task / tiling.size();
    const Tile tile = tiling[task % tiling.size()];
    if (tile.side != side.index) return;
    const int64_t batch = group * topology.items + tile.item;
    Lookahead lookahead;
    lookahead.add(topology, side, tile.item);
    lookahead.add(output, batch);
    const T* const values = table.values + group * group_size;
    TableLookahead<T> table_lookahead(topology, task % tiling.size(), values, table.width);
    tile.for_each_chunk([&](const Chunk& chunk) {
      table_lookahead.next_chunk();
      alignas(64) T rows[kChunk * kMaxWidth<T>];
      alignas(64) T gains[kChunk];
      const Stencil<T> stencil(topology, side, chunk);
      lookahead.follow(chunk);
      visit_width<T>(table.width, [&]<int Width>() {
        slice_chunk<T, Width>(stencil, lookahead, values, rows, normalize ? gains : nullptr);
      });
      store_rows(rows, table.width, chunk, batch, output);
      if (gain && group == 0) {
        std::copy_n(gains, chunk.count,
                    gain + tile.item * topology.points[side.index] + chunk.begin);
      }
    });
  });
}

template void add_slice(const Stencil<float>&, const Lookahead&, const float*, int, const float*,
                        float*);
template void add_slice(const Stencil<double>&, const Lookahead&, const double*, int, const double*,
                        double*);
template void slice(const Topology&, const Side<float>&, const Table<float>&, const Channels&, bool,
                    float*);
template void slice(const Topology&, const Side<double>&, const Table<double>&, const Channels&,
                    bool, double*);

}  // namespace torchops::lattice
