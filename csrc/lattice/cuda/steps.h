// The steps of `spread`, for kernels that make the points' rows themselves.
#pragma once

#include "lattice/kernels.h"

namespace torchops::lattice {

// A factor for each point of each batch item.
template <class T>
struct Gains {
  const T* values = nullptr;  // null for none
  uint32_t batch = 1;         // it is (batch, points), and repeats over the items beyond

  TORCHOPS_INLINE const T* of_item(uint32_t item, int64_t points) const {
    return values + item % batch * points;
  }
};

// table[corner] = sum of gain * weight * row. `rows` is (groups * items, points, width). The side
// may have several `sets` of weights, one after another; the table then has `groups` for each.
template <class T>
void splat_rows(const Topology& topology, const Side<T>& side, const T* rows, Gains<T> gains,
                const Table<T>& table, int sets = 1);

// The same, from the points' channels.
template <class T>
void splat(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
           const Table<T>& table, int sets = 1);

// Blurs along each axis in turn, to and fro between the two tables, and multiplies by `scale`.
template <class T>
void blur(const Topology& topology, Table<T> table, Table<T> other, bool reverse, T scale);

// Whether that leaves the result in `other`, rather than in `table`.
bool blur_ends_in_other(int dims);

}  // namespace torchops::lattice
