// One row of a table in registers, and the corners of a chunk of points.
#pragma once

#include "common/cpu/simd.h"
#include "lattice/cpu/tiling.h"

namespace torchops::lattice {

template <class T, int Width>
struct Row {
  // The widest vector that divides the row.
  static constexpr int kLanes = std::min(Width & -Width, simd::kNativeLanes<T>);
  static constexpr int kParts = Width / kLanes;
  using Part = simd::Vec<T, kLanes>;

  Part parts[kParts];

  template <class Make>
  TORCHOPS_INLINE static Row generate(Make make) {
    Row row;
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      row.parts[part] = make(part);
    }
    return row;
  }

  TORCHOPS_INLINE static Row load(const T* table, int64_t row) {
    return generate([&](int i) { return simd::load<Part>(table + row * Width + i * kLanes); });
  }

  TORCHOPS_INLINE void store(T* table, int64_t row) const {
#pragma GCC unroll 8
    for (int part = 0; part < kParts; ++part) {
      simd::store(table + row * Width + part * kLanes, parts[part]);
    }
  }

  TORCHOPS_INLINE static void prefetch(const T* table, int64_t row) {
    for (int column = 0; column < Width; column += 64 / sizeof(T)) {
      __builtin_prefetch(table + row * Width + column);
    }
  }

  TORCHOPS_INLINE T last() const { return parts[kParts - 1][kLanes - 1]; }

  // `bits` are all set, for this, or none, for zeros.
  TORCHOPS_INLINE Row masked(int32_t bits) const {
    using Bits = decltype(Part{} < Part{});
    const Bits mask = simd::broadcast<Bits>(bits);
    return generate([&](int i) { return bit_cast<Part>(bit_cast<Bits>(parts[i]) & mask); });
  }

  TORCHOPS_INLINE Row operator+(const Row& other) const {
    return generate([&](int i) { return parts[i] + other.parts[i]; });
  }

  TORCHOPS_INLINE Row operator-(const Row& other) const {
    return generate([&](int i) { return parts[i] - other.parts[i]; });
  }

  TORCHOPS_INLINE Row operator*(const Row& other) const {
    return generate([&](int i) { return parts[i] * other.parts[i]; });
  }

  TORCHOPS_INLINE Row operator*(T factor) const {
    return generate([&](int i) { return parts[i] * factor; });
  }
};

// A chunk's corners and weights. Copied, because the lines of an image's arrays lie a power of two
// apart, and would evict each other from the L1 cache while they are read point by point.
// The lanes past the end of a short chunk look like masked points.
template <class T>
struct alignas(64) Stencil {
  int32_t rows[kMaxCorners][kChunk];
  T weights[kMaxCorners][kChunk];
  int corners;
  int count;

  Stencil(const Topology& topology, const Side<T>& side, const Chunk& chunk)
      : corners(topology.dims + 1), count(chunk.count) {
    const int64_t points = topology.points[side.index];
    for (int corner = 0; corner < corners; ++corner) {
      const int64_t first = (chunk.item * corners + corner) * points + chunk.begin;
      copy_line(topology.corners_of(side.index) + first, rows[corner]);
      copy_line(side.weights + first, weights[corner]);
    }
  }

  bool is_masked(int point) const { return rows[0][point] == 0; }

  // Folds a factor for each point into the weights.
  void multiply(const T* __restrict factors) {
    for (int corner = 0; corner < corners; ++corner) {
      for (int point = 0; point < count; ++point) {
        weights[corner][point] *= factors[point];
      }
    }
  }

 private:
  template <class Value>
  TORCHOPS_INLINE void copy_line(const Value* source, Value* target) const {
    if (count == kChunk) {
      using Part = simd::Native<Value>;  // memcpy would take narrower vectors.
#pragma GCC unroll 16
      for (int point = 0; point < kChunk; point += simd::kLanes<Part>) {
        simd::store(target + point, simd::load<Part>(source + point));
      }
    } else {
      std::fill(std::copy_n(source, count, target), target + kChunk, 0);
    }
  }
};

}  // namespace torchops::lattice
