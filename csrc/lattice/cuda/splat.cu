// Splat as a gather. The points become rows, and the corners, sorted by vertex, are summed in runs.
//
// A vertex may have one point or millions, so the work is cut by corners: a few threads walk each
// short segment. Whoever holds the start of a run writes its vertex, after adding what the later
// segments of the block hold of it. What later blocks hold is added by a last, small kernel.
#include "lattice/cuda/point_tile.h"
#include "lattice/cuda/schedule.h"
#include "lattice/cuda/steps.h"

namespace torchops::lattice {
namespace {

constexpr int kSegmentLength = 16;
constexpr int kSegments = 32;
constexpr int kBlockCorners = kSegments * kSegmentLength;
constexpr int kLoadsInFlight = 8;
constexpr int kCarrySlots = 64;

template <class T, class Stored, int Width>
__global__ void __launch_bounds__(kTilePoints, 3)
    pack_rows(RepeatedGrid grid, PointRows<T> source, int64_t points, Piece<T>* packed) {
  __shared__ PointTile<T, Width> tile;
  const TileSpan span(grid, points);
  tile.template load<Stored>(source, span, points);
  tile.store_pieces(packed + (span.batch * points + span.first) * kPieces<T, Width>, span.count);
}

template <class T>
struct Gather {
  SortedCorners sorted;
  const T* weights;
  Gains<T> gains;
  uint32_t groups;  // for each set of weights
  uint32_t items;
  uint32_t points;   // per item
  uint32_t corners;  // per point
  const Piece<T>* packed;
  Piece<T>* table;
  Piece<T>* carries;  // (groups, blocks, pieces): each block's part of a run begun before it
  int64_t table_rows;
};

// A block's corners. The odd stride keeps segments in different banks.
template <class T>
struct BlockCorners {
  int32_t vertices[kSegments][kSegmentLength + 1];
  uint32_t points[kSegments][kSegmentLength + 1];
  T weights[kSegments][kSegmentLength + 1];

