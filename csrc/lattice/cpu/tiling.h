// How the CPU shares a lattice among threads.
//
// Points are cut into tiles by their number alone, so no result depends on the thread count. A
// vertex belongs to the first tile that touches it. Every later tile splats into a spill row of
// its own instead, which is then added to the vertex: no atomics, and a fixed order of sums.
// A table's rows are the zero row, the vertices, then the spill rows, both in the order of tiles.
#pragma once

#include <algorithm>

#include "lattice/kernels.h"

namespace torchops::lattice {

// Points are worked on this many at a time, so that all their arrays stay in the L1 cache.
constexpr int kChunk = 64;

struct Chunk {
  int64_t item;
  int64_t begin;
  int count;
};

template <class Value>
TORCHOPS_INLINE void prefetch_next_chunk(const Value* line) {
  for (int point = kChunk; point < 2 * kChunk; point += 64 / sizeof(Value)) {
    __builtin_prefetch(line + point, 0, 2);
  }
}

struct Tile {
  int side;
  int64_t item;
  int64_t begin;
  int64_t end;

  template <class Visit>
  void for_each_chunk(Visit visit) const {
    for (int64_t first = begin; first < end; first += kChunk) {
      visit(Chunk{item, first, static_cast<int>(std::min<int64_t>(kChunk, end - first))});
    }
  }
};

// Tiles are ordered by item, then by side.
class Tiling {
 public:
  explicit Tiling(const Topology& topology) : items_(topology.items) {
    for (const int side : {kPoints, kQueries}) {
      points_[side] = topology.points[side];
      length_[side] = std::clamp(round_up(points_[side] / kWanted, kChunk), kShortest, kLongest);
      per_side_[side] = ceil_div(points_[side], length_[side]);
    }
  }

  int64_t per_item() const { return per_side_[kPoints] + per_side_[kQueries]; }
  int64_t size() const { return items_ * per_item(); }

  Tile operator[](int64_t index) const {
    const int64_t within_item = index % per_item();
    const int side = within_item < per_side_[kPoints] ? kPoints : kQueries;
    const int64_t begin = (within_item - side * per_side_[kPoints]) * length_[side];
    return {side, index / per_item(), begin, std::min(begin + length_[side], points_[side])};
  }

 private:
  // More tiles feed more threads, and longer ones spill less. The cap bounds float32's error in
  // the sum of one row.
  static constexpr int64_t kWanted = 32;
  static constexpr int64_t kShortest = 1024;
  static constexpr int64_t kLongest = 32768;

  int64_t items_;
  int64_t points_[2];
  int64_t length_[2];
  int64_t per_side_[2];
};

// A view of Topology::schedule.
struct Schedule {
  // Spill rows are added to their vertices in this many tasks, each for a range of vertices.
  static constexpr int kMergeTasks = 64;

  int32_t* first_vertex;    // (tiles + 1): the first row that each tile owns
  int32_t* first_spill;     // (tiles + 1): counted from the first spill row
  int32_t* first_merge;     // (kMergeTasks + 1): into merge_order
  int32_t* spill_vertices;  // (spills)
  int32_t* merge_order;     // (spills): grouped by task, in the order of tiles within each
  int64_t spills;

  static int64_t length(int64_t tiles, int64_t spills) {
    return 2 * (tiles + 1) + kMergeTasks + 1 + 2 * spills;
  }

  // first_spill must be filled in already.
  explicit Schedule(const Topology& topology) {
    const int64_t tiles = Tiling(topology).size();
    first_spill = topology.schedule;
    first_vertex = first_spill + tiles + 1;
    first_merge = first_vertex + tiles + 1;
    spills = first_spill[tiles];
    spill_vertices = first_merge + kMergeTasks + 1;
    merge_order = spill_vertices + spills;
  }
};

}  // namespace torchops::lattice
