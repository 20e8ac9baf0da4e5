// Blur: one pass per axis, in place along its chains. The result is then copied into the spill
// rows, so that each tile slices from the same rows that it splats into.
#include "lattice/cpu/chains.h"
#include "lattice/cpu/steps.h"

namespace torchops::lattice {
namespace {

constexpr int64_t kValuesPerTask = 16384;
constexpr int64_t kRowsAhead = 32;

template <class T, int Width>
void blur_chains(const Chains chains, T* table) {
  using Values = Row<T, Width>;
  if (chains.begin == chains.end) return;
  Values before{};
  Values own = Values::load(table, *chains.begin & kVertexBits);
  chains.for_each([&](int64_t vertex, int64_t following, int32_t goes_on, int64_t later) {
    Values::prefetch(table, later);
    const Values after = Values::load(table, following);
    (own + (before + after.masked(goes_on)) * T{0.5}).store(table, vertex);
    before = own.masked(goes_on);
    own = after;
  });
}

template <class T, int Width>
void copy_to_spills(const int32_t* vertices, int64_t spill_base, int64_t begin, int64_t end,
                    T* table) {
  for (int64_t spill = begin; spill < end; ++spill) {
    Row<T, Width>::prefetch(table, vertices[std::min(spill + kRowsAhead, end - 1)]);
    Row<T, Width>::load(table, vertices[spill]).store(table, spill_base + spill);
  }
}

}  // namespace

template <class T>
void blur_along(const Topology& topology, int axis, const Table<T>& table) {
  const int64_t group_size = table_rows(topology) * table.width;
  ChainList(topology, axis)
      .for_each_part(table.groups, table.width, [&](int64_t group, int64_t, const Chains& chains) {
        visit_width<T>(table.width, [&]<int Width>() {
          blur_chains<T, Width>(chains, table.values + group * group_size);
        });
      });
}

template <class T>
void fill_spills(const Topology& topology, const Table<T>& table) {
  const Schedule schedule(topology);
  const int64_t spills = schedule.spills;
  const int64_t group_size = table_rows(topology) * table.width;
  parallel_for(table.groups * spills, kValuesPerTask / table.width,
               [&](int64_t begin, int64_t end) {
                 for (int64_t group = begin / spills; group * spills < end; ++group) {
                   visit_width<T>(table.width, [&]<int Width>() {
                     copy_to_spills<T, Width>(schedule.spill_vertices, topology.vertices + 1,
                                              std::max<int64_t>(begin - group * spills, 0),
                                              std::min(end - group * spills, spills),
                                              table.values + group * group_size);
                   });
                 }
               });
}

template <class T>
void blur(const Topology& topology, const Table<T>& table, bool reverse) {
  for (int pass = 0; pass <= topology.dims; ++pass) {
    blur_along(topology, reverse ? topology.dims - pass : pass, table);
  }
  fill_spills(topology, table);
}

template <class T>
void spread(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
            bool reverse, T scale, const Table<T>& table) {
  splat(topology, side, rows, gain, splat_scale(topology, scale), table);
  blur(topology, table, reverse);
}

template void blur_along(const Topology&, int, const Table<float>&);
template void blur_along(const Topology&, int, const Table<double>&);
template void fill_spills(const Topology&, const Table<float>&);
template void fill_spills(const Topology&, const Table<double>&);
template void blur(const Topology&, const Table<float>&, bool);
template void blur(const Topology&, const Table<double>&, bool);
template void spread(const Topology&, const Side<float>&, const PointRows<float>&, const float*,
                     bool, float, const Table<float>&);
template void spread(const Topology&, const Side<double>&, const PointRows<double>&, const double*,
                     bool, double, const Table<double>&);

}  // namespace torchops::lattice
