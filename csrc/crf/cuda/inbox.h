// What the CRF's kernels share: the classes in panels, and a term's messages to a tile of points.
#pragma once

#include "lattice/cuda/point_tile.h"
#include "lattice/cuda/steps.h"

namespace torchops::crf {

using lattice::kTilePoints;
using lattice::Piece;
using lattice::PointTile;
using lattice::RepeatedGrid;
using lattice::TileSpan;

// The classes go in panels of one width, which the lattice's kernels take for further groups of the
// batch. So one launch serves any number of classes.
struct EvenPanels {
  int64_t batch;
  int64_t points;
  int classes;
  int count;
  int width;

  // Where a class of a block's point lies in a (batch, classes, points) array. Threads past the
  // end get the last point.
  __device__ int64_t place(const TileSpan& span, int label) const {
    const int point = min(static_cast<int>(threadIdx.x), span.count - 1);
    return (span.batch * classes + label) * points + span.first + point;
  }
};

// One term's blurred table.
template <class T>
struct Inbox {
  lattice::Topology topology;
  const T* weights;
  const Piece<T>* table;
  lattice::Gains<T> receiving;
  const T* compatibility;
  bool is_matrix;

  // Writes one panel of the messages to `tile`, or `adds` it to what this thread wrote there. A
  // matrix is left for the caller to apply.
  template <int Width>
  __device__ __forceinline__ void deliver(PointTile<T, Width>& tile, const EvenPanels& panels,
                                          int panel, const TileSpan& span, bool adds) const {
    TileSpan in_table = span;
    in_table.batch += panel * panels.batch;
    Piece<T> filtered[lattice::kPieces<T, Width>] = {};
    lattice::interpolate<T>(topology, {lattice::kPoints, weights}, table, in_table, filtered);
    const T* gains = receiving.of_item(span.batch, panels.points) + span.first;
    const T* diagonal = compatibility + panel * Width;
    const int classes = panels.classes - panel * Width;
    tile.for_each_piece([&](int round, int point, int first) {
      const T gain = __ldg(gains + min(point, span.count - 1));
#pragma unroll
      for (int lane = 0; lane < Piece<T>::kLength; ++lane) {
        const bool scales = !is_matrix && first + lane < classes;
        const T factor = scales ? gain * __ldg(diagonal + first + lane) : gain;
        T& message = tile.rows[point][first + lane];
        message = (adds ? message : 0) + factor * filtered[round].values[lane];
      }
    });
  }
};

// Writes one term's messages to a (batch, classes, points) array, or adds them to it.
template <class T>
void collect(const EvenPanels& panels, const Inbox<T>& inbox, T* messages, bool accumulate);

}  // namespace torchops::crf
