// A team visits its row once for the sums, and again for what needs them. A thread writes only what
// it has read itself, so the gradient can replace the logits.
#undef NDEBUG  // A label out of range must stop the kernel in a release build too.
#include <cassert>

#include "logits/cuda/walks.h"
#include "logits/distributions.h"

namespace torchops::logits {
namespace {

template <class Stored, class T = Compute<Stored>>
__global__ void __launch_bounds__(kLargestTeam, 1)
    token_scores_kernel(const __grid_constant__ Plan plan,
                        const __grid_constant__ TokenScores problem,
                        const ScaleAndCap<T, Math> map) {
  const PackedWalk<Stored> walk(plan);
  const int64_t rows = problem.geometry.rows();
  const Stored* const input = walk.read(problem.input.as<Stored>());
  const int64_t given = walk.has_row() ? problem.labels[walk.row()] : problem.labels.ignored;
  const bool counted = given != problem.labels.ignored;
  const bool target_is_a_class_index = given >= 0 && given < problem.geometry.classes;
  if (counted && walk.leads_row()) assert(target_is_a_class_index);
  const int label = counted && target_is_a_class_index ? static_cast<int>(given) : kIgnored;

  constexpr int kNoClass = INT32_MAX;
  EntropySums<T, Math> sums{kLowest<T>};
  int argmax = kNoClass;
  T label_logit = 0;
  walk.each(input, kAbsent, [&](int first, auto logits, Absent) {
    to_logits(logits, map);
    T max = sums.max;
    for_each(logits, [&](T logit, int i) {
      // A thread meets the row's first few classes last.
      if (logit > max || (logit == max && first + i < argmax)) {
        max = logit;
        argmax = first + i;
      }
      if (first + i == label) label_logit = logit;
    });
    sums.raise_max(max);
    for_each(logits, [&](T logit, int) { sums.add(logit); });
  });
  const T max = walk.reduce(sums.max, Max{});
  argmax = walk.reduce(sums.max == max ? argmax : kNoClass, Min{});
  sums.raise_max(max);
  const T exponentials = walk.reduce(sums.exponentials, Sum{});
  const Normaliser<T> normaliser{max, Math::log(exponentials)};
  const T entropy = normaliser.log_sum + walk.reduce(sums.depth, Sum{}) / exponentials;
  label_logit = walk.reduce(label_logit, Sum{});
  if (walk.leads_row()) {
    T* const scores = static_cast<T*>(problem.scores) + walk.row();
    scores[kLogProb * rows] = counted ? normaliser(label_logit) : 0;
    scores[kEntropy * rows] = entropy;
    scores[kLogSumExp * rows] = max + normaliser.log_sum;
    problem.argmax[walk.row()] = argmax == kNoClass ? 0 : argmax;
  }
  if (!problem.upstream || !walk.has_row()) return;

  const auto upstream = [&](Score score) {
    return static_cast<const T*>(problem.upstream)[score * rows + walk.row()] * map.scale();
  };
  const ScoreSlope<T, Math> slope(normaliser, entropy, counted ? upstream(kLogProb) : 0,
                                  upstream(kEntropy), upstream(kLogSumExp));
  Stored* const output = walk.write(problem.input.as<Stored>(), input);
  walk.each(input, kAbsent, [&](int first, auto values, Absent) {
    to_logits(values, map);
    update(values, [&](T logit, int i) {
      const T gradient = slope(logit) + (first + i == label ? slope.of_log_prob : 0);
      return map.is_capped() ? gradient * map.cap_slope(logit) : gradient;
    });
    walk.store(output, first, values);
  });
}

template <class Stored, class Teacher, class T = Compute<Stored>>
__global__ void __launch_bounds__(kLargestTeam, 1)
    kl_div_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Divergence problem,
                  const ScaleAndCap<T, Math> map) {
  const PackedWalk<Stored> walk(plan);
  const Stored* const input = walk.read(problem.input.as<Stored>());
  const Teacher* const teacher = walk.read(problem.teacher.as<Teacher>());
  RowSums<T, Math> own_sums{kLowest<T>};
  RowSums<T, Math> teacher_sums{kLowest<T>};
  walk.each(input, teacher, [&](int, auto own, auto taught) {
    update(own, [&](T value, int) { return map.scaled(value); });
    update(taught, [&](T value, int) { return map.scaled(value); });
    add_logits(own_sums, own);
    add_logits(teacher_sums, taught);
  });
  merge_logits(own_sums, walk);
  merge_logits(teacher_sums, walk);
  const Normaliser<T> log_p{own_sums.max, Math::log(own_sums.exponentials)};
  const Normaliser<T> log_q{teacher_sums.max, Math::log(teacher_sums.exponentials)};

  const auto* const upstream = static_cast<const T*>(problem.upstream);
  const T factor = upstream && walk.has_row() ? upstream[walk.row()] * map.scale() : 0;
  Stored* const output = walk.write(problem.input.as<Stored>(), input);
  T sum = 0;
  walk.each(input, teacher, [&](int first, auto values, auto taught) {
    update(values, [&](T own, int i) {
      const DivergenceTerm<T, Math> term(log_p(map.scaled(own)), log_q(map.scaled(taught.at[i])));
      sum += term.value;
      return term.slope * factor;
    });
    if (upstream) walk.store(output, first, values);
  });
  sum = walk.reduce(sum, Sum{});
  if (walk.leads_row()) static_cast<T*>(problem.losses)[walk.row()] = sum;
}

template <class Stored, class Kernel, class Problem>
void launch_on_rows(Kernel kernel, const Problem& problem, double scale, double cap) {
  constexpr int kBytes = sizeof(Stored);
  const Plan plan = make_packed_plan(problem.geometry, {kBytes, kBytes, kBytes, false});
  cuda::launch(kernel, {plan.blocks, plan.threads()}, plan, problem,
               ScaleAndCap<Compute<Stored>, Math>(scale, cap));
}

}  // namespace

void token_scores(const TokenScores& problem) {
  visit_dtype(problem.input.dtype, [&]<class Stored>() {
    launch_on_rows<Stored>(token_scores_kernel<Stored>, problem, problem.logit_scale,
                           problem.softcap);
  });
}

void kl_div(const Divergence& problem) {
  visit_dtype_pair(problem.input.dtype, problem.teacher.dtype, [&]<class Stored, class Teacher>() {
    launch_on_rows<Stored>(kl_div_kernel<Stored, Teacher>, problem, 1 / problem.temperature, 0);
  });
}

}  // namespace torchops::logits
