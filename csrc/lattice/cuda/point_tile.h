// A block's points as rows in shared memory, between the user's layout and dtype and the table's.
#pragma once

#include "common/cuda/half.h"
#include "lattice/cuda/piece.h"

namespace torchops::lattice {

// The points of a tile, and the threads of its block.
constexpr int kTilePoints = 128;

// Which points a block has.
struct TileSpan {
  int64_t batch;
  int64_t first;
  int count;

  __device__ TileSpan(const RepeatedGrid& grid, int64_t points)
      : batch(grid.copy()),
        first(grid.block() * kTilePoints),
        count(points - first < kTilePoints ? points - first : kTilePoints) {}
};

template <class T, int Width>
struct PointTile {
  static constexpr int kPerRow = kPieces<T, Width>;
  static constexpr int kLength = Piece<T>::kLength;

  T rows[kTilePoints][Width + 1];  // The odd stride spreads a column over all banks.

  // Calls visit(round, point, channel, exists) for each value, with neighbouring threads at
  // neighbouring addresses whether channels come first or last.
  template <class Visit>
  __device__ __forceinline__ static void for_each_value(const Channels& data, int count,
                                                        Visit visit) {
    const bool channels_last = data.channel_stride == 1 && data.point_stride != 1;
#pragma unroll
    for (int round = 0; round < Width; ++round) {
      const int index = round * kTilePoints + threadIdx.x;
      const int point = channels_last ? index / Width : threadIdx.x;
      const int channel = channels_last ? index % Width : round;
      visit(round, point, channel, point < count && channel < data.count);
    }
  }

  // Ends with a barrier.
  template <class Stored>
  __device__ __forceinline__ void load(const PointRows<T>& source, const TileSpan& span,
                                       int64_t points) {
    const Stored* data = source.data.template at<const Stored>(span.batch, 0, span.first);
    Stored loaded[Width];  // All loads are in flight before the first is used.
    for_each_value(source.data, span.count, [&](int round, int point, int channel, bool exists) {
      const int64_t offset =
          channel * source.data.channel_stride + point * source.data.point_stride;
      loaded[round] = exists ? data[offset] : Stored{};
    });
    const bool has_last = source.ones || source.last;
    for_each_value(source.data, span.count, [&](int round, int point, int channel, bool) {
      if (channel < Width - 1 || !has_last) rows[point][channel] = cuda::widen(loaded[round]);
    });
    if (has_last) {
      const bool is_given = source.last && static_cast<int>(threadIdx.x) < span.count;
      rows[threadIdx.x][Width - 1] =
          is_given ? source.last[span.batch * points + span.first + threadIdx.x] : 1;
    }
    __syncthreads();
  }

  // Calls visit(round, point, first column) for this thread's pieces: every kTilePoints-th.
  template <class Visit>
  __device__ __forceinline__ static void for_each_piece(Visit visit) {
#pragma unroll
    for (int round = 0; round < kPerRow; ++round) {
      const int index = round * kTilePoints + threadIdx.x;
      visit(round, index / kPerRow, index % kPerRow * kLength);
    }
  }

  // Writes the first `count` rows to a (points, Width) array. A barrier must come first.
  __device__ __forceinline__ void store_pieces(Piece<T>* target, int count) const {
    for_each_piece([&](int round, int point, int first) {
      if (point >= count) return;
      Piece<T> piece;
#pragma unroll
      for (int lane = 0; lane < kLength; ++lane) {
        piece.values[lane] = rows[point][first + lane];
      }
      target[round * kTilePoints + threadIdx.x] = piece;
    });
  }

  // Writes each row times its `gains` entry. A barrier must come first.
  template <class Stored>
  __device__ __forceinline__ void store(const Channels& target, const TileSpan& span,
                                        const T* gains) const {
    Stored* data = target.at<Stored>(span.batch, 0, span.first);
    for_each_value(target, span.count, [&](int, int point, int channel, bool exists) {
      const int64_t offset = channel * target.channel_stride + point * target.point_stride;
      if (exists) data[offset] = cuda::narrow<Stored>(rows[point][channel] * gains[point]);
    });
  }
};

// Adds the table's values at a tile's points to `sums`. Neighbouring threads take the pieces of one
// point's row. `span.batch` counts the items of all the table's groups.
template <class T, int PerRow>
__device__ __forceinline__ void interpolate(const Topology& topology, const Side<T>& side,
                                            const Piece<T>* __restrict__ table,
                                            const TileSpan& span, Piece<T> (&sums)[PerRow]) {
  const int64_t points = topology.points[side.index];
  const int64_t group = static_cast<uint32_t>(span.batch) / static_cast<uint32_t>(topology.items);
  const int64_t item = span.batch - group * topology.items;
  const int64_t first_corner = item * (topology.dims + 1) * points + span.first;
  const int32_t* __restrict__ rows = topology.corners_of(side.index) + first_corner;
  const T* __restrict__ weights = side.weights + first_corner;
  table += group * (topology.vertices + 1) * PerRow;
  for (int corner = 0; corner <= topology.dims; ++corner, rows += points, weights += points) {
#pragma unroll
    for (int round = 0; round < PerRow; ++round) {
      const int index = round * kTilePoints + threadIdx.x;
      const int point = min(index / PerRow, span.count - 1);
      sums[round].add(table[int64_t{rows[point]} * PerRow + index % PerRow], weights[point]);
    }
  }
}

// Calls `body.operator()<Stored, Width>()`.
template <class T, class Body>
void visit_tile(DType dtype, int width, Body&& body) {
  visit_stored<T>(dtype, [&]<class Stored>() {
    visit_width<T>(width, [&]<int Width>() { body.template operator()<Stored, Width>(); });
  });
}

}  // namespace torchops::lattice
