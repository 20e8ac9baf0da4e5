// Along each axis, neighbours form chains. Listing them lets the blur work in place, one chain
// after another, and pass over the vertices that have no neighbour there. On a sparse lattice those
// are about half, and the blur waits on memory.
//
// An axis's list takes the place of its previous vertices in Topology::neighbors. It starts with
// its length, and has the sign bit set on each chain's last vertex. Chains are in the order of
// their first.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/runtime.h"
#include "lattice/kernels.h"

namespace torchops::lattice {

// From each axis's next vertices, and (D+1, vertices + 1) flags for those that have a previous one.
void list_chains(const Topology& topology, const uint8_t* has_previous);

constexpr int32_t kVertexBits = INT32_MAX;

// Some whole chains.
struct Chains {
  const int32_t* begin;
  const int32_t* end;

  // Calls visit(vertex, following, goes_on, later) for each. `following` is the list's next vertex,
  // or 0 at the end; `goes_on` has all bits set if that is in the same chain; `later` is one to
  // fetch.
  template <class Visit>
  TORCHOPS_INLINE void for_each(Visit visit) const {
    constexpr int kAhead = 24;
    const int32_t* link = begin;
    for (; end - link > kAhead; ++link) {
      visit(int64_t{link[0] & kVertexBits}, int64_t{link[1] & kVertexBits}, ~link[0] >> 31,
            int64_t{link[kAhead] & kVertexBits});
    }
    for (; link < end; ++link) {
      visit(int64_t{link[0] & kVertexBits}, int64_t{link + 1 < end ? link[1] & kVertexBits : 0},
            ~link[0] >> 31, int64_t{0});
    }
  }
};

// One axis's chains, in parts that do not depend on the threads.
class ChainList {
 public:
  ChainList(const Topology& topology, int axis)
      : links_(topology.previous_along(axis) + 1), length_(links_[-1]) {}

  int64_t parts() const { return ceil_div(length_, kPartLength); }

  // Calls visit(group, part, chains) on all threads, for a table of this width.
  template <class Visit>
  void for_each_part(int64_t groups, int width, Visit visit) const {
    const int64_t grain = std::max<int64_t>(
        kValuesPerTask / (std::clamp<int64_t>(length_, 1, kPartLength) * width), 1);
    parallel_for(groups * parts(), grain, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        if (index % 64 == 63) check_interrupt();
        visit(index / parts(), index % parts(), part(index % parts()));
      }
    });
  }

 private:
  static constexpr int64_t kPartLength = 2048;
  static constexpr int64_t kValuesPerTask = 16384;

  // The chains that start in it.
  Chains part(int64_t index) const {
    int64_t begin = index * kPartLength;
    int64_t end = std::min(begin + kPartLength, length_);
    while (begin > 0 && begin < end && links_[begin - 1] > 0)
      ++begin;
    while (begin < end && links_[end - 1] > 0)
      ++end;
    return {links_ + begin, links_ + end};
  }

  const int32_t* links_;
  int64_t length_;
};

// Each pass is [1/2, 1, 1/2], which leaves a lone vertex as it is. So splat takes this share of the
// filter's scale.
template <class T>
T splat_scale(const Topology& topology, T scale) {
  return std::ldexp(scale, -(topology.dims + 1));
}

}  // namespace torchops::lattice
