// The weights' gradient: each point's row times the rows at its corners. kernels.h derives the
// normalised form.
#include "common/runtime.h"
#include "lattice/cpu/layout.h"
#include "lattice/cpu/lookahead.h"
#include "lattice/cpu/row.h"

namespace torchops::lattice {
namespace {

template <class T>
using Quad = simd::Vec<T, 4>;

template <class T>
struct alignas(64) Lines {
  T values[kMaxCorners][kChunk];
};

// Four numbers whose sum is <a, b>.
template <class T, int Width>
TORCHOPS_INLINE Quad<T> partial_dot(const Row<T, Width>& a, const Row<T, Width>& b) {
  constexpr int kLanes = Row<T, Width>::kLanes;
  auto products = a.parts[0] * b.parts[0];
#pragma GCC unroll 8
  for (int part = 1; part < Row<T, Width>::kParts; ++part) {
    products += a.parts[part] * b.parts[part];
  }
  if constexpr (kLanes < 4) {
    return Quad<T>{products[0], products[1]};
  } else {
    struct Quads {
      Quad<T> values[kLanes / 4];
    };
    const auto quads = bit_cast<Quads>(products);
    Quad<T> sum = quads.values[0];
    for (int quad = 1; quad < kLanes / 4; ++quad) {
      sum += quads.values[quad];
    }
    return sum;
  }
}

// Four points at a time, so that one transpose finishes four dot products.
template <class T, int Width>
void dot_corners(const Stencil<T>& stencil, const Lookahead& lookahead, const T* rows,
                 const T* table, Lines<T>& __restrict dots, Lines<T>& __restrict normalizers) {
  using Values = Row<T, Width>;
  for (int first = 0; first < stencil.count; first += 4) {
    for (int lane = 0; lane < 4; ++lane) {
      lookahead.fetch(first + lane);
    }
    for (int corner = 0; corner < stencil.corners; ++corner) {
      Quad<T> partial[4];
#pragma GCC unroll 4
      for (int lane = 0; lane < 4; ++lane) {
        const int64_t row = stencil.rows[corner][first + lane];
        partial[lane] = partial_dot(Values::load(rows, first + lane), Values::load(table, row));
        normalizers.values[corner][first + lane] = table[row * Width + Width - 1];
      }
      simd::transpose4(partial);
      simd::store(&dots.values[corner][first], partial[0] + partial[1] + (partial[2] + partial[3]));
    }
  }
}

// Turns the dot products into the gradient of a normalised slice, and writes -<g, y>.
template <class T>
void through_normalizer(const Stencil<T>& stencil, const Lines<T>& normalizers,
                        Lines<T>& __restrict dots, T* __restrict normalizer_cotangent) {
  alignas(64) T gain[kChunk] = {};
  alignas(64) T product[kChunk] = {};
  for (int corner = 0; corner < stencil.corners; ++corner) {
    for (int point = 0; point < kChunk; ++point) {
      gain[point] += stencil.weights[corner][point] * normalizers.values[corner][point];
      product[point] -= stencil.weights[corner][point] * dots.values[corner][point];
    }
  }
  for (int point = 0; point < kChunk; ++point) {
    gain[point] = reciprocal_or_zero(gain[point]);
    product[point] = gain[point] > 0 ? product[point] * gain[point] : 0;
  }
  for (int corner = 0; corner < stencil.corners; ++corner) {
    for (int point = 0; point < kChunk; ++point) {
      T& dot = dots.values[corner][point];
      const T gradient = (dot + product[point] * normalizers.values[corner][point]) * gain[point];
      dot = gain[point] > 0 ? gradient : 0;
    }
  }
  std::copy_n(product, stencil.count, normalizer_cotangent);
}

// u_i is in the weights of two corners: those before and after the step along axis i.
template <class T>
void to_positions(int dims, const AxisScales<T>& scales, const uint8_t* ranks, int64_t points,
                  int count, const Lines<T>& weights, Lines<T>& __restrict positions) {
  using Values = simd::Native<T>;
  alignas(64) T chunk_ranks[kMaxDims][kChunk];
  for (int axis = 0; axis < dims; ++axis) {
    uint8_t padded[kChunk] = {};
    memcpy(padded, ranks + axis * points, count);
    std::copy_n(padded, kChunk, chunk_ranks[axis]);
  }
  for (int point = 0; point < kChunk; point += simd::kLanes<Values>) {
    Values gaps[kMaxDims];
    for (int rank = 0; rank < dims; ++rank) {
      gaps[rank] = simd::load<Values>(&weights.values[rank + 1][point]) -
                   simd::load<Values>(&weights.values[rank][point]);
    }
    const auto u_gradient = [&](int axis) {
      const auto own_rank = simd::load<Values>(&chunk_ranks[axis][point]);
      Values gap{};
      for (int rank = 0; rank < dims; ++rank) {
        gap = own_rank == static_cast<T>(rank) ? gaps[rank] : gap;
      }
      return gap;
    };
    position_gradient<Values>(dims, scales.values, u_gradient, [&](int axis, Values gradient) {
      simd::store(&positions.values[axis][point], gradient);
    });
  }
}

// A masked point gets 0 even if its data is NaN.
template <class T>
void write_lines(const Stencil<T>& stencil, const Lines<T>& lines, int count, bool accumulate,
                 T* __restrict target, int64_t points) {
  for (int line = 0; line < count; ++line) {
    for (int point = 0; point < stencil.count; ++point) {
      const T value = lines.values[line][point];
      const T before = accumulate ? target[line * points + point] : 0;
      target[line * points + point] = before + (stencil.is_masked(point) ? 0 : value);
    }
  }
}

}  // namespace

template <class T>
void weight_gradient(const Topology& topology, const Side<T>& side, const PointRows<T>& rows,
                     const Table<T>& table, const WeightGradient<T>& gradient) {
  const Tiling tiling(topology);
  const int dims = topology.dims;
  const AxisScales<T> scales(dims);
  const int64_t points = topology.points[side.index];
  const int64_t group_size = table_rows(topology) * table.width;
  const int lines = gradient.for_positions ? dims : dims + 1;
  parallel_tasks(tiling.size(), [&](int64_t index) {
    const Tile tile = tiling[index];
    if (tile.side != side.index) return;
    // Zeroed once: the steps below run on past the end of a short chunk.
    alignas(64) T chunk_rows[kChunk * kMaxWidth<T>] = {};
    Lines<T> dots{};
    Lines<T> other{};
    for (int64_t group = 0; group < table.groups; ++group) {
      check_interrupt();
      const int64_t batch = group * topology.items + tile.item;
      Lookahead lookahead;
      lookahead.add(topology, side, tile.item);
      if (gradient.values)
        lookahead.add(gradient.values + tile.item * lines * points, lines, points);
      if (gradient.for_positions)
        lookahead.add(side.ranks + tile.item * dims * points, dims, points);
      lookahead.add(rows.data, batch);
      const T* const values = table.values + group * group_size;
      TableLookahead<T> table_lookahead(topology, index, values, table.width);
      tile.for_each_chunk([&](const Chunk& chunk) {
        table_lookahead.next_chunk();
        lookahead.follow(chunk);
        const Stencil<T> stencil(topology, side, chunk);
        load_rows(rows, batch, points, chunk, table.width, chunk_rows);
        visit_width<T>(table.width, [&]<int Width>() {
          dot_corners<T, Width>(stencil, lookahead, chunk_rows, values, dots, other);
        });
        if (gradient.normalizer_cotangent) {
          through_normalizer(stencil, other, dots,
                             gradient.normalizer_cotangent + batch * points + chunk.begin);
        }
        if (!gradient.values) return;
        if (gradient.for_positions) {
          to_positions(dims, scales, side.ranks + tile.item * dims * points + chunk.begin, points,
                       chunk.count, dots, other);
        }
        write_lines(stencil, gradient.for_positions ? other : dots, lines,
                    gradient.accumulate || group > 0,
                    gradient.values + tile.item * lines * points + chunk.begin, points);
      });
    }
  });
}

template void weight_gradient(const Topology&, const Side<float>&, const PointRows<float>&,
                              const Table<float>&, const WeightGradient<float>&);
template void weight_gradient(const Topology&, const Side<double>&, const PointRows<double>&,
                              const Table<double>&, const WeightGradient<double>&);

}  // namespace torchops::lattice
