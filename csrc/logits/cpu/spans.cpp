#include "logits/cpu/spans.h"

namespace torchops::logits {
namespace {

// Transposed spans stay in the L1 cache; one that is not in planes shares it with its flat copy.
constexpr int kPlanarSpanBytes = 12 << 10;
constexpr int kFlatSpanBytes = 6 << 10;
constexpr int kMostPlanarSpanBytes = 512 << 10;
constexpr int64_t kLeastStreamedBytes = 32 << 20;
// A shorter row that ends inside a cache line has too few whole ones to be worth streaming.
constexpr int kLeastStreamedRowBytes = 512;

}  // namespace

const int kAlignment = 1;
const bool kSkipsRowGaps = false;

bool needs_contiguous_rows(const Geometry& geometry) {
  // A transposed span would have empty lanes, be filled a number at a time, and outgrow the caches.
  return geometry.inner > 1 && geometry.inner < 16 && geometry.classes >= 4096;
}

Spans::Spans(const Geometry& geometry, DType dtype, int least_vectors, int least_planar_rows)
    : geometry_(geometry) {
  const bool is_double = dtype == DType::kFloat64;
  const int lanes = is_double ? kLanes<double> : kLanes<float>;
  const int stored_bytes = is_double ? 8 : dtype == DType::kFloat32 ? 4 : 2;
  const int64_t row_bytes = int64_t{geometry.classes} * (is_double ? 8 : 4);
  along_rows_ = geometry.inner == 1 && geometry.classes >= least_vectors * lanes;
  streams_ = geometry.elements() * stored_bytes >= kLeastStreamedBytes;

  const auto rows_within = [&](int64_t bytes, int step) {
    return std::clamp<int64_t>(bytes / row_bytes / step * step, step, kMaxSpanRows);
  };
  if (along_rows_) {
    const int64_t stored_row = int64_t{geometry.classes} * stored_bytes;
    streams_ &= stored_row >= kLeastStreamedRowBytes || stored_row % kCacheLine == 0;
    max_rows_ = std::clamp<int64_t>(kLeastParallelElements / geometry.classes, 1, lanes);
  } else if (geometry.inner < lanes) {
    const int64_t rows = rows_within(kFlatSpanBytes, lanes);
    max_rows_ = rows / geometry.inner * geometry.inner;
  } else {
    // Whole cache lines of any type.
    constexpr int kStep = kCacheLine / 2;
    const int64_t bytes =
        std::clamp<int64_t>(least_planar_rows * row_bytes, kPlanarSpanBytes, kMostPlanarSpanBytes);
    max_rows_ = std::min(rows_within(bytes, kStep), geometry.inner);
    spans_per_slab_ = ceil_div(geometry.inner, max_rows_);
  }
  count_ = in_planes() ? geometry.outer * spans_per_slab_ : ceil_div(geometry.rows(), max_rows_);
}

Span Spans::operator[](int64_t index) const {
  const int64_t slab = in_planes() ? index / spans_per_slab_ : 0;
  const int64_t place = (index - slab * spans_per_slab_) * max_rows_;
  const int64_t left = (in_planes() ? geometry_.inner : geometry_.rows()) - place;
  return {slab * geometry_.inner + place, static_cast<int>(std::min<int64_t>(left, max_rows_))};
}

void Spans::in_parallel(const std::function<void(int64_t, int64_t)>& share) const {
  const int64_t grain = kLeastParallelElements / (int64_t{max_rows_} * geometry_.classes);
  parallel_for(count_, std::max<int64_t>(grain, 1), [&](int64_t begin, int64_t end) {
    share(begin, end);
    if (streams_) simd::finish_streaming();
  });
}

void Spans::rows_in_parallel(const std::function<void(int64_t, int64_t)>& share) const {
  in_parallel([&](int64_t begin, int64_t end) {
    const int64_t first = begin * max_rows_;
    share(first * geometry_.classes, std::min(end * max_rows_, geometry_.rows()) - first);
  });
}

}  // namespace torchops::logits
