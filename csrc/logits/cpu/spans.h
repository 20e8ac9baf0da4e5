// How rows are shared among threads, and which way vectors lie in them.
#pragma once

#include "common/runtime.h"
#include "logits/cpu/runs.h"

namespace torchops::logits {

constexpr int kMaxSpanRows = 1024;
// Planes are only read fast in runs of several cache lines, even if a span then goes to L2.
constexpr int kLeastPlanarRows = 128;
// About what it costs to wake the other threads.
constexpr int64_t kLeastParallelElements = 16384;

// Consecutive rows.
struct Span {
  int64_t first;
  int count;
};

// Cuts the rows into spans that depend on the geometry alone, so that results do not depend on the
// number of threads.
class Spans {
 public:
  // Contiguous rows of fewer than `least_vectors` vectors are transposed, as the kernel's
  // work for each row would cost more than transposing it.
  Spans(const Geometry& geometry, DType dtype, int least_vectors,
        int least_planar_rows = kLeastPlanarRows);

  // Whether a vector holds classes of one row. If not, it holds one class of several rows.
  bool along_rows() const { return along_rows_; }
  // Whether a span lies within one outer index, so that each class of it is a contiguous run.
  bool in_planes() const { return spans_per_slab_ > 0; }
  // Whether a result is too large to be found in a cache by whoever reads it next.
  bool streams() const { return streams_; }
  int max_rows() const { return max_rows_; }
  int64_t count() const { return count_; }
  const Geometry& geometry() const { return geometry_; }
  Span operator[](int64_t index) const;

  // Calls `share(begin, end)` on each thread, with the indices of its spans.
  void in_parallel(const std::function<void(int64_t, int64_t)>& share) const;
  // The same along rows, as `share(offset of the first row, rows)`.
  void rows_in_parallel(const std::function<void(int64_t, int64_t)>& share) const;

 private:
  Geometry geometry_;
  bool along_rows_;
  bool streams_;
  int max_rows_;
  int64_t spans_per_slab_ = 0;
  int64_t count_;
};

}  // namespace torchops::logits
