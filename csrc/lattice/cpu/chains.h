// Along each axis, neighbours form chains. Listing them lets the blur work in place, one chain
// after another, and pass over the vertices that have no neighbour there. On a sparse lattice those
// are about half, and the blur waits on memory.
//
// An axis's list takes the place of its previous vertices in Topology::neighbors. It starts with
// its length, and has each chain's last vertex negated. Chains are in the order of their first.
#pragma once

#include <algorithm>
#include <cmath>

#include "common/runtime.h"
#include "lattice/kernels.h"

namespace torchops::lattice {

// From each axis's next vertices, and (D+1, vertices + 1) flags for those that have a previous one.
void list_chains(const Topology& topology, const uint8_t* has_previous);

// Some whole chains.
struct Chains {
  const int32_t* begin;
  const int32_t* end;

  // Calls visit(vertex, next vertex or 0, a later vertex to fetch) for each.
  template <class Visit>
  TORCHOPS_INLINE void for_each(Visit visit) const {
    constexpr int kAhead = 24;
    for (const int32_t* link = begin; link < end; ++link) {
      const int32_t goes_on = *link > 0;
      visit(int64_t{std::abs(*link)}, int64_t{std::abs(link[goes_on]) & -goes_on},
            int64_t{std::abs(link[std::min<int64_t>(kAhead, end - 1 - link)])});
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
  static constexpr int64_t kPartLength = 1024;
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
