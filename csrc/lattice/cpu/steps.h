// The steps inside splat and slice, for kernels that fuse them with other work. `table` is one
// group's values, and `rows` is (kChunk, width).
#pragma once

#include "lattice/cpu/lookahead.h"
#include "lattice/cpu/row.h"

namespace torchops::lattice {

// Zeroes the rows that one tile splats into.
template <class T>
void clear_tile(const Topology& topology, int64_t tile, int width, T* table);

template <class T>
void splat_chunk(const Stencil<T>& stencil, const Lookahead& lookahead, const T* rows, int width,
                 T* table);

// Once every tile has splatted: adds the spill rows to their vertices, and zeroes row 0.
template <class T>
void finish_splat(const Topology& topology, const Table<T>& table);

// The blur takes rows in whole blocks of this many, but for row 0 and the last.
constexpr int64_t kBlurBlock = 128;

// Blurs some rows along one axis.
template <class T>
void blur_rows(const Topology& topology, int axis, int width, T scale, int64_t begin, int64_t end,
               const T* source, T* target);

// Blurs some rows of one group in one pass: (group, pass, begin, end, source, target).
template <class T>
using BlurRows = std::function<void(int64_t, int, int64_t, int64_t, const T*, T*)>;

// Runs every pass over every row.
template <class T>
void blur_with(const Topology& topology, const Table<T>& table, T* other,
               const BlurRows<T>& blur_pass);

// Adds to `rows`, times one factor per column.
template <class T>
void add_slice(const Stencil<T>& stencil, const Lookahead& lookahead, const T* table, int width,
               const T* factors, T* rows);

}  // namespace torchops::lattice
