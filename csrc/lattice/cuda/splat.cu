// Splat as a gather. The points become rows, and the corners, sorted by vertex, are summed in runs.
//
// A vertex may have one point or millions, so the work is cut by corners: a few threads walk each
// short segment. Whoever holds the start of a run writes its vertex, after adding what the later
// segments of the block hold of it. What later blocks hold is added by a last, small kernel.
#include "lattice/cuda/point_tile.h"
#include "lattice/cuda/schedule.h"

namespace torchops::lattice {
namespace {

constexpr int kSegmentLength = 16;
constexpr int kSegments = 32;
constexpr int kBlockCorners = kSegments * kSegmentLength;
constexpr int kLoadsInFlight = 8;
constexpr int kCarryThreads = 128;

template <class T, class Stored, int Width>
__global__ void __launch_bounds__(kTilePoints)
    pack_rows(RepeatedGrid grid, PointRows<T> source, const T* gain, uint32_t items, int64_t points,
              Piece<T>* packed) {
  constexpr int kPerRow = kPieces<T, Width>;
  __shared__ PointTile<T, Width> tile;
  const TileSpan span(grid, points);
  tile.template load<Stored>(source, span, points);
  const int64_t item = static_cast<uint32_t>(span.batch) % items;
#pragma unroll
  for (int round = 0; round < kPerRow; ++round) {
    const int index = round * kTilePoints + threadIdx.x;
    const int point = index / kPerRow;
    if (point >= span.count) return;
    const T factor = gain ? gain[item * points + span.first + point] : 1;
    Piece<T> piece;
#pragma unroll
    for (int lane = 0; lane < Piece<T>::kLength; ++lane) {
      piece.values[lane] = tile.rows[point][index % kPerRow * Piece<T>::kLength + lane] * factor;
    }
    packed[(span.batch * points + span.first) * kPerRow + index] = piece;
  }
}

template <class T>
struct Gather {
  SortedCorners sorted;
  const T* weights;
  uint32_t points;   // per item
  uint32_t corners;  // per point
  const Piece<T>* packed;
  Piece<T>* table;
  Piece<T>* carries;  // (groups, blocks, pieces): each block's part of a run begun before it
  int64_t packed_rows;
  int64_t table_rows;
};

// A block's corners. The odd stride keeps segments in different banks.
template <class T>
struct BlockCorners {
  int32_t vertices[kSegments][kSegmentLength + 1];
  uint32_t points[kSegments][kSegmentLength + 1];
  T weights[kSegments][kSegmentLength + 1];

