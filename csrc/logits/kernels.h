// Softmax and cross-entropy. cpu/ and cuda/ each define the functions declared here.
#pragma once

#include "common/dtype.h"
#include "common/portable.h"

namespace torchops::logits {

// A dense (outer, classes, inner) array. A row is the classes at one place: rows are contiguous
// where inner is 1, and interleaved otherwise. Arrays with one number a row are (outer, inner).
struct Geometry {
  int64_t outer;
  int classes;
  int64_t inner;
  int64_t gap = 0;  // Unused elements after each contiguous row; only if `kSkipsRowGaps`.

  TORCHOPS_INLINE int64_t rows() const { return outer * inner; }
  TORCHOPS_INLINE int64_t elements() const { return rows() * classes; }
  // The offset of a row's first class.
  TORCHOPS_INLINE int64_t start(int64_t row) const {
    return inner == 1 ? row * classes : row / inner * inner * classes + row % inner;
  }
};

// Leaves room to step past the last class in 32 bits.
constexpr int64_t kMaxClasses = (int64_t{1} << 31) - (1 << 20);

// Every array of a whole geometry starts at a multiple of this many bytes.
extern const int kAlignment;

// Whether cross-entropy can use rows with gaps where they lie. Matrix products on a GPU are only
// fast into rows that are padded to an aligned length.
extern const bool kSkipsRowGaps;

// Whether interleaved rows are so few and so long that a transposed copy pays for itself.
bool needs_contiguous_rows(const Geometry& geometry);

// Numbers of any float type.
struct Source {
  const void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <class Stored>
  TORCHOPS_INLINE const Stored* as() const {
    return static_cast<const Stored*>(data);
  }
};

struct Sink {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  template <class Stored>
  TORCHOPS_INLINE Stored* as() const {
    return static_cast<Stored*>(data);
  }
};

// Calls `body.operator()<Stored, Other>()`: Other is Stored, or its compute type if `other`
// differs.
template <class Body>
void visit_dtype_pair(DType dtype, DType other, Body body) {
  visit_dtype(dtype, [&]<class Stored>() {
    if (other == dtype) {
      body.template operator()<Stored, Stored>();
    } else {
      body.template operator()<Stored, Compute<Stored>>();
    }
  });
}

// The output has the input's type, or the type that it computes in.
void softmax(const Geometry& geometry, bool log, Source input, Sink output);

// All three arrays have one type.
void softmax_backward(const Geometry& geometry, bool log, Source output, Source upstream,
                      Sink gradient);

// One class index a row.
struct Labels {
  const void* data = nullptr;
  int bytes = 8;  // Of one index. Single bytes are unsigned.
  int64_t ignored = 0;

  TORCHOPS_INLINE int64_t operator[](int64_t row) const {
    if (bytes == 8) return static_cast<const int64_t*>(data)[row];
    if (bytes == 1) return static_cast<const uint8_t*>(data)[row];
    if (bytes == 4) return static_cast<const int32_t*>(data)[row];
    return static_cast<const int16_t*>(data)[row];
  }
};

constexpr int kIgnored = -1;
constexpr int kElsewhere = -2;  // In a shard: a label that counts, and is another rank's class.

enum class Reduction { kNone, kMean, kSum };

struct CrossEntropy {
  Geometry geometry;
  Source input;
  Labels labels;         // Either these,
  Source probabilities;  // or these, of the input's type or the type that it computes in.
  const void* weight;    // (classes) in the compute type, or null.
  Reduction reduction;
  double label_smoothing;
  double z_loss;
  double softcap;  // 0 for none.
  double logit_scale;

  // What forward leaves for backward, in the compute type.
  void* statistics;  // (2 or 3, rows): a line for each Statistic
  void* divisor;     // One number: what a mean divides by.

  // Only if the rows are one rank's shard of longer ones: the length of those. It stays on the
  // device, so that the host need not wait to learn it.
  const int64_t* all_classes = nullptr;

  TORCHOPS_INLINE bool is_shard() const { return all_classes; }

  // Whether classes other than a row's label have a share in its target.
  TORCHOPS_INLINE bool has_dense_target() const { return !labels.data || label_smoothing != 0; }

  TORCHOPS_INLINE bool saves_pull() const { return has_dense_target() || is_shard(); }

  TORCHOPS_INLINE bool is_class(int64_t label) const {
    return (label >= 0 && label < geometry.classes) || (is_shard() && label == kElsewhere);
  }

  TORCHOPS_INLINE int label_or_ignored(int64_t row) const {
    const int64_t label = labels[row];
    return label != labels.ignored && is_class(label) ? static_cast<int>(label) : kIgnored;
  }
};

// A row's maximum and log-sum stay apart, as their sum would round away a small loss on large
// logits. A dense target adds its `pull` (loss.h), which would take a second pass to recompute.
enum Statistic { kMaximum, kLogSum, kPull };

// A shard's forward gives no loss. Its `statistics` are a line for each number of `RowSums`.
constexpr int kShardSums = 5;

// `loss` is one number, or one a row. A label out of range throws std::out_of_range on the CPU and
// fails a device-side assertion on CUDA.
void cross_entropy(const CrossEntropy& problem, Sink loss);

// Finishes the loss from all the shards' sums, (ranks, kShardSums, rows). Of `problem`, which is no
// shard, it reads the options and the number of rows, and fills the statistics and the divisor.
void merge_shards(const CrossEntropy& problem, const void* sums, int ranks, bool has_labels,
                  Sink loss);

// `upstream` is shaped like the loss. The gradients have the types of what they belong to;
// `grad_input` may be the input itself, and `grad_probabilities` may be null.
void cross_entropy_backward(const CrossEntropy& problem, Source upstream, Sink grad_input,
                            Sink grad_probabilities);

}  // namespace torchops::logits
