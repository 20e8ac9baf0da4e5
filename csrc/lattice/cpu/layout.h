// Moves a chunk of points between the user's layout and dtype and (kChunk, width) rows.
#pragma once

#include "lattice/cpu/tiling.h"

namespace torchops::lattice {

// `batch` is the data's own batch index; the lattice has `points` per item on this side.
template <class T>
void load_rows(const PointRows<T>& source, int64_t batch, int64_t points, const Chunk& chunk,
               int width, T* rows);

template <class T>
void store_rows(const T* rows, int width, const Chunk& chunk, int64_t batch,
                const Channels& target);

}  // namespace torchops::lattice
