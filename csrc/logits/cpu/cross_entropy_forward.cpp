// One read of the logits from memory. A long row is taken in blocks that stay in the L1 cache: one
// pass finds a block's maximum, and the next sums its exponentials while fetching the block after.
#include <vector>

#include "logits/cpu/cross_entropy.h"

namespace torchops::logits {
namespace {

template <class T>
using Sums = RowSums<Native<T>, Math>;

// Returns a row's sums in every lane. They leave out its label's own share.
template <class Stored, class T = Compute<Stored>>
Sums<T> sum_row(const CrossEntropy& problem, const Loss<T, Math> loss, int64_t row) {
  using V = Native<T>;
  const int classes = problem.geometry.classes;
  const auto* const weight = static_cast<const T*>(problem.weight);
  const bool soft = problem.probabilities.data;
  alignas(V) T logits[kBlock];
  Sums<T> sums{broadcast<V>(kLowest<T>)};
  for (int first = 0; first < classes; first += kBlock) {
    const int count = std::min(classes - first, kBlock);
    const int64_t start = row * classes + first;
    const Stored* const input = problem.input.as<Stored>() + start;
    const V max =
        simd::fold_max(max_of_run<T>(0, count, sums.max, [&](auto place) TORCHOPS_LOOP_BODY {
          const V logit = loss.logit(place.load(input));
          simd::store(logits + place.index, logit);
          return logit;
        }));
    const auto logit_at = [&](auto place)
                              TORCHOPS_LOOP_BODY { return simd::load<V>(logits + place.index); };
    sums.raise_max(max);
    sums.exponentials += sum_of_run<T>(0, count, [&](auto place) TORCHOPS_LOOP_BODY {
      prefetch(input + place.index, 2 * kLookAhead<Stored>);
      return Math::exp(logit_at(place) - max);
    });
    if (!problem.has_dense_target()) continue;

    const T* const block_weight = weight ? weight + first : nullptr;
    Sums<T> block{max};
    for_each_vector<T>(0, count, [&](auto place) TORCHOPS_LOOP_BODY {
      const V class_weight = place.pad(weights_at(block_weight, place), 0);
      const V probability = soft ? load_any<T>(problem.probabilities, start, place) : V{};
      block.add_share(loss.share(class_weight, probability), logit_at(place));
      block.target_weight += class_weight * probability;
    });
    sums.shortfall += block.shortfall;
    sums.shares += block.shares;
    sums.target_weight += block.target_weight;
  }
  sums.exponentials = simd::fold_sum(sums.exponentials);
  if (!problem.has_dense_target()) return sums;
  return {sums.max, sums.exponentials, simd::fold_sum(sums.shortfall), simd::fold_sum(sums.shares),
          simd::fold_sum(sums.target_weight)};
}

template <class Stored, class T = Compute<Stored>>
Sums<T> sum_rows(const CrossEntropy& problem, const Loss<T, Math>& loss, Span group,
                 const GroupTargets<T>& targets) {
  Sums<T> sums{};
  Native<T> label_input{};
  for (int lane = 0; lane < group.count; ++lane) {
    if (!targets.counted[lane]) continue;
    const int64_t row = group.first + lane;
    const Sums<T> of_row = sum_row<Stored>(problem, loss, row);
    const auto here = simd::kLaneNumbers<Indices<T>> == lane;
    sums = {here ? of_row.max : sums.max, here ? of_row.exponentials : sums.exponentials,
            here ? of_row.shortfall : sums.shortfall, here ? of_row.shares : sums.shares,
            here ? of_row.target_weight : sums.target_weight};
    if (targets.label[lane] < 0) continue;
    const Stored* const input = problem.input.as<Stored>() + row * problem.geometry.classes;
    label_input[lane] = simd::load_one(input + targets.label[lane]);
  }
  if (problem.labels.data) sums.add_label(loss, targets.weight, loss.logit(label_input));
  return sums;
}

// The same for a transposed group, whose values become the logits.
template <class T>
Sums<T> sum_group(const CrossEntropy& problem, const Loss<T, Math> loss, Native<T>* values,
                  const Native<T>* probabilities, const GroupTargets<T>& targets) {
  using V = Native<T>;
  const int classes = problem.geometry.classes;
  V max = broadcast<V>(kLowest<T>);
  V label_logit{};
  Indices<T> classes_to_label = targets.label;
  for (int c = 0; c < classes; ++c) {
    const V logit = loss.logit(values[c]);
    values[c] = logit;
    max = larger(logit, max);
    label_logit = classes_to_label == 0 ? logit : label_logit;
    classes_to_label -= 1;
  }
  Sums<T> sums{max};
  sums.exponentials = sum_over_classes(
      classes, [&](int c) TORCHOPS_LOOP_BODY { return Math::exp(values[c] - max); });
  if (problem.has_dense_target()) {
    const auto* const weight = static_cast<const T*>(problem.weight);
    const auto share = [&](int c) TORCHOPS_LOOP_BODY {
      return loss.share(weight_of(weight, c), probabilities ? probabilities[c] : V{});
    };
    sums.shares = sum_over_classes(classes, share);
    sums.shortfall = sum_over_classes(
        classes, [&](int c) TORCHOPS_LOOP_BODY { return weigh(share(c), max - values[c]); });
    if (probabilities) {
      sums.target_weight = sum_over_classes(classes, [&](int c) TORCHOPS_LOOP_BODY {
        return probabilities[c] * weight_of(weight, c);
      });
    }
  }
  if (!probabilities) sums.add_label(loss, targets.weight, label_logit);
  return sums;
}

// Stores a group's statistics, and returns its losses.
template <class T>
Native<T> finish_group(const CrossEntropy& problem, const Loss<T, Math>& loss, Span group,
                       const Sums<T>& sums, Indices<T> counted) {
  using V = Native<T>;
  const V log_sum = Math::log(sums.exponentials);
  const auto save = [&](Statistic which, V value) TORCHOPS_LOOP_BODY {
    simd::store_first(statistics<T>(problem, which, group.first), counted ? value : V{},
                      group.count);
  };
  save(kMaximum, sums.max);
  save(kLogSum, log_sum);
  if (problem.has_dense_target()) {
    save(kPull, loss.pull(sums.shares, sums.target_weight, sums.max, log_sum));
  }
  return counted ? loss.row_loss(sums, log_sum) : V{};
}

// A row that does not count gets sums that merge to a loss of 0.
template <class T>
void store_shard_sums(const CrossEntropy& problem, Span group, const Sums<T>& sums,
                      Indices<T> counted) {
  using V = Native<T>;
  const V lines[kShardSums] = {sums.max, sums.exponentials, sums.shortfall, sums.shares,
                               sums.target_weight};
  for (int line = 0; line < kShardSums; ++line) {
    T* const target = static_cast<T*>(problem.statistics) + line * problem.geometry.rows();
    simd::store_first(target + group.first, counted ? lines[line] : broadcast<V>(line == 1),
                      group.count);
  }
}

template <class T>
void store_totals(const CrossEntropy& problem, Totals totals, Sink result) {
  *static_cast<T*>(problem.divisor) = problem.reduction == Reduction::kMean ? totals.divisor : 1;
  if (problem.reduction == Reduction::kNone) return;
  const T value = reduced(totals.loss, totals.divisor, problem.reduction);
  store_any<T>(result, 0, Part<T>{0, 1}, broadcast<Native<T>>(value));
}

template <class Stored, class T = Compute<Stored>>
Totals forward_span(const CrossEntropy& problem, const Loss<T, Math>& loss, Span span,
                    TransposedOperands<T>& operands, Sink row_losses) {
  using V = Native<T>;
  const SpanTargets<T> span_targets(problem, span);
  V total_loss{};
  V total_divisor{};
  for (int row = 0; row < span.count; row += kLanes<T>) {
    const Span group{span.first + row, std::min(span.count - row, kLanes<T>)};
    const GroupTargets<T> targets = span_targets.group(row);
    const Sums<T> sums = operands.input ? sum_group(problem, loss, operands.input->group(row),
                                                    operands.probabilities_of(row), targets)
                                        : sum_rows<Stored>(problem, loss, group, targets);
    if (problem.is_shard()) {
      store_shard_sums<T>(problem, group, sums, targets.counted);
      continue;
    }
    const V losses = finish_group(problem, loss, group, sums, targets.counted);
    total_loss += losses;
    total_divisor += targets.weight;
    if (problem.reduction == Reduction::kNone) {
      store_any<T>(row_losses, group.first, Part<T>{0, group.count}, losses);
    }
  }
  return {simd::fold_sum(total_loss)[0],
          problem.labels.data ? simd::fold_sum(total_divisor)[0] : span.count};
}

template <class Stored, class T = Compute<Stored>>
void forward(const CrossEntropy& problem, Sink result) {
  const auto loss = Loss<T, Math>(problem).on_device(problem);
  const Spans spans(problem.geometry, problem.input.dtype, /*least_vectors=*/4);
  std::vector<Totals> span_totals(spans.count());
  spans.in_parallel([&](int64_t begin, int64_t end) {
    TransposedOperands<T> operands(problem, spans);
    for (int64_t span = begin; span < end; ++span) {
      operands.load(problem, span);
      span_totals[span] = forward_span<Stored>(problem, loss, spans[span], operands, result);
    }
  });

  if (problem.is_shard()) return;
  Totals totals{};
  for (const Totals& part : span_totals) {
    totals.loss += part.loss;
    totals.divisor += part.divisor;
  }
  store_totals<T>(problem, totals, result);
}

template <class T>
void merge(const CrossEntropy& problem, const T* shards, int ranks, bool has_labels, Sink result) {
  using V = Native<T>;
  const Loss<T, Math> loss(problem);
  const int64_t rows = problem.geometry.rows();
  Totals totals{};
  for (int64_t first = 0; first < rows; first += kLanes<T>) {
    const Part<T> part{0, static_cast<int>(std::min<int64_t>(rows - first, kLanes<T>))};
    const Sums<T> sums = merged_sums<V, Math>(
        ranks, [&](int64_t line) { return part.load(shards + line * rows + first); });
    const Indices<T> present = simd::kLaneNumbers<Indices<T>> < part.count;
    const V losses = finish_group(problem, loss, {first, part.count}, sums, present);
    totals.loss += simd::fold_sum(losses)[0];
    totals.divisor += has_labels ? simd::fold_sum(sums.target_weight)[0] : part.count;
    if (problem.reduction == Reduction::kNone) store_any<T>(result, first, part, losses);
  }
  store_totals<T>(problem, totals, result);
}

}  // namespace

void cross_entropy(const CrossEntropy& problem, Sink loss) {
  visit_dtype(problem.input.dtype, [&]<class Stored>() { forward<Stored>(problem, loss); });
}

void merge_shards(const CrossEntropy& problem, const void* sums, int ranks, bool has_labels,
                  Sink loss) {
  visit_compute(loss.dtype, [&]<class T>() {
    merge(problem, static_cast<const T*>(sums), ranks, has_labels, loss);
  });
}

}  // namespace torchops::logits
