// What the two directions of cross-entropy share. Both take rows a group at a time, one row to a
// lane, for all that is done once a row.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>

#include "logits/cpu/transposed.h"

namespace torchops::logits {

template <class T>
using Indices = simd::Integers<Native<T>>;

template <class T>
struct GroupTargets {
  Indices<T> label;    // kIgnored for probabilities too.
  Indices<T> counted;  // True or false.
  Native<T> weight;    // Of the label.
};

template <class T>
T* statistics(const CrossEntropy& problem, Statistic which, int64_t row) {
  return static_cast<T*>(problem.statistics) + which * problem.geometry.rows() + row;
}

[[noreturn]] inline void throw_bad_label(int64_t label, int classes, int64_t ignored) {
  throw std::out_of_range("target " + std::to_string(label) + " is out of range: expected 0 to " +
                          std::to_string(classes - 1) + ", or ignore_index (" +
                          std::to_string(ignored) + ")");
}

// A span's targets, checked and narrowed in one pass.
template <class T>
class SpanTargets {
 public:
  SpanTargets(const CrossEntropy& problem, Span span) : problem_(problem), span_(span) {
    const int bytes = problem.labels.data ? problem.labels.bytes : 0;
    if (bytes == 8) read<int64_t>();
    if (bytes == 4) read<int32_t>();
    if (bytes == 2) read<int16_t>();
    if (bytes == 1) read<uint8_t>();
    simd::store(labels_ + span.count, broadcast<Indices<T>>(kIgnored));
  }

  // Of the group that starts at the span's `row`.
  TORCHOPS_INLINE GroupTargets<T> group(int row) const {
    using V = Native<T>;
    if (!problem_.labels.data) {
      const Indices<T> present = simd::kLaneNumbers<Indices<T>> < span_.count - row;
      return {broadcast<Indices<T>>(kIgnored), present, V{}};
    }
    const int64_t in_next_span = span_.first + span_.count + row;
    for (int byte = 0; byte < kLanes<T> * problem_.labels.bytes; byte += kCacheLine) {
      prefetch(static_cast<const char*>(problem_.labels.data),
               in_next_span * problem_.labels.bytes + byte);
    }
    const auto label = simd::load<Indices<T>>(labels_ + row);
    V weight = broadcast<V>(1);
    if (const auto* const weights = static_cast<const T*>(problem_.weight)) {
#pragma GCC unroll 16
      for (int lane = 0; lane < kLanes<T>; ++lane) {
        weight[lane] = weights[std::max<Index>(labels_[row + lane], 0)];
      }
    }
    return {label, label != kIgnored, label >= 0 ? weight : V{}};
  }

 private:
  using Index = simd::Element<Indices<T>>;

  // Without an early exit, so that the compiler vectorises it.
  template <class Label>
  void read() {
    const Label* const given = static_cast<const Label*>(problem_.labels.data) + span_.first;
    const int64_t ignored = problem_.labels.ignored;
    const uint64_t classes = problem_.geometry.classes;
    const int64_t elsewhere = problem_.is_shard() ? kElsewhere : ignored;
    const auto is_bad = [&](int64_t label) {
      return (label != ignored) & (label != elsewhere) & (uint64_t(label) >= classes);
    };
    const int count = span_.count;
    int64_t bad = 0;
    for (int row = 0; row < count; ++row) {
      const int64_t label = given[row];
      bad += is_bad(label);
      labels_[row] = label == ignored ? kIgnored : label;
    }
    if (bad) throw_bad_label(*std::find_if(given, given + count, is_bad), classes, ignored);
  }

  const CrossEntropy& problem_;
  Span span_;
  Index labels_[kMaxSpanRows + kLanes<T>];
};

// The class weights at a place along a row, or of one class.
template <class T, class Place>
TORCHOPS_INLINE Native<T> weights_at(const T* weight, Place place) {
  return weight ? place.load(weight) : broadcast<Native<T>>(1);
}

template <class T>
TORCHOPS_INLINE T weight_of(const T* weight, int index) {
  return weight ? weight[index] : 1;
}

// One thread's transposed spans: none along rows, and the second only for probabilities.
template <class T>
struct TransposedOperands {
  std::optional<TransposedSpan<T>> input;
  std::optional<TransposedSpan<T>> probabilities;

  TransposedOperands(const CrossEntropy& problem, const Spans& spans) {
    if (spans.along_rows()) return;
    input.emplace(spans);
    if (problem.probabilities.data) probabilities.emplace(spans);
  }

  void load(const CrossEntropy& problem, int64_t span_index) {
    if (input) input->load(problem.input, span_index);
    if (probabilities) probabilities->load(problem.probabilities, span_index);
  }

  Native<T>* probabilities_of(int row) {
    return probabilities ? probabilities->group(row) : nullptr;
  }
};

}  // namespace torchops::logits