  template <int Threads>
  __device__ __forceinline__ void load(const Gather<T>& gather, int64_t first) {
#pragma unroll
    for (int round = 0; round < (kBlockCorners + Threads - 1) / Threads; ++round) {
      const int index = round * Threads + threadIdx.x;
      if (index >= kBlockCorners) break;
      // Past the end, the last corner is read again, for vertex 0.
      const bool exists = first + index < gather.sorted.count;
      const int64_t place = exists ? first + index : gather.sorted.count - 1;
      const uint32_t corner = gather.sorted.corners[place];
      const uint32_t item = corner / (gather.points * gather.corners);
      const int segment = index / kSegmentLength;
      const int step = index % kSegmentLength;
      vertices[segment][step] = exists ? gather.sorted.vertices[place] : 0;
      points[segment][step] = item * gather.points + corner % gather.points;
      weights[segment][step] = gather.weights[corner];
    }
  }
};

template <class T, int PerRow>
__global__ void __launch_bounds__(kSegments* PerRow) sum_runs(RepeatedGrid grid, Gather<T> gather) {
  __shared__ BlockCorners<T> corners;
  __shared__ Piece<T> leading[kSegments][PerRow];  // each segment's part of a run begun before it
  const int segment = threadIdx.x / PerRow;
  const int piece = threadIdx.x % PerRow;
  const int64_t first = grid.block() * kBlockCorners;
  const Piece<T>* packed = gather.packed + grid.copy() * gather.packed_rows * PerRow + piece;
  Piece<T>* table = gather.table + grid.copy() * gather.table_rows * PerRow + piece;
  const int32_t before_block = first > 0 ? gather.sorted.vertices[first - 1] : -1;
  corners.template load<kSegments * PerRow>(gather, first);
  __syncthreads();

  int32_t vertex = corners.vertices[segment][0];
  const int32_t before =
      segment > 0 ? corners.vertices[segment - 1][kSegmentLength - 1] : before_block;
  bool began_here = vertex != before;
  Piece<T> sum{};
#pragma unroll
  for (int batch = 0; batch < kSegmentLength; batch += kLoadsInFlight) {
    Piece<T> loaded[kLoadsInFlight];
#pragma unroll
    for (int step = 0; step < kLoadsInFlight; ++step) {
      loaded[step] = packed[int64_t{corners.points[segment][batch + step]} * PerRow];
    }
#pragma unroll
    for (int step = 0; step < kLoadsInFlight; ++step) {
      const int32_t next = corners.vertices[segment][batch + step];
      if (next != vertex) {
        if (!began_here) leading[segment][piece] = sum;
        if (began_here && vertex != 0) table[int64_t{vertex} * PerRow] = sum;
        vertex = next;
        began_here = true;
        sum = {};
      }
      sum.add(loaded[step], corners.weights[segment][batch + step]);
    }
  }
  if (!began_here) leading[segment][piece] = sum;
  __syncthreads();

  const auto with_rest_of_run = [&](Piece<T> total, int32_t run) {
    for (int later = segment + 1; later < kSegments && corners.vertices[later][0] == run; ++later) {
      total.add(leading[later][piece]);
    }
    return total;
  };
  if (began_here && vertex != 0) table[int64_t{vertex} * PerRow] = with_rest_of_run(sum, vertex);
  if (segment == 0 && before_block != 0 && corners.vertices[0][0] == before_block) {
    gather.carries[int64_t{blockIdx.x} * PerRow + piece] =
        with_rest_of_run(leading[0][piece], before_block);
  }
}

// The second block of each run adds up the run's carries. Block 0, which has none, clears row 0.
template <class T>
__global__ void add_carries(RepeatedGrid grid, Gather<T> gather, int64_t blocks, int per_row) {
  const uint32_t index = grid.block() * kCarryThreads + threadIdx.x;
  const int64_t block = index / per_row;
  if (block >= blocks) return;
  Piece<T>* table = gather.table + grid.copy() * gather.table_rows * per_row + index % per_row;
  const Piece<T>* carries = gather.carries + grid.copy() * blocks * per_row + index % per_row;
  if (block == 0) {
    *table = {};
    return;
  }
  const int32_t* vertices = gather.sorted.vertices;
  const int64_t vertex = vertices[block * kBlockCorners];
  const bool continues = vertex != 0 && vertices[block * kBlockCorners - 1] == vertex;
  if (!continues || (block > 1 && vertices[(block - 1) * kBlockCorners - 1] == vertex)) return;
  Piece<T> sum = table[vertex * per_row];
  for (int64_t later = block; later < blocks && vertices[later * kBlockCorners] == vertex;
       ++later) {
    sum.add(carries[later * per_row]);
  }
  table[vertex * per_row] = sum;
}

}  // namespace

int64_t table_rows(const Topology& topology) {
  return topology.vertices + 1;
}

template <class T>
void splat(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
           const Table<T>& table) {
  const SortedCorners sorted(topology, side.index);
  // Otherwise every vertex has a corner on this side, and is written below.
  if (sorted.count == 0 || sorted.count < topology.corner_count()) {
    cuda::fill_bytes(table.values, 0, table.groups * table_rows(topology) * table.width);
  }
  const int64_t points = topology.points[side.index];
  const int64_t batch = table.groups * topology.items;
  const Buffer<T> packed(batch * points * table.width);
  const RepeatedGrid tiles(points, kTilePoints);
  visit_tile<T>(rows.data.dtype, table.width, [&]<class Stored, int Width>() {
    cuda::launch(pack_rows<T, Stored, Width>, tiles.times(batch, kTilePoints), tiles, rows, gain,
                 topology.items, points, as_pieces(packed.data()));
  });

  const RepeatedGrid blocks(sorted.count, kBlockCorners);
  const Buffer<T> carries(table.groups * blocks.per_copy * table.width);
  const Gather<T> gather{sorted,
                         side.weights,
                         static_cast<uint32_t>(points),
                         static_cast<uint32_t>(topology.dims + 1),
                         as_pieces(packed.data()),
                         as_pieces(table.values),
                         as_pieces(carries.data()),
                         topology.items * points,
                         table_rows(topology)};
  visit_width<T>(table.width, [&]<int Width>() {
    constexpr int kPerRow = kPieces<T, Width>;
    cuda::launch(sum_runs<T, kPerRow>, blocks.times(table.groups, kSegments * kPerRow), blocks,
                 gather);
    const RepeatedGrid carry_grid(int64_t{blocks.per_copy} * kPerRow, kCarryThreads);
    cuda::launch(add_carries<T>, carry_grid.times(table.groups, kCarryThreads), carry_grid, gather,
                 blocks.per_copy, kPerRow);
  });
}

template void splat(const Topology&, const Side<float>&, const PointRows<float>&, const float*,
                    const Table<float>&);
template void splat(const Topology&, const Side<double>&, const PointRows<double>&, const double*,
                    const Table<double>&);

}  // namespace torchops::lattice
