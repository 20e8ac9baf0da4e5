// A span of rows, turned so that each lane of a vector is a row of its own. Short or interleaved
// rows then need no reduction across lanes, and one kernel serves every layout and stored type.
#pragma once

#include "logits/cpu/spans.h"

namespace torchops::logits {

// Goes through runs of memory that lie a stride apart, a share at a time. All sizes are in bytes.
struct Prefetcher {
  uintptr_t run;
  uint64_t run_size;
  uint64_t stride;
  uint64_t offset;
  uint64_t share;

  TORCHOPS_INLINE void fetch_share() {
    for (uint64_t done = 0; done < share; done += kCacheLine) {
      prefetch(reinterpret_cast<const char*>(run), offset);
      offset += kCacheLine;
      if (offset < run_size) continue;
      offset = 0;
      run += stride;
    }
  }
};

template <class T>
class TransposedSpan {
 public:
  explicit TransposedSpan(const Spans& spans);

  // Takes the rows of a span; the lanes past its end hold zeros.
  void load(Source source, int64_t span_index);
  void store(Sink sink, int64_t span_index);

  // The classes of a vector's worth of rows, from the span's `row`. Also fetches the same share of
  // the next span, so that memory works while the caller computes.
  TORCHOPS_INLINE Native<T>* group(int row) {
    next_.fetch_share();
    return groups_ + row / kLanes<T> * pitch_;
  }

 private:
  void load_flat(Span span);
  void store_flat(Span span);

  const Spans& spans_;
  int classes_;
  int64_t pitch_;  // Vectors from one group to the next.
  Buffer<Native<T>> memory_;
  Native<T>* groups_;
  T* flat_;  // The span in its own layout, unless it is in planes.
  Prefetcher next_{};
};

// How many classes are summed before they join a total, which keeps the rounding of long rows
// small.
constexpr int kTermsPerBlock = 256;

// Sums `term(c)` over the classes.
template <class Term>
TORCHOPS_INLINE auto sum_over_classes(int classes, Term term) {
  decltype(term(0)) total{};
  for (int first = 0; first < classes; first += kTermsPerBlock) {
    decltype(total) sum{};
    for (int c = first; c < std::min(first + kTermsPerBlock, classes); ++c) {
      sum += term(c);
    }
    total += sum;
  }
  return total;
}

}  // namespace torchops::logits
