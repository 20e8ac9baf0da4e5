// How threads share the blur: each takes one segment of a table's rows through every pass.
//
// Neighbours have nearby numbers, so the inside of a segment needs no other thread. There each pass
// follows the one before it closely, in waves that stay in the cache. It takes the rows whose
// neighbours that pass has finished, which also means that nothing still needs the values that it
// overwrites. The inside narrows with every pass; the edges that are left follow a pass at a time.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "common/runtime.h"
#include "lattice/cpu/steps.h"

namespace torchops::lattice {

// How far neighbours lie from each other in a table. Being a neighbour is mutual, so one bound
// serves both directions.
class Reach {
 public:
  explicit Reach(const Topology& topology)
      : rows_(topology.vertices + 1), highest_(ceil_div(rows_, kBlockRows)) {
    parallel_for(highest_.size(), 16, [&](int64_t begin, int64_t end) {
      for (int line = 0; line < 2 * (topology.dims + 1); ++line) {
        check_interrupt();
        for (int64_t block = begin; block < end; ++block) {
          include(block, topology.neighbors + line * rows_);
        }
      }
    });
    std::partial_sum(highest_.begin(), highest_.end(), highest_.begin(),
                     [](int32_t a, int32_t b) { return std::max(a, b); });
  }

  // From the result on, no row has a neighbour before `begin`.
  int64_t clear_of_begin(int64_t begin) const {
    return begin == 0
               ? 0
               : std::min(round_up(highest_[(begin - 1) / kBlockRows] + 1, kBlurBlock), rows_);
  }

  // Before the result, no row has a neighbour from `end` on.
  int64_t clear_of_end(int64_t end) const {
    if (end == rows_) return end;
    const auto block = std::lower_bound(highest_.begin(), highest_.end(), end);
    return (block - highest_.begin()) * kBlockRows;
  }

 private:
  static constexpr int64_t kBlockRows = 4 * kBlurBlock;

  void include(int64_t block, const int32_t* neighbors) {
    const int64_t end = std::min((block + 1) * kBlockRows, rows_);
    int32_t highest = std::max<int32_t>(highest_[block], end - 1);
    for (int64_t row = block * kBlockRows; row < end; ++row) {
      highest = std::max(highest, neighbors[row]);
    }
    highest_[block] = highest;
  }

  int64_t rows_;
  std::vector<int32_t> highest_;  // the highest neighbour of any row in each block or before it
};

// `run(group, pass, begin, end)` blurs some rows.
class Segment {
 public:
  Segment(int64_t group, int64_t begin, int64_t end) : group_(group), begin_(begin), end_(end) {}

  template <class Run>
  void run_inside(const Reach& reach, int passes, int64_t wave_rows, Run run) {
    int64_t first = begin_;
    for (int pass = 0; pass < passes; ++pass) {
      done_from_[pass] = done_to_[pass] = first;
      first = reach.clear_of_begin(first);
    }
    while (done_to_[0] < end_) {
      check_interrupt();
      int64_t ready = std::min(done_to_[0] + wave_rows, end_);
      for (int pass = 0; pass < passes && ready > done_to_[pass]; ++pass) {
        run(group_, pass, std::exchange(done_to_[pass], ready), ready);
        ready = reach.clear_of_end(ready);
      }
    }
  }

  // Every segment must have finished the pass before.
  template <class Run>
  void run_edges(int pass, Run run) const {
    if (done_from_[pass] == done_to_[pass]) return run(group_, pass, begin_, end_);
    run(group_, pass, begin_, done_from_[pass]);
    run(group_, pass, done_to_[pass], end_);
  }

 private:
  int64_t group_;
  int64_t begin_;
  int64_t end_;
  int64_t done_from_[kMaxCorners] = {};
  int64_t done_to_[kMaxCorners] = {};
};

}  // namespace torchops::lattice
