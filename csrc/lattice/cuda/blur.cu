// Blur: [1/4, 1/2, 1/4] along each axis, with a thread for each piece of each row. A launch takes
// two axes: reading the neighbours' neighbours, mostly from cache, costs less than sending the
// table to memory and back.
#include <utility>

#include "lattice/cuda/piece.h"
#include "lattice/cuda/steps.h"

namespace torchops::lattice {
namespace {

constexpr int kThreads = 256;
// Two axes read 9 rows where two launches would read 6 and write one more. Three would read 27.
constexpr int kMostAxes = 2;

// The neighbours along one launch's axes, in the order in which they are blurred.
struct Axes {
  const int32_t* next[kMostAxes];
  const int32_t* previous[kMostAxes];
};

// A row's piece after the first `Count` axes. Row 0 holds zeros and is its own neighbour, so a
// missing one needs no branch.
template <int Count, int PerRow, class T>
__device__ __forceinline__ Piece<T> blurred(const Piece<T>* __restrict__ source, const Axes& axes,
                                            int64_t row, T scale = 1) {
  if constexpr (Count == 0) {
    return source[row * PerRow];
  } else {
    const int32_t next = __ldg(axes.next[Count - 1] + row);
    const int32_t previous = __ldg(axes.previous[Count - 1] + row);
    Piece<T> sum{};
    sum.add(blurred<Count - 1, PerRow>(source, axes, row), scale / 2);
    sum.add(blurred<Count - 1, PerRow>(source, axes, next), scale / 4);
    sum.add(blurred<Count - 1, PerRow>(source, axes, previous), scale / 4);
    return sum;
  }
}

template <class T, int PerRow, int Count>
__global__ void __launch_bounds__(kThreads)
    blur_axes(RepeatedGrid grid, Axes axes, int64_t rows, T scale,
              const Piece<T>* __restrict__ source, Piece<T>* __restrict__ target) {
  const int64_t count = rows * PerRow;
  const int64_t index = grid.block() * kThreads + threadIdx.x;
  if (index >= count) return;
  source += grid.copy() * count + index % PerRow;
  target[grid.copy() * count + index] = blurred<Count, PerRow>(source, axes, index / PerRow, scale);
}

int launch_count(int dims) {
  return ceil_div(dims + 1, kMostAxes);
}

}  // namespace

bool blur_ends_in_other(int dims) {
  return launch_count(dims) % 2 == 1;
}

template <class T>
void blur(const Topology& topology, Table<T> table, Table<T> other, bool reverse, T scale) {
  const int64_t rows = table_rows(topology);
  int done = 0;
  for (int launches = launch_count(topology.dims); launches > 0; --launches) {
    const int count = (topology.dims + 1 - done) / launches;
    Axes axes{};
    for (int index = 0; index < count; ++index, ++done) {
      const int axis = reverse ? topology.dims - done : done;
      axes.next[index] = topology.next_along(axis);
      axes.previous[index] = topology.previous_along(axis);
    }
    visit_width<T>(table.width, [&]<int Width>() {
      constexpr int kPerRow = kPieces<T, Width>;
      const auto kernel = count == 2 ? blur_axes<T, kPerRow, 2> : blur_axes<T, kPerRow, 1>;
      const RepeatedGrid grid(rows * kPerRow, kThreads);
      cuda::launch(kernel, grid.times(table.groups, kThreads), grid, axes, rows,
                   launches == 1 ? scale : 1, as_pieces(table.values), as_pieces(other.values));
    });
    std::swap(table, other);
  }
}

template <class T>
void spread(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
            bool reverse, T scale, const Table<T>& table) {
  const Buffer<T> scratch(table.groups * table_rows(topology) * table.width);
  Table<T> first = table;
  Table<T> other{scratch.data(), table.groups, table.width};
  if (blur_ends_in_other(topology.dims)) std::swap(first, other);
  splat(topology, side, rows, gain, first);
  blur(topology, first, other, reverse, scale);
}

template void spread(const Topology&, const Side<float>&, const PointRows<float>&, const float*,
                     bool, float, const Table<float>&);
template void spread(const Topology&, const Side<double>&, const PointRows<double>&, const double*,
                     bool, double, const Table<double>&);
template void blur(const Topology&, Table<float>, Table<float>, bool, float);
template void blur(const Topology&, Table<double>, Table<double>, bool, double);

}  // namespace torchops::lattice
