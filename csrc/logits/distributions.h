// Token scores and the KL divergence, of a chunk of an output layer's logits in contiguous rows.
// Given an upstream gradient, each kernel also writes the logits' gradient over them, while the row
// is still in a cache. Arrays with numbers for each row have the logits' compute type.
//
// With logits z, p = softmax(z), a label y and a teacher's probabilities q:
//   log_prob  = log p_y                        slope at z_c: [c = y] - p_c
//   entropy   = -sum_c p_c log p_c                           -p_c * (log p_c + entropy)
//   logsumexp = log sum_c exp(z_c)                           p_c
//   KL        = sum_c q_c (log q_c - log p_c)                p_c - q_c
#pragma once

#include "logits/loss.h"

namespace torchops::logits {

enum Score { kLogProb, kEntropy, kLogSumExp, kScores };

struct TokenScores {
  Geometry geometry;
  Sink input;
  Labels labels;
  double softcap;
  double logit_scale;
  const void* upstream;  // (kScores, rows), or null.
  void* scores;          // (kScores, rows)
  int64_t* argmax;       // The first of equal logits.
};

// It treats a label out of range as `cross_entropy` does.
void token_scores(const TokenScores& problem);

struct Divergence {
  Geometry geometry;
  Sink input;
  Source teacher;  // Of the input's type or the type that it computes in.
  double temperature;
  const void* upstream;  // Or null.
  void* losses;
};

void kl_div(const Divergence& problem);

// What one pass over a row gathers for its scores, measured from `max` so that nothing cancels.
template <class V, class Math>
struct EntropySums {
  V max;
  V exponentials{};  // sum_c exp(z_c - max)
  V depth{};         // sum_c exp(z_c - max) * (max - z_c)

  TORCHOPS_INLINE void raise_max(V higher) {
    const V factor = Math::exp(max - higher);
    exponentials *= factor;
    depth = depth * factor + weigh(exponentials, higher - max);
    max = higher;
  }

  TORCHOPS_INLINE void add(V logit) {
    const V exponential = Math::exp(logit - max);
    exponentials += exponential;
    depth += weigh(exponential, max - logit);
  }
};

// Gives a row's log-probabilities.
template <class V>
struct Normaliser {
  V max;
  V log_sum;

  TORCHOPS_INLINE V operator()(V logit) const { return (logit - max) - log_sum; }
};

// A row's terms in the gradient of its scores, before the scale's and the cap's slopes.
template <class V, class Math>
struct ScoreSlope {
  Normaliser<V> log_probability;
  V of_log_prob;  // The upstream gradients; this one is 0 for an ignored label.
  V of_entropy;
  V per_probability;

  TORCHOPS_INLINE ScoreSlope(Normaliser<V> normaliser, V entropy, V of_log_prob, V of_entropy,
                             V of_log_sum_exp)
      : log_probability(normaliser),
        of_log_prob(of_log_prob),
        of_entropy(of_entropy),
        per_probability(of_log_sum_exp - of_log_prob - of_entropy * entropy) {}

  // At the label's class, add `of_log_prob`.
  TORCHOPS_INLINE V operator()(V logit) const {
    const V log_p = log_probability(logit);
    const V p = Math::exp(log_p);
    return p * per_probability - of_entropy * weigh(p, log_p);
  }
};

// One class's part of the divergence, and of its slope.
template <class V, class Math>
struct DivergenceTerm {
  V value;
  V slope;

  TORCHOPS_INLINE DivergenceTerm(V log_p, V log_q) {
    const V q = Math::exp(log_q);
    value = weigh(q, log_q - log_p);
    slope = Math::exp(log_p) - q;
  }
};

}  // namespace torchops::logits
