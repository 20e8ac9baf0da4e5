// Blur: one pass of [1/4, 1/2, 1/4] per axis, with a thread for each piece of each row.
#include <utility>

#include "lattice/cuda/piece.h"

namespace torchops::lattice {
namespace {

constexpr int kThreads = 256;
// Each piece waits for an index and then for the row that it names; several hide that latency.
constexpr int kPiecesPerThread = 2;

template <class T, int PerRow>
__global__ void __launch_bounds__(kThreads)
    blur_axis(RepeatedGrid grid, const int32_t* __restrict__ next,
              const int32_t* __restrict__ previous, int64_t rows, T scale,
              const Piece<T>* __restrict__ source, Piece<T>* __restrict__ target) {
  const int64_t count = rows * PerRow;
  const int64_t first = grid.block() * (kThreads * kPiecesPerThread) + threadIdx.x;
  source += grid.copy() * count;
  target += grid.copy() * count;
  Piece<T> sums[kPiecesPerThread] = {};
#pragma unroll
  for (int round = 0; round < kPiecesPerThread; ++round) {
    const uint64_t index = first + round * kThreads < count ? first + round * kThreads : 0;
    const uint64_t row = index / PerRow;
    const int piece = index % PerRow;
    sums[round].add(source[index], scale / 2);
    sums[round].add(source[int64_t{next[row]} * PerRow + piece], scale / 4);
    sums[round].add(source[int64_t{previous[row]} * PerRow + piece], scale / 4);
  }
#pragma unroll
  for (int round = 0; round < kPiecesPerThread; ++round) {
    if (first + round * kThreads < count) target[first + round * kThreads] = sums[round];
  }
}

}  // namespace

template <class T>
void blur(const Topology& topology, Table<T> table, Table<T> other, bool reverse, T scale) {
  const int64_t rows = table_rows(topology);
  for (int pass = 0; pass <= topology.dims; ++pass) {
    const int axis = reverse ? topology.dims - pass : pass;
    visit_width<T>(table.width, [&]<int Width>() {
      constexpr int kPerRow = kPieces<T, Width>;
      const RepeatedGrid grid(rows * kPerRow, kThreads * kPiecesPerThread);
      cuda::launch(blur_axis<T, kPerRow>, grid.times(table.groups, kThreads), grid,
                   topology.next_along(axis), topology.previous_along(axis), rows,
                   pass == topology.dims ? scale : 1, as_pieces(table.values),
                   as_pieces(other.values));
    });
    std::swap(table, other);
  }
}

template void blur(const Topology&, Table<float>, Table<float>, bool, float);
template void blur(const Topology&, Table<double>, Table<double>, bool, double);

}  // namespace torchops::lattice
