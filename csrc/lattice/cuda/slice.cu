// Slice: neighbouring threads interpolate the pieces of one point's row, and the block's rows leave
// through shared memory in the user's layout.
#include "lattice/cuda/point_tile.h"

namespace torchops::lattice {
namespace {

template <class T, class Stored, int Width>
__global__ void __launch_bounds__(kTilePoints)
    slice_tile(RepeatedGrid grid, const __grid_constant__ Topology topology, Side<T> side,
               int64_t points, const Piece<T>* __restrict__ table, Channels output, bool normalize,
               T* gain) {
  __shared__ PointTile<T, Width> tile;
  __shared__ T gains[kTilePoints];
  const TileSpan span(grid, points);
  Piece<T> sums[kPieces<T, Width>] = {};
  interpolate(topology, side, table, span, sums);
  tile.for_each_piece([&](int round, int point, int first) {
#pragma unroll
    for (int lane = 0; lane < Piece<T>::kLength; ++lane) {
      tile.rows[point][first + lane] = sums[round].values[lane];
    }
  });
  __syncthreads();

  const int point = threadIdx.x;
  gains[point] = normalize ? reciprocal_or_zero(tile.rows[point][Width - 1]) : 1;
  if (gain && span.batch < topology.items && point < span.count) {
    gain[span.batch * points + span.first + point] = gains[point];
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
