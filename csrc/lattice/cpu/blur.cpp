// Blur: one pass of [1/4, 1/2, 1/4] per axis. The result is then copied into the spill rows, so
// that each tile slices from the same rows that it splats into.
#include "common/runtime.h"
#include "lattice/cpu/row.h"

namespace torchops::lattice {
namespace {

constexpr int64_t kValuesPerTask = 16384;

template <class T, int Width>
void blur_rows(const int32_t* next, const int32_t* previous, T scale, int64_t begin, int64_t end,
               const T* source, T* __restrict target) {
  using Values = Row<T, Width>;
  const T center = scale / 2;
  const T side = scale / 4;
  for (int64_t row = begin; row < end; ++row) {
    const Values around = Values::load(source, next[row]) + Values::load(source, previous[row]);
    (Values::load(source, row) * center + around * side).store(target, row);
  }
}

template <class T, int Width>
void fill_spills(const int32_t* vertices, int64_t spill_base, int64_t begin, int64_t end,
                 T* table) {
  for (int64_t spill = begin; spill < end; ++spill) {
    Row<T, Width>::load(table, vertices[spill]).store(table, spill_base + spill);
  }
}

// Shares `rows` rows of every group among the threads, as visit(group, begin, end).
template <class T, class Visit>
void for_row_ranges(const Table<T>& table, int64_t rows, Visit visit) {
  parallel_for(table.groups * rows, kValuesPerTask / table.width, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin / rows; group * rows < end; ++group) {
      visit(group, std::max<int64_t>(begin - group * rows, 0), std::min(end - group * rows, rows));
    }
  });
}

}  // namespace

template <class T>
void blur(const Topology& topology, Table<T> table, Table<T> other, bool reverse, T scale) {
  const int64_t group_size = table_rows(topology) * table.width;
  for (int pass = 0; pass <= topology.dims; ++pass) {
    const int axis = reverse ? topology.dims - pass : pass;
    for_row_ranges(table, topology.vertices + 1, [&](int64_t group, int64_t begin, int64_t end) {
      visit_width<T>(table.width, [&]<int Width>() {
        blur_rows<T, Width>(topology.next_along(axis), topology.previous_along(axis),
                            pass == topology.dims ? scale : 1, begin, end,
                            table.values + group * group_size, other.values + group * group_size);
      });
    });
    std::swap(table, other);
  }

  const Schedule schedule(topology);
  for_row_ranges(table, schedule.spills, [&](int64_t group, int64_t begin, int64_t end) {
    visit_width<T>(table.width, [&]<int Width>() {
      fill_spills<T, Width>(schedule.spill_vertices, topology.vertices + 1, begin, end,
                            table.values + group * group_size);
    });
  });
}

template void blur(const Topology&, Table<float>, Table<float>, bool, float);
template void blur(const Topology&, Table<double>, Table<double>, bool, double);

}  // namespace torchops::lattice
