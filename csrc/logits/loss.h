// The maths of softmax and cross-entropy, for both devices. V is one number or a vector of them,
// and Math supplies the device's exp, log and tanh.
//
// With logits z, probabilities p = softmax(z), a target t (one-hot for a label) and weights w:
//   share_c = w_c * ((1 - smoothing) * t_c + smoothing / classes)
//   loss    = sum_c share_c * -log p_c  +  z_loss * (sum_c w_c t_c) * logsumexp(z)^2
//   dloss/dz_c = pull * p_c - share_c,
//   pull    = sum_c share_c  +  2 * z_loss * (sum_c w_c t_c) * logsumexp(z)
#pragma once

#include <limits>

#include "logits/kernels.h"

namespace torchops::logits {

// Running maxima start here, not at -inf, so that a leading run of -inf gives exp(-inf), not NaN.
template <class T>
constexpr T kLowest = std::numeric_limits<T>::lowest();

// A NaN `candidate` is passed over; it reaches the result through its exponential.
template <class V>
TORCHOPS_INLINE V larger(V candidate, V so_far) {
  return candidate > so_far ? candidate : so_far;
}

// A product in which a zero `factor` beats an infinite `value`.
template <class V>
TORCHOPS_INLINE V weigh(V factor, V value) {
  return factor == 0 ? V{} : factor * value;
}

// The gradient of softmax at one class, from its output and upstream gradient. `sum` is the row's
// sum of `upstream * output`, or for the log-softmax of `upstream`.
template <class Math, class V>
TORCHOPS_INLINE V softmax_gradient(V output, V upstream, V sum, bool log) {
  return log ? upstream - Math::exp(output) * sum : output * (upstream - sum);
}

// What one pass over a row gathers. Every term is measured from `max`, so nothing cancels.
template <class V, class Math>
struct RowSums {
  V max;
  V exponentials{};   // sum_c exp(z_c - max)
  V shortfall{};      // sum_c share_c * (max - z_c)
  V shares{};         // sum_c share_c
  V target_weight{};  // sum_c w_c t_c

  TORCHOPS_INLINE void raise_max(V higher) {
    exponentials *= Math::exp(max - higher);
    shortfall += weigh(shares, higher - max);
    max = higher;
  }

  TORCHOPS_INLINE void add_share(V share, V logit) {
    shortfall += weigh(share, max - logit);
    shares += share;
  }

  // Takes in other classes of the same row.
  TORCHOPS_INLINE void add(RowSums other) {
    raise_max(larger(other.max, max));
    other.raise_max(max);
    exponentials += other.exponentials;
    shortfall += other.shortfall;
    shares += other.shares;
    target_weight += other.target_weight;
  }

  // Accounts for a label's own class, once `max` is final.
  template <class Loss>
  TORCHOPS_INLINE void add_label(const Loss& loss, V weight, V logit) {
    add_share(loss.label_share(weight), logit);
    target_weight = weight;
  }
};

// A whole row's sums from its shards'. `at(line)` reads a line of (ranks * kShardSums, rows).
template <class V, class Math, class At>
TORCHOPS_INLINE RowSums<V, Math> merged_sums(int ranks, At at) {
  RowSums<V, Math> sums{at(0)};
  for (int64_t line = 0; line < int64_t{ranks} * kShardSums; line += kShardSums) {
    sums.add({at(line), at(line + 1), at(line + 2), at(line + 3), at(line + 4)});
  }
  return sums;
}

// A row's terms in its gradient, which before the cap's slope is
//   exp(z_c - max) * per_exponential - per_share * share_c - [c is the label] * at_label.
template <class V>
struct RowSlope {
  V upstream;
  V max;
  V log_sum;
  V per_exponential;
  V per_share;
  V at_label;
};

// Turns inputs into logits.
template <class T, class Math>
class ScaleAndCap {
 public:
  ScaleAndCap(double scale, double cap)
      : scale_(scale), cap_(cap), inverse_cap_(cap == 0 ? 0 : 1 / cap) {}

