// Slice: neighbouring threads interpolate the pieces of one point's row, and the block's rows leave
// through shared memory in the user's layout.
#include "lattice/cuda/point_tile.h"

namespace torchops::lattice {
namespace {

template <class T, class Stored, int Width>
__global__ void __launch_bounds__(kTilePoints)
    slice_tile(RepeatedGrid grid, Topology topology, Side<T> side, int64_t points,
               const Piece<T>* __restrict__ table, Channels output, bool normalize, T* gain) {
  constexpr int kPerRow = kPieces<T, Width>;
  __shared__ PointTile<T, Width> tile;
  __shared__ T gains[kTilePoints];
  const TileSpan span(grid, points);
  const int64_t group = static_cast<uint32_t>(span.batch) / static_cast<uint32_t>(topology.items);
  const int64_t item = span.batch - group * topology.items;
  const int64_t first_corner = item * (topology.dims + 1) * points + span.first;
  const int32_t* __restrict__ rows = topology.corners_of(side.index) + first_corner;
  const T* __restrict__ weights = side.weights + first_corner;
  table += group * (topology.vertices + 1) * kPerRow;

  Piece<T> sums[kPerRow] = {};
  for (int corner = 0; corner <= topology.dims; ++corner, rows += points, weights += points) {
#pragma unroll
    for (int round = 0; round < kPerRow; ++round) {
      const int index = round * kTilePoints + threadIdx.x;
      const int point = min(index / kPerRow, span.count - 1);
      sums[round].add(table[int64_t{rows[point]} * kPerRow + index % kPerRow], weights[point]);
    }
  }
#pragma unroll
  for (int round = 0; round < kPerRow; ++round) {
    const int index = round * kTilePoints + threadIdx.x;
    T* columns = &tile.rows[index / kPerRow][index % kPerRow * Piece<T>::kLength];
#pragma unroll
    for (int lane = 0; lane < Piece<T>::kLength; ++lane) {
      columns[lane] = sums[round].values[lane];
    }
  }
  __syncthreads();

  const int point = threadIdx.x;
  gains[point] = normalize ? reciprocal_or_zero(tile.rows[point][Width - 1]) : 1;
  if (gain && group == 0 && point < span.count) {
    gain[item * points + span.first + point] = gains[point];
  }
  __syncthreads();
  tile.template store<Stored>(output, span, gains);
}

}  // namespace

template <class T>
void slice(const Topology& topology, const Side<T>& side, const Table<T>& table,
           const Channels& output, bool normalize, T* gain) {
  const int64_t points = topology.points[side.index];
  const RepeatedGrid grid(points, kTilePoints);
  visit_tile<T>(output.dtype, table.width, [&]<class Stored, int Width>() {
    cuda::launch(slice_tile<T, Stored, Width>,
                 grid.times(table.groups * topology.items, kTilePoints), grid, topology, side,
                 points, as_pieces(table.values), output, normalize, gain);
  });
}

template void slice(const Topology&, const Side<float>&, const Table<float>&, const Channels&, bool,
                    float*);
template void slice(const Topology&, const Side<double>&, const Table<double>&, const Channels&,
                    bool, double*);

}  // namespace torchops::lattice
