// Blur: one pass of [1/4, 1/2, 1/4] per axis. The result is then copied into the spill rows, so
// that each tile slices from the same rows that it splats into.
#include "lattice/cpu/segments.h"
#include "lattice/cpu/steps.h"

namespace torchops::lattice {
namespace {

constexpr int64_t kValuesPerTask = 16384;
// Tables up to this size stay in the cache from one whole pass to the next.
constexpr int64_t kCacheBytes = 8 << 20;
constexpr int64_t kWaveBytes = 256 << 10;
constexpr int64_t kRowsAhead = 32;

template <class T, int Width>
void blur_range(const int32_t* next, const int32_t* previous, T scale, int64_t begin, int64_t end,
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

// Enough segments to give all threads equal shares, unless they would be too short.
template <class T>
int64_t parts_per_group(const Table<T>& table, int64_t rows) {
  const int64_t worthwhile = ceil_div(rows * table.width, kValuesPerTask);
  return std::min(num_threads() / std::gcd<int64_t>(table.groups, num_threads()), worthwhile);
}

template <class T, class Run>
void run_passes(const Topology& topology, const Table<T>& table, Run run) {
  const int passes = topology.dims + 1;
  const int64_t rows = topology.vertices + 1;
  const int64_t parts = parts_per_group(table, rows);
  const auto boundary = [&](int64_t part) {
    return std::min(round_up(rows * part / parts, kBlurBlock), rows);
  };
  std::vector<Segment> segments;
  for (int64_t group = 0; group < table.groups; ++group) {
    for (int64_t part = 0; part < parts; ++part) {
      segments.emplace_back(group, boundary(part), boundary(part + 1));
    }
  }
  const int64_t grain = std::max<int64_t>(kValuesPerTask * parts / (rows * table.width), 1);
  const auto for_each_segment = [&](auto visit) {
    parallel_for(segments.size(), grain, [&](int64_t begin, int64_t end) {
      std::for_each(segments.begin() + begin, segments.begin() + end, visit);
    });
  };

  const int64_t row_bytes = table.width * sizeof(T);
  if (table.groups * rows * row_bytes > kCacheBytes) {
    const Reach reach(topology);
    for_each_segment([&](Segment& segment) {
      segment.run_inside(reach, passes, round_up(kWaveBytes / row_bytes, kBlurBlock), run);
    });
  }
  for (int pass = 0; pass < passes; ++pass) {
    for_each_segment([&](const Segment& segment) { segment.run_edges(pass, run); });
  }
}

}  // namespace

bool blur_ends_in_other(int dims) {
  return dims % 2 == 0;
}

template <class T>
void blur_rows(const Topology& topology, int axis, int width, T scale, int64_t begin, int64_t end,
               const T* source, T* target) {
  visit_width<T>(width, [&]<int Width>() {
    blur_range<T, Width>(topology.next_along(axis), topology.previous_along(axis), scale, begin,
                         end, source, target);
  });
}

template <class T>
void blur_with(const Topology& topology, const Table<T>& table, T* other,
               const BlurRows<T>& blur_pass) {
  const int dims = topology.dims;
  const int64_t group_size = table_rows(topology) * table.width;
  T* const tables[] = {table.values, other};
  // Row 0 stands for every missing neighbour. All segments read it, so no pass may write it.
  for (int64_t group = 0; group < table.groups; ++group) {
    std::fill_n(other + group * group_size, table.width, 0);
  }
  run_passes(topology, table, [&](int64_t group, int pass, int64_t begin, int64_t end) {
    begin = std::max<int64_t>(begin, 1);
    if (begin >= end) return;
    blur_pass(group, pass, begin, end, tables[pass % 2] + group * group_size,
              tables[(pass + 1) % 2] + group * group_size);
  });

  const Schedule schedule(topology);
  const int64_t spills = schedule.spills;
  const int64_t grain = kValuesPerTask / table.width;
  parallel_for(table.groups * spills, grain, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin / spills; group * spills < end; ++group) {
      visit_width<T>(table.width, [&]<int Width>() {
        fill_spills<T, Width>(schedule.spill_vertices, topology.vertices + 1,
                              std::max<int64_t>(begin - group * spills, 0),
                              std::min(end - group * spills, spills),
                              tables[(dims + 1) % 2] + group * group_size);
      });
    }
  });
}

template <class T>
void blur(const Topology& topology, Table<T> table, Table<T> other, bool reverse, T scale) {
  const auto blur_pass = [&](int64_t, int pass, int64_t begin, int64_t end, const T* source,
                             T* target) {
    const int axis = reverse ? topology.dims - pass : pass;
    blur_rows<T>(topology, axis, table.width, pass == topology.dims ? scale : 1, begin, end, source,
                 target);
  };
  blur_with<T>(topology, table, other.values, blur_pass);
}

template void blur_rows(const Topology&, int, int, float, int64_t, int64_t, const float*, float*);
template void blur_rows(const Topology&, int, int, double, int64_t, int64_t, const double*,
                        double*);
template void blur_with(const Topology&, const Table<float>&, float*, const BlurRows<float>&);
template void blur_with(const Topology&, const Table<double>&, double*, const BlurRows<double>&);
template void blur(const Topology&, Table<float>, Table<float>, bool, float);
template void blur(const Topology&, Table<double>, Table<double>, bool, double);

}  // namespace torchops::lattice
