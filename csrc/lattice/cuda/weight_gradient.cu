// The weights' gradient: a thread multiplies its point's row by the rows at its corners. It walks
// the groups in turn, so their sum has a fixed order. kernels.h derives the normalised form.
#include "lattice/cuda/point_tile.h"

namespace torchops::lattice {
namespace {

// A thread's point. Its values on each corner lie `stride` apart.
template <class T>
struct Point {
  int dims;
  int64_t stride;
  const int32_t* rows;
  const T* weights;
};

// Adds one group's part to `gradient`, and returns the normaliser's cotangent.
template <class T, int Width>
__device__ __forceinline__ T add_group(const Point<T>& point, const T* own_row,
                                       const Piece<T>* __restrict__ table, bool normalize,
                                       T* gradient) {
  constexpr int kPerRow = kPieces<T, Width>;
  constexpr int kLength = Piece<T>::kLength;
  T dots[kMaxCorners];
  T normalizers[kMaxCorners];
  T normalizer = 0;
  T product = 0;
#pragma unroll 1
  for (int corner = 0; corner <= point.dims; ++corner) {
    const Piece<T>* row = table + int64_t{point.rows[corner * point.stride]} * kPerRow;
    T dot = 0;
    Piece<T> piece;
#pragma unroll
    for (int index = 0; index < kPerRow; ++index) {
      piece = row[index];
#pragma unroll
      for (int lane = 0; lane < kLength; ++lane) {
        dot += piece.values[lane] * own_row[index * kLength + lane];
      }
    }
    const T weight = point.weights[corner * point.stride];
    dots[corner] = dot;
    normalizers[corner] = piece.values[kLength - 1];
    normalizer += weight * piece.values[kLength - 1];
    product -= weight * dot;
  }
  const T gain = reciprocal_or_zero(normalizer);
  if (normalize && gain == 0) return 0;
  product *= gain;
  for (int corner = 0; corner <= point.dims; ++corner) {
    gradient[corner] +=
        normalize ? (dots[corner] + product * normalizers[corner]) * gain : dots[corner];
  }
  return product;
}

// Inlined, its addresses would be kept in registers from one group to the next: over 100 of them.
template <class Stored, class T, int Width>
__device__ __noinline__ void load_tile(PointTile<T, Width>& tile, const PointRows<T>& source,
                                       TileSpan span, int64_t points) {
  tile.template load<Stored>(source, span, points);
}

template <class T, class Stored, int Width>
__global__ void __launch_bounds__(kTilePoints, 2)
    dot_corners(RepeatedGrid grid, Topology topology, Side<T> side, int64_t points,
                const __grid_constant__ PointRows<T> source, Table<T> table,
                WeightGradient<T> result, const __grid_constant__ AxisScales<T> scales) {
  __shared__ PointTile<T, Width> tile;
  TileSpan span(grid, points);
  const int dims = topology.dims;
  const int64_t item = span.batch;
  const bool exists = static_cast<int>(threadIdx.x) < span.count;
  const int64_t index = span.first + (exists ? threadIdx.x : 0);
  const int64_t first_corner = item * (dims + 1) * points + index;
  const Point<T> point{dims, points, topology.corners_of(side.index) + first_corner,
                       side.weights + first_corner};

  T gradient[kMaxCorners];
  for (int corner = 0; corner <= dims; ++corner) {
    gradient[corner] = 0;
  }
  for (int64_t group = 0; group < table.groups; ++group, span.batch += topology.items) {
    load_tile<Stored>(tile, source, span, points);
    const T* values = table.values + group * (topology.vertices + 1) * Width;
    const T cotangent = add_group<T, Width>(point, tile.rows[threadIdx.x],
                                            reinterpret_cast<const Piece<T>*>(values),
                                            result.normalizer_cotangent, gradient);
    if (exists && result.normalizer_cotangent) {
      result.normalizer_cotangent[span.batch * points + index] = cotangent;
    }
    __syncthreads();
  }
  if (!exists || !result.values) return;

  const bool is_masked = *point.rows == 0;
  T* target = result.values + item * (result.for_positions ? dims : dims + 1) * points + index;
  const auto write = [&](int line, T value) {
    const T before = result.accumulate ? target[line * points] : 0;
    target[line * points] = before + (is_masked ? 0 : value);
  };
  if (result.for_positions) {
    const auto u_gradient = [&](int axis) {
      const int rank = side.ranks[(item * dims + axis) * points + index];
      return gradient[rank + 1] - gradient[rank];
    };
    position_gradient<T>(dims, scales.values, u_gradient, write);
  } else {
    for (int corner = 0; corner <= dims; ++corner) {
      write(corner, gradient[corner]);
    }
  }
}

}  // namespace

template <class T>
void weight_gradient(const Topology& topology, const Side<T>& side, const PointRows<T>& rows,
                     const Table<T>& table, const WeightGradient<T>& gradient) {
  const int64_t points = topology.points[side.index];
  const RepeatedGrid grid(points, kTilePoints);
  visit_tile<T>(rows.data.dtype, table.width, [&]<class Stored, int Width>() {
    cuda::launch(dot_corners<T, Stored, Width>, grid.times(topology.items, kTilePoints), grid,
                 topology, side, points, rows, table, gradient, AxisScales<T>(topology.dims));
  });
}

template void weight_gradient(const Topology&, const Side<float>&, const PointRows<float>&,
                              const Table<float>&, const WeightGradient<float>&);
template void weight_gradient(const Topology&, const Side<double>&, const PointRows<double>&,
                              const Table<double>&, const WeightGradient<double>&);

}  // namespace torchops::lattice