  template <int Threads>
  __device__ __forceinline__ void load(const Gather<T>& gather, uint32_t copy, int64_t first) {
    const uint32_t group = copy % gather.groups;
    const T* set = gather.weights + copy / gather.groups * gather.sorted.count;
#pragma unroll
    for (int round = 0; round < (kBlockCorners + Threads - 1) / Threads; ++round) {
      const int index = round * Threads + threadIdx.x;
      if (index >= kBlockCorners) break;
      // Past the end, the last corner is read again, for vertex 0.
      const bool exists = first + index < gather.sorted.count;
      const int64_t place = exists ? first + index : gather.sorted.count - 1;
      const uint32_t corner = gather.sorted.corners[place];
      const uint32_t item = corner / (gather.points * gather.corners);
      const uint32_t point = corner % gather.points;
      const T gain = gather.gains.values
                         ? gather.gains.of_item(group * gather.items + item, gather.points)[point]
                         : 1;
      const int segment = index / kSegmentLength;
      const int step = index % kSegmentLength;
      vertices[segment][step] = exists ? gather.sorted.vertices[place] : 0;
      points[segment][step] = item * gather.points + point;
      weights[segment][step] = set[corner] * gain;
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
  const Piece<T>* packed =
      gather.packed + grid.copy() % gather.groups * gather.items * gather.points * PerRow + piece;
  Piece<T>* table = gather.table + grid.copy() * gather.table_rows * PerRow + piece;
  const int32_t before_block = first > 0 ? gather.sorted.vertices[first - 1] : -1;
  corners.template load<kSegments * PerRow>(gather, grid.copy(), first);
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

// The vertex of the run that goes on into a block of `sum_runs` from the one before, or 0.
__device__ __forceinline__ int32_t carried_vertex(const SortedCorners& sorted, int64_t block) {
  const int64_t first = block * kBlockCorners;
  if (block <= 0 || first >= sorted.count) return 0;
  const int32_t vertex = sorted.vertices[first];
  return sorted.vertices[first - 1] == vertex ? vertex : 0;
}

// Adds the carries to the table, and clears its row 0. Each slot takes one carry, and a run's first
// slot adds up the rest. Only the last run can go on past the slots; they share that part of it.
template <class T, int PerRow>
__global__ void __launch_bounds__(kCarrySlots* PerRow)
    add_carries(RepeatedGrid grid, Gather<T> gather, int64_t blocks) {
  __shared__ int32_t vertices[kCarrySlots];
  __shared__ Piece<T> own[kCarrySlots][PerRow];
  __shared__ Piece<T> beyond[kCarrySlots][PerRow];
  const int slot = threadIdx.x / PerRow;
  const int piece = threadIdx.x % PerRow;
  const int64_t first = grid.block() * kCarrySlots;
  Piece<T>* table = gather.table + grid.copy() * gather.table_rows * PerRow + piece;
  const Piece<T>* carries = gather.carries + grid.copy() * blocks * PerRow + piece;
  const int32_t vertex = carried_vertex(gather.sorted, first + slot);
  const bool leads = vertex != 0 && carried_vertex(gather.sorted, first + slot - 1) != vertex;
  const int32_t last = carried_vertex(gather.sorted, first + kCarrySlots - 1);
  const bool goes_on = last != 0 && last != carried_vertex(gather.sorted, first - 1) &&
                       last == carried_vertex(gather.sorted, first + kCarrySlots);
  if (first + slot == 0) *table = {};
  if (piece == 0) vertices[slot] = vertex;
  if (vertex != 0) own[slot][piece] = carries[(first + slot) * PerRow];

  Piece<T> sum{};
  bool more = goes_on;
  for (int64_t block = first + kCarrySlots + slot; more; block += kLoadsInFlight * kCarrySlots) {
#pragma unroll
    for (int step = 0; step < kLoadsInFlight; ++step) {
      const int64_t later = block + step * kCarrySlots;
      const int64_t place = later < blocks ? later : blocks - 1;
      more = gather.sorted.vertices[place * kBlockCorners] == last && later < blocks;
      if (more) sum.add(carries[place * PerRow]);
    }
  }
  beyond[slot][piece] = sum;
  __syncthreads();

  if (!leads) return;
  sum = table[int64_t{vertex} * PerRow];
  for (int later = slot; later < kCarrySlots && vertices[later] == vertex; ++later) {
    sum.add(own[later][piece]);
  }
  for (int part = 0; goes_on && vertex == last && part < kCarrySlots; ++part) {
    sum.add(beyond[part][piece]);
  }
  table[int64_t{vertex} * PerRow] = sum;
}

}  // namespace

int64_t table_rows(const Topology& topology) {
  return topology.vertices + 1;
}

template <class T>
void splat_rows(const Topology& topology, const Side<T>& side, const T* rows, Gains<T> gains,
                const Table<T>& table, int sets) {
  const SortedCorners sorted(topology, side.index);
  // Otherwise every vertex has a corner on this side, and is written below.
  if (sorted.count == 0 || sorted.count < topology.corner_count()) {
    cuda::fill_bytes(table.values, 0, table.groups * table_rows(topology) * table.width);
  }
  const RepeatedGrid blocks(sorted.count, kBlockCorners);
  const Buffer<T> carries(table.groups * blocks.per_copy * table.width);
  const Gather<T> gather{sorted,
                         side.weights,
                         gains,
                         static_cast<uint32_t>(table.groups / sets),
                         static_cast<uint32_t>(topology.items),
                         static_cast<uint32_t>(topology.points[side.index]),
                         static_cast<uint32_t>(topology.dims + 1),
                         as_pieces(rows),
                         as_pieces(table.values),
                         as_pieces(carries.data()),
                         table_rows(topology)};
  visit_width<T>(table.width, [&]<int Width>() {
    constexpr int kPerRow = kPieces<T, Width>;
    cuda::launch(sum_runs<T, kPerRow>, blocks.times(table.groups, kSegments * kPerRow), blocks,
                 gather);
    const RepeatedGrid slots(blocks.per_copy, kCarrySlots);
    cuda::launch(add_carries<T, kPerRow>, slots.times(table.groups, kCarrySlots * kPerRow), slots,
                 gather, blocks.per_copy);
  });
}

template <class T>
void splat(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
           const Table<T>& table, int sets) {
  const int64_t points = topology.points[side.index];
  const int64_t batch = table.groups / sets * topology.items;
  const Buffer<T> packed(batch * points * table.width);
  const RepeatedGrid tiles(points, kTilePoints);
  visit_tile<T>(rows.data.dtype, table.width, [&]<class Stored, int Width>() {
    cuda::launch(pack_rows<T, Stored, Width>, tiles.times(batch, kTilePoints), tiles, rows, points,
                 as_pieces(packed.data()));
  });
  splat_rows<T>(topology, side, packed.data(), {gain, static_cast<uint32_t>(topology.items)}, table,
                sets);
}

template void splat_rows(const Topology&, const Side<float>&, const float*, Gains<float>,
                         const Table<float>&, int);
template void splat_rows(const Topology&, const Side<double>&, const double*, Gains<double>,
                         const Table<double>&, int);
template void splat(const Topology&, const Side<float>&, const PointRows<float>&, const float*,
                    const Table<float>&, int);
template void splat(const Topology&, const Side<double>&, const PointRows<double>&, const double*,
                    const Table<double>&, int);

}  // namespace torchops::lattice
