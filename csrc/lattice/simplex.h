// The geometry of the lattice, shared by every device.
//
// The paper elevates a position into D+1 coordinates e. In u_i = e_i - e_D the lattice is plain
// Z^D: a point's first corner is floor(u), and each further corner is one unit step on, along the
// axes in the order of falling fractions. The weights are the gaps between those fractions.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace torchops::lattice {

constexpr int kMaxDims = 32;
constexpr int kMaxCorners = kMaxDims + 1;

// A vertex's key is linear in its coordinates, so a corner or a neighbour is one addition away.
// All keys are even.
using Key = uint64_t;
constexpr Key kNoKey = ~Key{0};

struct Embedding {
  int dims;
  double scale[kMaxDims];   // of each position axis, before it is elevated
  double offset[kMaxDims];  // added to u
  Key step[kMaxCorners];    // along each unit vector, then along (1, ..., 1): the blur's axes
  Key item_step;            // from one batch item to the next
  bool keys_are_unique;     // if not, they are hashes, and the build must be verified
};

// Scatters keys over all 64 bits; hash tables use the high ones.
TORCHOPS_INLINE uint64_t hash_key(Key key) {
  return (key ^ key >> 32) * 0x9e3779b97f4a7c15;
}

// Adding this leaves a double no fraction, and puts the rounded value in its low bits.
constexpr double kRoundingShift = 0x1.8p52;

// Finds the simplex of one point, or of one point per lane if Real and Word are vectors of double
// and Key. `Dims` is D, or 0 to read it at run time. Reads position(axis), and calls
// emit_axis(axis, floor of u, place in the stepping order) and emit_corner(corner, key, weight).
template <int Dims, class Real, class Word, class Position, class EmitAxis, class EmitCorner>
TORCHOPS_INLINE void locate(const Embedding& embedding, Position position, EmitAxis emit_axis,
                            EmitCorner emit_corner) {
  constexpr int kCapacity = Dims ? Dims : kMaxDims;
  const int dims = Dims ? Dims : embedding.dims;
  const Real zero{};
  const Real one = zero + 1.0;

  Real cell[kCapacity];
  Real fraction[kCapacity];
  Word key{};
  Real scaled = position(dims - 1) * embedding.scale[dims - 1];
  Real tail = scaled * static_cast<double>(dims);
  for (int axis = dims - 1; axis >= 0; --axis) {
    tail += scaled;
    scaled = axis > 0 ? position(axis - 1) * embedding.scale[axis - 1] : zero;
    const Real u = tail - scaled * static_cast<double>(axis) + embedding.offset[axis];
    const Real nearest = (u + kRoundingShift) - kRoundingShift;
    cell[axis] = nearest > u ? nearest - 1.0 : nearest;
    fraction[axis] = u - cell[axis];
    key += bit_cast<Word>(cell[axis] + kRoundingShift) * embedding.step[axis];
  }

  // Among equal fractions the lower axis steps first.
  Real rank[kCapacity];
  for (int axis = 0; axis < dims; ++axis) {
    rank[axis] = zero + static_cast<double>(axis);
    for (int lower = 0; lower < axis; ++lower) {
      const Real overtakes = fraction[axis] > fraction[lower] ? one : zero;
      rank[axis] -= overtakes;
      rank[lower] += overtakes;
    }
  }
  for (int axis = 0; axis < dims; ++axis) {
    emit_axis(axis, cell[axis], rank[axis]);
  }

  Real upper = one;
  for (int corner = 0; corner < dims; ++corner) {
    Real lower = zero;
    Word next_key = key;
    for (int axis = 0; axis < dims; ++axis) {
      const auto steps_now = rank[axis] == static_cast<double>(corner);
      lower = steps_now ? fraction[axis] : lower;
      next_key = steps_now ? key + embedding.step[axis] : next_key;
    }
    emit_corner(corner, key, upper - lower);
    upper = lower;
    key = next_key;
  }
  emit_corner(dims, key, upper);
}

// Calls `body.operator()<Dims>()` with D where `locate` is worth unrolling, and with 0 elsewhere.
template <int Dims = 2, class Body>
void visit_dims(int dims, Body&& body) {
  if constexpr (Dims > 6) {
    body.template operator()<0>();
  } else if (dims == Dims) {
    body.template operator()<Dims>();
  } else {
    visit_dims<Dims + 1>(dims, body);
  }
}

// The adjoint of the map from a position to u. Reads u_gradient(axis) once per axis, and calls
// emit(axis, position's gradient). V is T or a vector of T.
template <class V, class T, class UGradient, class Emit>
TORCHOPS_INLINE void position_gradient(int dims, const T* scale, UGradient u_gradient, Emit emit) {
  V head = u_gradient(0);
  for (int axis = 0; axis < dims; ++axis) {
    const V next = axis + 1 < dims ? u_gradient(axis + 1) : -head;
    emit(axis, (head - next * static_cast<T>(axis + 1)) * scale[axis]);
    head += next;
  }
}

}  // namespace torchops::lattice
