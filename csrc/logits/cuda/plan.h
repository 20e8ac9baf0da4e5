// Which walk a geometry gets, and with what blocks. Each kernel is written once, over a walk:
//
//   Walk walk(plan);                      gives each team of threads a row
//   auto in = walk.read(array);           the row's part of an array; then walk.wait()
//   auto out = walk.write(array, in);     the same for a result, which may reuse the room of `in`
//   walk.each(in, other, body);           body(first_class, values, other_values), over the
//                                         classes that fall to this thread
//   walk.store(out, first_class, values);
//   walk.reduce(value, combine);          over the team
//   walk.flush(array, out);
#pragma once

#include "logits/kernels.h"

namespace torchops::logits {

enum class WalkKind {
  kPacked,   // Contiguous rows, in 16-byte loads.
  kStaged,   // Short rows of either layout, through a tile in shared memory.
  kStrided,  // Other interleaved rows: neighbouring threads take neighbouring rows.
};

// A kernel that needs its rows twice says which visit it is on, so that a walk can keep them close.
enum class Visit { kOnly, kFirst, kSecond };

// The most threads that a packed walk gives a row for one visit.
constexpr int kLargestTeam = 512;

// What a kernel asks of its walk.
struct Needs {
  int element_bytes;  // Of its first operand.
  int read_bytes;     // Per element, over all that it reads.
  int tile_bytes;     // The same, plus results that cannot take the room of an operand.
  bool visits_twice;
};

struct Plan {
  Geometry geometry;
  WalkKind kind;
  int log2_team;            // Threads a row.
  int log2_rows;            // Rows a block.
  int kept_packs;           // kPacked: how much of a row stays in shared memory between visits.
  unsigned tiles_per_slab;  // kStaged, interleaved: blocks for each outer index.
  int64_t blocks;
  int shared_bytes;

  int threads() const { return 1 << (log2_team + log2_rows); }
};

Plan make_plan(const Geometry& geometry, const Needs& needs);

// For a kernel that is compiled for the packed walk alone, which takes any contiguous rows.
Plan make_packed_plan(const Geometry& geometry, const Needs& needs);

// The most dynamic shared memory that a plan may ask of the current device.
int max_shared_bytes();

}  // namespace torchops::logits
