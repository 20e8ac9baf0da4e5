// One read of the logits and one write of their gradient. A thread writes only what it has read
// itself, so the two may be the same array.
#include "logits/cuda/cross_entropy.h"

namespace torchops::logits {
namespace {

template <class T>
__device__ __forceinline__ T load_number(Source source, int64_t index) {
  if (source.dtype == DType::kFloat16) {
    return cuda::widen(source.as<Float16>()[index]);
  }
  if (source.dtype == DType::kBFloat16) {
    return cuda::widen(source.as<BFloat16>()[index]);
  }
  return source.as<T>()[index];
}

template <class T>
__device__ __forceinline__ RowSlope<T> row_slope(const CrossEntropy& problem,
                                                 const Loss<T, Math>& loss, Source upstream,
                                                 int64_t row, int label) {
  const T max = statistic<T>(problem, kMaximum, row);
  const T log_sum = statistic<T>(problem, kLogSum, row);
  const T given = load_number<T>(upstream, problem.reduction == Reduction::kNone ? row : 0);
  const T factor = reduced(given, *static_cast<const T*>(problem.divisor), problem.reduction);
  const T weight = label < 0 ? 0 : class_weight<T>(problem, label);
  const T pull = problem.saves_pull() ? statistic<T>(problem, kPull, row)
                                      : loss.pull(weight, weight, max, log_sum);
  return loss.row_slope(factor, max, log_sum, pull, weight);
}

template <class Walk, class Stored, class Probability, class T = Compute<Stored>>
__global__ void __launch_bounds__(max_threads(sizeof(Stored), kIsPresent<Probability>), 1)
    cross_entropy_backward_kernel(const __grid_constant__ Plan plan,
                                  const __grid_constant__ CrossEntropy problem,
                                  const Loss<T, Math> of_host, Source upstream, Stored* grad_input,
                                  Probability* grad_probabilities) {
  constexpr bool kSoft = kIsPresent<Probability>;
  const bool dense = kSoft || problem.has_dense_target();
  const Loss<T, Math> loss = of_host.on_device(problem);
  Walk walk(plan);
  const Stored* const input = walk.read(problem.input.as<Stored>());
  const Probability* const target = walk.read(problem.probabilities.as<Probability>());
  Stored* const input_out = walk.write(grad_input, input);
  Probability* const target_out = walk.write(grad_probabilities, target);
  const int label = !kSoft && walk.has_row() ? problem.label_or_ignored(walk.row()) : kIgnored;
  const auto slope =
      walk.has_row() ? row_slope(problem, loss, upstream, walk.row(), label) : RowSlope<T>{};
  walk.wait();

  if (!kSoft && label == kIgnored) {
    walk.store_zeros(input_out);
    walk.skip_row();
  }
  walk.each(input, target, [&](int first, auto logits, auto probabilities) {
    to_logits(logits, loss);
    auto gradient = logits;
    update(gradient, [&](T logit, int i) {
      const T pulled = Math::exp(logit - slope.max) * slope.per_exponential;
      return !kSoft && i == label - first ? pulled - slope.at_label : pulled;
    });
    if (dense) {
      update(gradient, [&](T value, int i) {
        const T weight = class_weight<T>(problem, first + i);
        return value - slope.per_share * loss.share(weight, T(probability_at(probabilities, i)));
      });
    }
    if (loss.is_capped()) {
      update(gradient, [&](T value, int i) { return value * loss.cap_slope(logits.at[i]); });
    }
    walk.store(input_out, first, gradient);

    if constexpr (kSoft) {
      if (!grad_probabilities) return;
      update(logits, [&](T logit, int i) {
        return loss.probability_gradient(slope, class_weight<T>(problem, first + i), logit);
      });
      walk.store(target_out, first, logits);
    }
  });
  walk.flush(grad_input, input_out);
  if constexpr (kSoft) {
    if (grad_probabilities) walk.flush(grad_probabilities, target_out);
  }
}

}  // namespace

void cross_entropy_backward(const CrossEntropy& problem, Source upstream, Sink grad_input,
                            Sink grad_probabilities) {
  visit_cross_entropy(problem, [&]<class Stored, class Probability>(const Plan& plan) {
    launch_walk<Stored>(
        plan,
        []<class Walk>(Walk*) { return cross_entropy_backward_kernel<Walk, Stored, Probability>; },
        problem, Loss<Compute<Stored>, Math>(problem), upstream, grad_input.as<Stored>(),
        grad_probabilities.as<Probability>());
  });
}

}  // namespace torchops::logits
