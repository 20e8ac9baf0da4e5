// One read of the logits and one write of their gradient. Each number is read before it is written,
// so the two may be the same array.
#include "logits/cpu/cross_entropy.h"

namespace torchops::logits {
namespace {

template <class T>
using Slope = RowSlope<Native<T>>;

template <class T>
Slope<T> group_slope(const CrossEntropy& problem, const Loss<T, Math>& loss, Source upstream,
                     Span group, const GroupTargets<T>& targets) {
  using V = Native<T>;
  const Part<T> rows{0, group.count};
  V factor;
  if (problem.reduction == Reduction::kNone) {
    factor = load_any<T>(upstream, group.first, rows);
  } else {
    const T given = load_any<T>(upstream, 0, Part<T>{0, 1})[0];
    factor =
        broadcast<V>(reduced(given, *static_cast<const T*>(problem.divisor), problem.reduction));
  }
  const V max = rows.load(statistics<T>(problem, kMaximum, group.first));
  const V log_sum = rows.load(statistics<T>(problem, kLogSum, group.first));
  const V pull = problem.saves_pull() ? rows.load(statistics<T>(problem, kPull, group.first))
                                      : loss.pull(targets.weight, targets.weight, max, log_sum);
  return loss.row_slope(factor, max, log_sum, pull, targets.weight);
}

template <class T>
Slope<T> slope_of_lane(const Slope<T>& slope, int lane) {
  const auto spread = [lane](Native<T> values) { return broadcast<Native<T>>(values[lane]); };
  return {spread(slope.upstream),        spread(slope.max),       spread(slope.log_sum),
          spread(slope.per_exponential), spread(slope.per_share), spread(slope.at_label)};
}

// Without kGeneral: for labels, with neither smoothing nor a cap.
template <bool kGeneral, class Stored, class T = Compute<Stored>>
void backward_row(const CrossEntropy& problem, const Loss<T, Math> loss, const Slope<T> slope,
                  int64_t row, int label, bool streams, Sink grad_input, Sink grad_probabilities) {
  using V = Native<T>;
  const int classes = problem.geometry.classes;
  const int64_t start = row * classes;
  const Stored* const input = problem.input.as<Stored>() + start;
  Stored* const output = grad_input.as<Stored>() + start;
  const Source probabilities = problem.probabilities;
  const auto* const weight = static_cast<const T*>(problem.weight);
  const bool dense = problem.has_dense_target();
  write_run(output, classes, streams, [&](auto place) TORCHOPS_LOOP_BODY {
    prefetch(input + place.index, kLookAhead<Stored>);
    const V logit = kGeneral ? loss.logit(place.load(input)) : loss.scaled(place.load(input));
    V gradient = Math::exp(logit - slope.max) * slope.per_exponential;
    if (const int lane = label - place.index; static_cast<unsigned>(lane) < kLanes<T>)
        [[unlikely]] {
      gradient -= simd::kLaneNumbers<V> == T(lane) ? slope.at_label : V{};
    }
    if (kGeneral && dense) {
      const V class_weight = weights_at(weight, place);
      const V probability = probabilities.data ? load_any<T>(probabilities, start, place) : V{};
      gradient -= slope.per_share * loss.share(class_weight, probability);
      if (grad_probabilities.data) {
        store_any<T>(grad_probabilities, start, place,
                     loss.probability_gradient(slope, class_weight, logit));
      }
    }
    if (kGeneral && loss.is_capped()) gradient *= loss.cap_slope(logit);
    place.write(output, gradient);
  });
}

template <class Stored, class T = Compute<Stored>>
void backward_rows(const CrossEntropy& problem, const Loss<T, Math>& loss, const Slope<T>& slope,
                   Span group, const GroupTargets<T>& targets, bool streams, Sink grad_input,
                   Sink grad_probabilities) {
  const int classes = problem.geometry.classes;
  const bool general = problem.has_dense_target() || loss.is_capped();
  for (int lane = 0; lane < group.count; ++lane) {
    const int64_t row = group.first + lane;
    if (!targets.counted[lane]) {
      std::fill_n(grad_input.as<Stored>() + row * classes, classes, Stored{});
      continue;
    }
    (general ? backward_row<true, Stored>
             : backward_row<false, Stored>)(problem, loss, slope_of_lane<T>(slope, lane), row,
                                            targets.label[lane], streams, grad_input,
                                            grad_probabilities);
  }
}

// Replaces the values and the probabilities of a transposed group by their gradients.
template <class T>
void backward_group(const CrossEntropy& problem, const Loss<T, Math> loss, const Slope<T> slope,
                    const GroupTargets<T>& targets, Native<T>* values, Native<T>* probabilities) {
  using V = Native<T>;
  const int classes = problem.geometry.classes;
  const auto* const weight = static_cast<const T*>(problem.weight);
  const bool dense = problem.has_dense_target();
  const Indices<T> counted = targets.counted;
  Indices<T> classes_to_label = targets.label;
  for (int c = 0; c < classes; ++c) {
    const V logit = loss.logit(values[c]);
    V gradient = Math::exp(logit - slope.max) * slope.per_exponential;
    gradient = classes_to_label == 0 ? gradient - slope.at_label : gradient;
    classes_to_label -= 1;
    if (dense) {
      const V class_weight = broadcast<V>(weight_of(weight, c));
      gradient -=
          slope.per_share * loss.share(class_weight, probabilities ? probabilities[c] : V{});
      if (probabilities) probabilities[c] = loss.probability_gradient(slope, class_weight, logit);
    }
    if (loss.is_capped()) gradient *= loss.cap_slope(logit);
    values[c] = counted ? gradient : V{};
  }
}

template <class Stored, class T = Compute<Stored>>
void backward(const CrossEntropy& problem, Source upstream, Sink grad_input,
              Sink grad_probabilities) {
  const auto loss = Loss<T, Math>(problem).on_device(problem);
  const Spans spans(problem.geometry, problem.input.dtype, /*least_vectors=*/4);
  // Writing over what was just read finds its lines in the cache already.
  const bool streams = spans.streams() && grad_input.data != problem.input.data;
  spans.in_parallel([&](int64_t begin, int64_t end) {
    TransposedOperands<T> operands(problem, spans);
    for (int64_t index = begin; index < end; ++index) {
      const Span span = spans[index];
      const SpanTargets<T> span_targets(problem, span);
      operands.load(problem, index);
      for (int row = 0; row < span.count; row += kLanes<T>) {
        const Span group{span.first + row, std::min(span.count - row, kLanes<T>)};
        const GroupTargets<T> targets = span_targets.group(row);
        const Slope<T> slope = group_slope(problem, loss, upstream, group, targets);
        if (operands.input) {
          backward_group(problem, loss, slope, targets, operands.input->group(row),
                         operands.probabilities_of(row));
        } else {
          backward_rows<Stored>(problem, loss, slope, group, targets, streams, grad_input,
                                grad_probabilities);
        }
      }
      if (!operands.input) continue;
      operands.input->store(grad_input, index);
      if (grad_probabilities.data) operands.probabilities->store(grad_probabilities, index);
    }
  });
}

}  // namespace

void cross_entropy_backward(const CrossEntropy& problem, Source upstream, Sink grad_input,
                            Sink grad_probabilities) {
  visit_dtype(problem.input.dtype, [&]<class Stored>() {
    backward<Stored>(problem, upstream, grad_input, grad_probabilities);
  });
}

}  // namespace torchops::logits
