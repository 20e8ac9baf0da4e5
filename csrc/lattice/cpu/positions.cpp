// The bounding box and the simplices, one point to a vector lane, a chunk at a time.
#include "lattice/cpu/positions.h"

#include <limits>
#include <mutex>

#include "common/cpu/simd.h"
#include "common/runtime.h"
#include "lattice/verify.h"

namespace torchops::lattice {
namespace {

using Reals = simd::Native<double>;
using Words = simd::Native<Key>;
constexpr int kLanes = simd::kLanes<Reals>;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Copies one axis of a chunk. Masked points, and the lanes past its end, get `filler`.
template <class T>
TORCHOPS_INLINE void load_axis(const Channels& positions, const uint8_t* mask, const Chunk& chunk,
                               int axis, double filler, double* __restrict values) {
  const T* source = positions.at<T>(chunk.item, axis, chunk.begin);
  if (chunk.count == kChunk && positions.point_stride == 1) {
    std::copy_n(source, kChunk, values);
    prefetch_next_chunk(source);
  } else {
    for (int point = 0; point < kChunk; ++point) {
      values[point] = point < chunk.count ? source[point * positions.point_stride] : filler;
    }
  }
  if (!mask) return;
  for (int point = 0; point < chunk.count; ++point) {
    values[point] = mask[point] ? values[point] : filler;
  }
}

template <class T>
void widen_box(const PointSet& set, int64_t points, const Tile& tile, int dims, Box& box) {
  int64_t first = tile.begin;
  while (set.mask && first < tile.end && !set.mask[tile.item * points + first]) {
    ++first;
  }
  if (first == tile.end) return;
  for (int axis = 0; axis < dims; ++axis) {
    // Masked points stand in as a copy of one that counts.
    const double filler = *set.positions.at<T>(tile.item, axis, first);
    constexpr int kChains = 4;  // hides the latency of min and max
    Reals low[kChains];
    Reals high[kChains];
    std::fill_n(low, kChains, simd::broadcast<Reals>(kInfinity));
    std::fill_n(high, kChains, simd::broadcast<Reals>(-kInfinity));
    tile.for_each_chunk([&](const Chunk& chunk) {
      alignas(64) double values[kChunk];
      load_axis<T>(set.positions, chunk_mask(set, points, chunk), chunk, axis, filler, values);
      for (int point = 0; point < kChunk; point += kChains * kLanes) {
        for (int chain = 0; chain < kChains; ++chain) {
          Reals value = simd::load<Reals>(values + point + chain * kLanes);
          value = value < kInfinity ? value : simd::broadcast<Reals>(kInfinity);
          low[chain] = value < low[chain] ? value : low[chain];
          high[chain] = value > high[chain] ? value : high[chain];
        }
      }
    });
    for (int lane = 0; lane < kChains * kLanes; ++lane) {
      box.low[axis] = std::min(box.low[axis], low[lane / kLanes][lane % kLanes]);
      box.high[axis] = std::max(box.high[axis], high[lane / kLanes][lane % kLanes]);
    }
  }
}

struct alignas(64) Simplices {
  double positions[kMaxDims][kChunk];
  double cells[kMaxDims][kChunk];
  double ranks[kMaxDims][kChunk];
  double weights[kMaxCorners][kChunk];
};

template <int Dims>
void locate_lanes(const Embedding& __restrict embedding, int count, Simplices& __restrict simplices,
                  ChunkKeys& __restrict keys) {
  for (int point = 0; point < count; point += kLanes) {
    locate<Dims, Reals, Words>(
        embedding, [&](int axis) { return simd::load<Reals>(&simplices.positions[axis][point]); },
        [&](int axis, Reals cell, Reals rank) {
          simd::store(&simplices.cells[axis][point], cell);
          simd::store(&simplices.ranks[axis][point], rank);
        },
        [&](int corner, Words key, Reals weight) {
          simd::store(&keys.values[corner][point], key);
          simd::store(&simplices.weights[corner][point], weight);
        });
  }
}

// Converts `rows` lines of a chunk into their place in an (items, rows, points) array.
template <class T>
void store_lines(const double (*lines)[kChunk], int rows, int64_t points, const Chunk& chunk,
                 T* array) {
  const int count = chunk.count;
  for (int row = 0; row < rows; ++row) {
    T* __restrict target = array + (chunk.item * rows + row) * points + chunk.begin;
    if (count == kChunk) {
      std::copy_n(lines[row], kChunk, target);
      prefetch_next_chunk(target);
    } else {
      std::copy_n(lines[row], count, target);
    }
  }
}

}  // namespace

Box measure(const Topology& topology, int side, const PointSet& set) {
  Box empty;
  std::fill_n(empty.low, kMaxDims, kInfinity);
  std::fill_n(empty.high, kMaxDims, -kInfinity);
  Box total = empty;
  std::mutex total_mutex;
  const Tiling tiling(topology);
  parallel_for(tiling.size(), 1, [&](int64_t begin, int64_t end) {
    Box box = empty;
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tiling[index];
      if (tile.side != side) continue;
      visit_compute(set.positions.dtype, [&]<class T>() {
        widen_box<T>(set, topology.points[side], tile, topology.dims, box);
      });
    }
    const std::lock_guard lock(total_mutex);
    for (int axis = 0; axis < topology.dims; ++axis) {
      total.low[axis] = std::min(total.low[axis], box.low[axis]);
      total.high[axis] = std::max(total.high[axis], box.high[axis]);
    }
  });
  return total;
}

void locate_chunk(const Topology& topology, int side, const PointSet& set,
                  const Embedding& embedding, const Chunk& chunk, ChunkKeys& keys, int64_t* cells) {
  const int dims = topology.dims;
  const int64_t points = topology.points[side];
  const uint8_t* mask = chunk_mask(set, points, chunk);
  Simplices simplices;
  visit_compute(set.positions.dtype, [&]<class T>() {
    for (int axis = 0; axis < dims; ++axis) {
      load_axis<T>(set.positions, mask, chunk, axis, 0.0, simplices.positions[axis]);
    }
  });
  visit_dims(dims,
             [&]<int Dims>() { locate_lanes<Dims>(embedding, chunk.count, simplices, keys); });

  for (int point = 0; mask && point < chunk.count; ++point) {
    for (int corner = 0; !mask[point] && corner <= dims; ++corner) {
      simplices.weights[corner][point] = 0;
    }
  }
  visit_compute(set.weight_dtype, [&]<class T>() {
    store_lines(simplices.weights, dims + 1, points, chunk, static_cast<T*>(set.weights));
  });
  store_lines(simplices.ranks, dims, points, chunk, set.ranks);

  for (int point = 0; cells && point < chunk.count; ++point) {
    int64_t* cell = cells + topology.point_id(side, chunk.item, chunk.begin + point) * (dims + 1);
    for (int axis = 0; axis < dims; ++axis) {
      cell[axis] = pack_cell(simplices.cells[axis][point], simplices.ranks[axis][point]);
    }
    cell[dims] = chunk.item;
  }
}

}  // namespace torchops::lattice