  TORCHOPS_INLINE T scale() const { return scale_; }
  TORCHOPS_INLINE bool is_capped() const { return cap_ != 0; }

  // Adding zero stops the product from fusing into a later subtraction, so that a logit rounds
  // the same way wherever it is used.
  template <class V>
  TORCHOPS_INLINE V scaled(V input) const {
    return input * scale_ + T(0);
  }

  template <class V>
  TORCHOPS_INLINE V capped(V scaled) const {
    return Math::tanh(scaled * inverse_cap_) * cap_ + T(0);
  }

  template <class V>
  TORCHOPS_INLINE V logit(V input) const {
    return is_capped() ? capped(scaled(input)) : scaled(input);
  }

  // The derivative of `capped`, from its result; exactly 0 where it saturates.
  template <class V>
  TORCHOPS_INLINE V cap_slope(V logit) const {
    return ((cap_ - logit) * inverse_cap_) * ((cap_ + logit) * inverse_cap_);
  }

 private:
  T scale_;
  T cap_;
  T inverse_cap_;
};

template <class T, class Math>
class Loss : public ScaleAndCap<T, Math> {
 public:
  explicit Loss(const CrossEntropy& problem)
      : ScaleAndCap<T, Math>(problem.logit_scale, problem.softcap),
        kept_(1 - problem.label_smoothing),
        uniform_(problem.label_smoothing / (problem.is_shard() ? 1 : problem.geometry.classes)),
        z_loss_(problem.z_loss) {}

  // Every kernel starts with this, as only the device knows over how many classes a shard smooths.
  TORCHOPS_INLINE Loss on_device(const CrossEntropy& problem) const {
    Loss loss = *this;
    if (problem.is_shard()) loss.uniform_ /= static_cast<T>(*problem.all_classes);
    return loss;
  }

  template <class W, class V>
  TORCHOPS_INLINE V share(W weight, V probability) const {
    return weight * (probability * kept_ + uniform_);
  }

  // What a label adds to `share(weight, 0)` at its own class.
  template <class V>
  TORCHOPS_INLINE V label_share(V weight) const {
    return weight * kept_;
  }

  template <class V>
  TORCHOPS_INLINE V row_loss(const RowSums<V, Math>& sums, V log_sum) const {
    const V loss = sums.shares * log_sum + sums.shortfall;
    return loss + sums.target_weight * z_penalty(sums.max, log_sum);
  }

  template <class V>
  TORCHOPS_INLINE V pull(V shares, V target_weight, V max, V log_sum) const {
    return z_loss_ == 0 ? shares : shares + target_weight * (max + log_sum) * (2 * z_loss_);
  }

  template <class V>
  TORCHOPS_INLINE RowSlope<V> row_slope(V upstream, V max, V log_sum, V pull,
                                        V label_weight) const {
    const V per_share = upstream * this->scale();
    const V per_exponential = per_share * pull * Math::exp(-log_sum);
    const V at_label = per_share * label_share(label_weight);
    return {upstream, max, log_sum, per_exponential, per_share, at_label};
  }

  template <class V>
  TORCHOPS_INLINE V probability_gradient(const RowSlope<V>& row, V weight, V logit) const {
    const V surprise = (row.max - logit) + row.log_sum;
    return row.upstream *
           (weigh(weight * kept_, surprise) + weight * z_penalty(row.max, row.log_sum));
  }

 private:
  template <class V>
  TORCHOPS_INLINE V z_penalty(V max, V log_sum) const {
    return z_loss_ == 0 ? V{} : (max + log_sum) * (max + log_sum) * z_loss_;
  }

  T kept_;
  T uniform_;
  T z_loss_;
};

// The sums over some rows of their losses, and of what each adds to the divisor of a mean.
struct alignas(16) Totals {
  double loss;
  double divisor;
};

// A mean over nothing is 0, and so is its gradient.
template <class T>
TORCHOPS_INLINE T reduced(T value, T divisor, Reduction reduction) {
  if (reduction != Reduction::kMean) return value;
  return divisor == 0 ? 0 : value / divisor;
}

}  // namespace torchops::logits
