// Blur: one pass of [1/4, 1/2, 1/4] per axis. The result is then copied into the spill rows, so
// that each tile slices from the same rows that it splats into.
//
// A table too large for the cache goes through all passes in waves. Neighbours have nearby numbers,
// so each pass can follow the one before it closely: it takes the rows whose neighbours that pass
// has finished, which also means that nothing still needs the values that it overwrites.
#include <numeric>
#include <utility>
#include <vector>

#include "common/runtime.h"
#include "lattice/cpu/row.h"

namespace torchops::lattice {
namespace {

constexpr int64_t kValuesPerTask = 16384;
constexpr int64_t kCacheBytes = 8 << 20;
constexpr int64_t kWaveBytesPerThread = 1 << 20;
constexpr int64_t kBlockRows = 512;
constexpr int64_t kRowsAhead = 32;

template <class T, int Width>
void blur_rows(const int32_t* next, const int32_t* previous, T scale, int64_t begin, int64_t end,
               const T* source, T* __restrict target) {
  using Values = Row<T, Width>;
  const T center = scale / 2;
  const T side = scale / 4;
  for (int64_t row = begin; row < end; ++row) {
    if constexpr (Width * sizeof(T) >= 64) {
      const int64_t ahead = std::min(row + kRowsAhead, end - 1);
      Values::prefetch(source, next[ahead]);
      Values::prefetch(source, previous[ahead]);
    }
    const Values around = Values::load(source, next[row]) + Values::load(source, previous[row]);
    (Values::load(source, row) * center + around * side).store(target, row);
  }
}

template <class T, int Width>
void fill_spills(const int32_t* vertices, int64_t spill_base, int64_t begin, int64_t end,
                 T* table) {
  for (int64_t spill = begin; spill < end; ++spill) {
    Row<T, Width>::prefetch(table, vertices[std::min(spill + kRowsAhead, end - 1)]);
    Row<T, Width>::load(table, vertices[spill]).store(table, spill_base + spill);
  }
}

// Shares rows [first, last) of every group among the threads, as visit(group, begin, end).
template <class T, class Visit>
void for_row_ranges(const Table<T>& table, int64_t first, int64_t last, Visit visit) {
  const int64_t rows = last - first;
  parallel_for(table.groups * rows, kValuesPerTask / table.width, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin / rows; group * rows < end; ++group) {
      visit(group, first + std::max<int64_t>(begin - group * rows, 0),
            first + std::min(end - group * rows, rows));
    }
  });
}

// For each block of rows, the highest neighbour of any row in it or before it.
std::vector<int32_t> find_reach(const Topology& topology) {
  const int64_t rows = topology.vertices + 1;
  std::vector<int32_t> reach(ceil_div(rows, kBlockRows));
  parallel_for(reach.size(), 16, [&](int64_t begin, int64_t end) {
    for (int line = 0; line < 2 * (topology.dims + 1); ++line) {
      const int32_t* neighbors = topology.neighbors + line * rows;
      for (int64_t block = begin; block < end; ++block) {
        const int64_t last = std::min((block + 1) * kBlockRows, rows);
        int32_t highest = std::max<int32_t>(reach[block], last - 1);
        for (int64_t row = block * kBlockRows; row < last; ++row) {
          highest = std::max(highest, neighbors[row]);
        }
        reach[block] = highest;
      }
    }
  });
  std::partial_sum(reach.begin(), reach.end(), reach.begin(),
                   [](auto a, auto b) { return std::max(a, b); });
  return reach;
}

}  // namespace

template <class T>
void blur(const Topology& topology, Table<T> table, Table<T> other, bool reverse, T scale) {
  const int dims = topology.dims;
  const int64_t rows = topology.vertices + 1;
  const int64_t group_size = table_rows(topology) * table.width;
  T* const tables[] = {table.values, other.values};
  const auto run_pass = [&](int pass, int64_t first, int64_t last) {
    const int axis = reverse ? dims - pass : pass;
    for_row_ranges(table, first, last, [&](int64_t group, int64_t begin, int64_t end) {
      visit_width<T>(table.width, [&]<int Width>() {
        blur_rows<T, Width>(topology.next_along(axis), topology.previous_along(axis),
                            pass == dims ? scale : 1, begin, end,
                            tables[pass % 2] + group * group_size,
                            tables[(pass + 1) % 2] + group * group_size);
      });
    });
  };

  const int64_t row_bytes = std::max<int64_t>(table.groups, 1) * table.width * sizeof(T);
  const bool fits_cache = rows * row_bytes <= kCacheBytes;
  const int64_t wave = fits_cache ? rows : ceil_div(kWaveBytesPerThread * num_threads(), row_bytes);
  const std::vector<int32_t> reach = fits_cache ? std::vector<int32_t>() : find_reach(topology);
  int64_t done[kMaxCorners] = {};
  while (done[dims] < rows) {
    int64_t ready = std::min(done[0] + wave, rows);
    for (int pass = 0; pass <= dims; ++pass) {
      run_pass(pass, std::exchange(done[pass], ready), ready);
      if (ready == rows) continue;
      ready = (std::lower_bound(reach.begin(), reach.end(), ready) - reach.begin()) * kBlockRows;
    }
  }

  const Schedule schedule(topology);
  for_row_ranges(table, 0, schedule.spills, [&](int64_t group, int64_t begin, int64_t end) {
    visit_width<T>(table.width, [&]<int Width>() {
      fill_spills<T, Width>(schedule.spill_vertices, rows, begin, end,
                            tables[(dims + 1) % 2] + group * group_size);
    });
  });
}

template void blur(const Topology&, Table<float>, Table<float>, bool, float);
template void blur(const Topology&, Table<double>, Table<double>, bool, double);

}  // namespace torchops::lattice
