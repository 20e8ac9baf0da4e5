#include "lattice/build.h"

#include <algorithm>
#include <cstdio>
#include <numbers>
#include <stdexcept>
#include <string>

#include "common/runtime.h"

namespace torchops::lattice {
namespace {

// Up to here |u| < 2^39, so float64 still resolves 2^-14 of a cell.
constexpr double kMaxPosition = 1e11;
constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
// An attempt fails with a probability of about (D+1) * vertices^2 / 2^63.
constexpr int kMaxAttempts = 64;
// Keys are unique in a box of fewer cells than this.
constexpr double kMaxVolume = 0x1.fp62;
// A cube of that volume with a shorter side, as from D = 8 up, would too seldom hold the points.
constexpr double kLeastGuessedSide = 256;

// How many values each coordinate may take.
using CellCounts = std::array<double, kMaxDims>;

void check_box(const Box& box, int dims, const std::string& name) {
  for (int axis = 0; axis < dims; ++axis) {
    const double reach = std::max(-box.low[axis], box.high[axis]);
    if (reach <= kMaxPosition) continue;
    const std::string channel = "its channel " + std::to_string(axis);
    if (std::isinf(reach)) {
      throw std::invalid_argument(name + " must be finite wherever it is not masked, but " +
                                  channel + " holds NaN or infinity");
    }
    char figure[32];
    std::snprintf(figure, sizeof(figure), "%.3g", reach);
    throw std::invalid_argument(name + " is too large to locate: the limit is 1e11 in magnitude, " +
                                "but " + channel + " reaches " + figure);
  }
}

// An upper bound, among vertices and their neighbours.
CellCounts count_cells(const Box& box, int dims) {
  constexpr double kMargin = 4;  // the floor, a corner's step, a neighbour's step, and rounding
  const AxisScales<double> scales(dims);
  const auto span = [&](int axis) {
    return std::max(box.high[axis] - box.low[axis], 0.0) * scales.values[axis];
  };
  CellCounts counts{};
  double tail = span(dims - 1) * dims;
  for (int axis = dims - 1; axis >= 0; --axis) {
    tail += span(axis);
    counts[axis] = std::floor(tail + (axis > 0 ? axis * span(axis - 1) : 0)) + kMargin;
  }
  return counts;
}

// SplitMix64, made even.
Key random_step(uint64_t index) {
  uint64_t bits = (index + 1) * kGoldenRatio;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return (bits ^ bits >> 31) << 1;
}

// Where the box fits, a key is the vertex's index in it. Keys may wrap around 2^64, and are
// multiplied by an odd number to fill their high bits: neither makes two of them equal.
Embedding plan_embedding(const Topology& topology, const CellCounts& counts, bool offset,
                         int attempt) {
  const int dims = topology.dims;
  Embedding embedding{};
  embedding.dims = dims;
  std::copy_n(AxisScales<double>(dims).values, dims, embedding.scale);
  for (int axis = 0; offset && axis < dims; ++axis) {
    embedding.offset[axis] = std::fmod((axis + 1) * std::numbers::pi, 1.0);
  }

  double volume = std::max<double>(topology.items, 1);
  for (int axis = 0; axis < dims; ++axis) {
    volume *= counts[axis];
  }
  embedding.keys_are_unique = volume < kMaxVolume;

  Key stride = 2 * kGoldenRatio;
  const auto next_step = [&](int axis) {
    return embedding.keys_are_unique ? stride : random_step(attempt * kMaxCorners + axis);
  };
  for (int axis = 0; axis < dims; ++axis) {
    embedding.step[axis] = next_step(axis);
    embedding.step[dims] += embedding.step[axis];
    stride *= static_cast<uint64_t>(counts[axis]);
  }
  embedding.item_step = next_step(dims);
  return embedding;
}

// The side of a cube in which keys are unique, with room to spare for rounding.
double guessed_side(const Topology& topology) {
  const double volume = kMaxVolume / 2 / std::max<double>(topology.items, 1);
  return std::floor(std::pow(volume, 1.0 / topology.dims));
}

// Most lattices fit that cube, so a device may connect them before their bounds are known.
std::optional<Bounds> connect_on_a_guess(Topology& topology, const PointSet (&sets)[2], bool offset,
                                         const Allocators& allocate) {
  CellCounts cube;
  cube.fill(guessed_side(topology));
  if (cube[0] < kLeastGuessedSide) return std::nullopt;
  return connect_and_measure(topology, sets, plan_embedding(topology, cube, offset, 0), allocate);
}

// Of both sides together. It measures them, unless they are `known`.
Box checked_bounds(const Topology& topology, const PointSet (&sets)[2],
                   const std::optional<Bounds>& known, const std::string& pos_name) {
  const auto box_of = [&](int side) {
    return known ? (*known)[side] : measure(topology, side, sets[side]);
  };
  Box box = box_of(kPoints);
  check_box(box, topology.dims, pos_name);
  if (topology.points[kQueries] == 0) return box;
  const Box queries = box_of(kQueries);
  check_box(queries, topology.dims, "query");
  for (int axis = 0; axis < topology.dims; ++axis) {
    box.low[axis] = std::min(box.low[axis], queries.low[axis]);
    box.high[axis] = std::max(box.high[axis], queries.high[axis]);
  }
  return box;
}

}  // namespace

void build(Topology& topology, const PointSet (&sets)[2], bool offset, const Allocators& allocate,
           const std::string& pos_name) {
  const std::optional<Bounds> guessed = connect_on_a_guess(topology, sets, offset, allocate);
  const CellCounts counts =
      count_cells(checked_bounds(topology, sets, guessed, pos_name), topology.dims);
  if (guessed && *std::max_element(counts.begin(), counts.end()) <= guessed_side(topology)) return;
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    const Embedding embedding = plan_embedding(topology, counts, offset, attempt);
    if (embedding.keys_are_unique) return connect(topology, sets, embedding, allocate, nullptr);
    const Buffer<int64_t> cells(topology.corner_count());
    connect(topology, sets, embedding, allocate, cells.data());
    if (verify(topology, cells.data())) return;
  }
  throw std::runtime_error("the lattice's keys collided under every hash function");
}

}  // namespace torchops::lattice
