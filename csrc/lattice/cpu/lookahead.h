// Fetches the next chunk's lines while this chunk is computed. The hardware's prefetcher loses
// track of as many streams as there are channels, and a burst of prefetches would stall as long as
// the loads that it replaces.
#pragma once

#include "lattice/cpu/tiling.h"

namespace torchops::lattice {

class Lookahead {
 public:
  // `lines` arrays of one value a point, `stride` values apart.
  template <class Value>
  void add(const Value* first, int lines, int64_t stride) {
    for (int line = 0; line < lines; ++line) {
      add_stream(first + line * stride, sizeof(Value));
    }
  }

  void add(const Channels& data, int64_t batch) {
    visit_dtype(data.dtype, [&]<class Stored>() {
      const Stored* first = data.at<const Stored>(batch, 0, 0);
      if (data.point_stride == 1) add(first, data.count, data.channel_stride);
    });
  }

  template <class T>
  void add(const Topology& topology, const Side<T>& side, int64_t item) {
    const int64_t points = topology.points[side.index];
    const int corners = topology.dims + 1;
    add(topology.corners_of(side.index) + item * corners * points, corners, points);
    add(side.weights + item * corners * points, corners, points);
  }

  // Plans the fetches for the chunk after this one.
  void follow(const Chunk& chunk) {
    const uintptr_t moved = chunk.begin + kChunk - point_;
    point_ = chunk.begin + kChunk;
    for (int index = 0; index < count_; ++index) {
      addresses_[index] += moved << shifts_[index];
    }
  }

  // The share of the fetches that goes with one point's work, into the L2 cache.
  TORCHOPS_INLINE void fetch(int point) const {
    for (int index = 2 * point; index < 2 * point + 2 && index < count_; ++index) {
      __builtin_prefetch(reinterpret_cast<const void*>(addresses_[index]), 0, 2);
    }
  }

 private:
  static constexpr int kCapacity = 2 * kChunk;

  void add_stream(const void* first, int point_bytes) {
    for (int offset = 0; offset < kChunk * point_bytes && count_ < kCapacity; offset += 64) {
      addresses_[count_] = reinterpret_cast<uintptr_t>(first) + offset;
      shifts_[count_++] = ceil_log2(point_bytes);
    }
  }

  uintptr_t addresses_[kCapacity];
  uint64_t shifts_[kCapacity];
  int count_ = 0;
  int64_t point_ = 0;
};

// Fetches a tile's rows of a table shortly before its points first read them. Its vertices and its
// spill rows are both numbered in that order, so each is a stream that keeps pace with the chunks.
template <class T>
class TableLookahead {
 public:
  TableLookahead(const Topology& topology, int64_t tile, const T* table, int width) {
    const Schedule schedule(topology);
    const Tile points = Tiling(topology)[tile];
    const int64_t chunks = ceil_div(points.end - points.begin, kChunk);
    const auto stream = [&](int64_t base, const int32_t* first) {
      const int64_t values = int64_t{first[tile + 1] - first[tile]} * width;
      return Stream{table + (base + first[tile]) * width, values, ceil_div(values, chunks)};
    };
    streams_[0] = stream(0, schedule.first_vertex);
    streams_[1] = stream(topology.vertices + 1, schedule.first_spill);
  }

  void next_chunk() {
    ++chunks_;
    for (Stream& stream : streams_) {
      const int64_t end = std::min((chunks_ + kChunksAhead) * stream.per_chunk, stream.values);
      for (; stream.fetched < end; stream.fetched += 64 / sizeof(T)) {
        __builtin_prefetch(stream.first + stream.fetched, 0, 2);
      }
    }
  }

 private:
  // Slack for the uneven rate at which points meet new vertices.
  static constexpr int kChunksAhead = 8;

  struct Stream {
    const T* first;
    int64_t values;
    int64_t per_chunk;
    int64_t fetched = 0;
  };

  Stream streams_[2];
  int64_t chunks_ = 0;
};

}  // namespace torchops::lattice
