// The steps inside `spread` and `slice`, for kernels that fuse them with other work. `table` is one
// group's values, and `rows` is (kChunk, width).
#pragma once

#include "lattice/cpu/lookahead.h"
#include "lattice/cpu/row.h"

namespace torchops::lattice {

// Zeroes the rows that one tile splats into.
template <class T>
void clear_tile(const Topology& topology, int64_t tile, int width, T* table);

template <class T>
void splat_chunk(const Stencil<T>& stencil, const Lookahead& lookahead, const T* rows, T scale,
                 int width, T* table);

// Once every tile has splatted: adds the spill rows to their vertices, and zeroes row 0.
template <class T>
void finish_splat(const Topology& topology, const Table<T>& table);

// All of the above, with each weight multiplied by `scale` and its point's gain, if there is one.
template <class T>
void splat(const Topology& topology, const Side<T>& side, const PointRows<T>& rows, const T* gain,
           T scale, const Table<T>& table);

// One pass of [1/2, 1, 1/2].
template <class T>
void blur_along(const Topology& topology, int axis, const Table<T>& table);

// Copies the vertices to their spill rows.
template <class T>
void fill_spills(const Topology& topology, const Table<T>& table);

// Every pass, and then that.
template <class T>
void blur(const Topology& topology, const Table<T>& table, bool reverse);

// Adds to `rows`, times one factor per column.
template <class T>
void add_slice(const Stencil<T>& stencil, const Lookahead& lookahead, const T* table, int width,
               const T* factors, T* rows);

}  // namespace torchops::lattice
