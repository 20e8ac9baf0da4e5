// A thread takes whole rows. Each is read from memory once, and visited again in the L2 cache.
#include "logits/distributions.h"

#include "logits/cpu/cross_entropy.h"

namespace torchops::logits {
namespace {

template <class Row>
void for_each_row(const Geometry& geometry, Row take_row) {
  const int64_t grain = std::max<int64_t>(kLeastParallelElements / geometry.classes, 1);
  parallel_for(geometry.rows(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      take_row(row);
    }
  });
}

// Returns the sums in every lane. Blocks stay in the L1 cache between their two passes.
template <class Stored, class T = Compute<Stored>>
EntropySums<Native<T>, Math> sum_row(const Stored* input, int classes,
                                     const ScaleAndCap<T, Math> map, int64_t& argmax) {
  using V = Native<T>;
  alignas(V) T logits[kBlock];
  EntropySums<V, Math> sums{broadcast<V>(kLowest<T>)};
  argmax = 0;
  for (int first = 0; first < classes; first += kBlock) {
    const int count = std::min(classes - first, kBlock);
    const V max =
        simd::fold_max(max_of_run<T>(0, count, sums.max, [&](auto place) TORCHOPS_LOOP_BODY {
          const V logit = map.logit(place.load(input + first));
          simd::store(logits + place.index, place.pad(logit, -std::numeric_limits<T>::infinity()));
          return logit;
        }));
    if (max[0] > sums.max[0]) argmax = first + (std::find(logits, logits + count, max[0]) - logits);
    sums.raise_max(max);
    EntropySums<V, Math> block{max};
    for (int index = 0; index < count; index += kLanes<T>) {
      prefetch(input + first + index, 2 * kLookAhead<Stored>);
      block.add(simd::load<V>(logits + index));
    }
    sums.exponentials += block.exponentials;
    sums.depth += block.depth;
  }
  return {sums.max, simd::fold_sum(sums.exponentials), simd::fold_sum(sums.depth)};
}

template <class Stored, class T = Compute<Stored>>
void score_row(const TokenScores& problem, const ScaleAndCap<T, Math> map, int64_t row) {
  using V = Native<T>;
  const int classes = problem.geometry.classes;
  const int64_t rows = problem.geometry.rows();
  Stored* const input = problem.input.as<Stored>() + row * classes;
  const int64_t label = problem.labels[row];
  const bool counted = label != problem.labels.ignored;
  if (counted && (label < 0 || label >= classes)) {
    throw_bad_label(label, classes, problem.labels.ignored);
  }

  const auto sums = sum_row(input, classes, map, problem.argmax[row]);
  const Normaliser<V> normaliser{sums.max, Math::log(sums.exponentials)};
  const V entropy = normaliser.log_sum + sums.depth / sums.exponentials;
  T* const scores = static_cast<T*>(problem.scores) + row;
  scores[kLogProb * rows] =
      counted ? normaliser(map.logit(broadcast<V>(simd::load_one(input + label))))[0] : 0;
  scores[kEntropy * rows] = entropy[0];
  scores[kLogSumExp * rows] = normaliser.max[0] + normaliser.log_sum[0];
  if (!problem.upstream) return;

  const auto upstream = [&](Score score) {
    return broadcast<V>(static_cast<const T*>(problem.upstream)[score * rows + row] * map.scale());
  };
  const ScoreSlope<V, Math> slope(normaliser, entropy, counted ? upstream(kLogProb) : V{},
                                  upstream(kEntropy), upstream(kLogSumExp));
  for_each_vector<T>(0, classes, [&](auto place) TORCHOPS_LOOP_BODY {
    const V logit = map.logit(place.load(input));
    V gradient = slope(logit);
    if (const uint64_t lane = uint64_t(label) - place.index; lane < kLanes<T>) [[unlikely]] {
      gradient += simd::kLaneNumbers<V> == T(lane) ? slope.of_log_prob : V{};
    }
    place.store(input, map.is_capped() ? gradient * map.cap_slope(logit) : gradient);
  });
}

template <class Stored, class T>
Normaliser<Native<T>> normaliser_of(const Stored* input, int classes,
                                    const ScaleAndCap<T, Math> map) {
  using V = Native<T>;
  const auto logit = [&](auto place) TORCHOPS_LOOP_BODY { return map.scaled(place.load(input)); };
  const V max = simd::fold_max(max_of_run<T>(0, classes, broadcast<V>(kLowest<T>), logit));
  const V sum = sum_of_run<T>(
      0, classes, [&](auto place) TORCHOPS_LOOP_BODY { return Math::exp(logit(place) - max); });
  return {max, Math::log(simd::fold_sum(sum))};
}

template <class Stored, class Teacher, class T = Compute<Stored>>
void diverge_row(const Divergence& problem, const ScaleAndCap<T, Math> map, int64_t row) {
  using V = Native<T>;
  const int classes = problem.geometry.classes;
  Stored* const input = problem.input.as<Stored>() + row * classes;
  const Teacher* const teacher = problem.teacher.as<Teacher>() + row * classes;
  const auto log_p = normaliser_of(input, classes, map);
  const auto log_q = normaliser_of(teacher, classes, map);
  const auto* const upstream = static_cast<const T*>(problem.upstream);
  const T factor = upstream ? upstream[row] * map.scale() : 0;
  const V sum = sum_of_run<T>(0, classes, [&](auto place) TORCHOPS_LOOP_BODY {
    const DivergenceTerm<V, Math> term(log_p(map.scaled(place.load(input))),
                                       log_q(map.scaled(place.load(teacher))));
    if (upstream) place.store(input, term.slope * factor);
    return term.value;
  });
  static_cast<T*>(problem.losses)[row] = simd::fold_sum(sum)[0];
}

}  // namespace

void token_scores(const TokenScores& problem) {
  visit_dtype(problem.input.dtype, [&]<class Stored>() {
    const ScaleAndCap<Compute<Stored>, Math> map(problem.logit_scale, problem.softcap);
    for_each_row(problem.geometry, [&](int64_t row) { score_row<Stored>(problem, map, row); });
  });
}

void kl_div(const Divergence& problem) {
  visit_dtype_pair(problem.input.dtype, problem.teacher.dtype, [&]<class Stored, class Teacher>() {
    const ScaleAndCap<Compute<Stored>, Math> map(1 / problem.temperature, 0);
    for_each_row(problem.geometry,
                 [&](int64_t row) { diverge_row<Stored, Teacher>(problem, map, row); });
  });
}

}  // namespace torchops::logits
