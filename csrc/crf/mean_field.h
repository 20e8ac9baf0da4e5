// Mean-field inference. cpu/ and cuda/ each define `run`.
#pragma once

#include <vector>

#include "direct/window.h"
#include "lattice/kernels.h"

namespace torchops::crf {

// A term adds compatibility @ (receiving * K(sending * Q)) to the logits.
template <class T>
struct Coupling {
  const T* sending;        // (batch, points)
  const T* receiving;      // (batch, points)
  int64_t factor_stride;   // from one batch item's factors to the next: 0 if they share them
  const T* compatibility;  // (classes, classes), or its diagonal
  bool is_matrix;
};

// One whose K is a lattice's filter.
template <class T>
struct Term : Coupling<T> {
  lattice::Topology topology;  // of one item, or of the whole batch
  const T* weights;
  T scale;
};

// One whose K is a direct sum over the grid.
template <class T>
struct GridTerm : Coupling<T> {
  direct::Window<T> window;

  bool is_separable() const { return window.guide.count == 0; }

  // K(sending * Q)
  void filter(const Channels& probabilities, const Channels& filtered) const {
    const direct::PerItem<T> factors{this->sending, this->factor_stride};
    if (is_separable()) return direct::separable_sum<T>(window, {probabilities, filtered, factors});
    direct::window_sum<T>(window, {probabilities, filtered, false, nullptr, factors});
  }
};

// Scores are the logits plus the last messages, less each point's largest logit.
enum class Result { kProbabilities, kLog, kScores };

// The arrays are (batch, classes, points).
template <class T>
struct MeanField {
  int64_t batch;
  int classes;
  int64_t points;
  const T* logits;
  const T* initial;  // Q to start from; if null, softmax(logits)
  T* output;
  Result result;
  T* history;  // null, or one array after another, for the Q that each iteration starts from
  int64_t iterations;
  std::vector<Term<T>> terms;
  std::vector<GridTerm<T>> grid_terms;

  Channels planes(const T* array) const { return planes_of(array, classes, points); }
  T* history_at(int64_t iteration) const { return history + iteration * batch * classes * points; }
};

// Returns false, with no output, if a point's logits have no softmax: a NaN, +inf, or only -inf.
template <class T>
bool run(const MeanField<T>& problem);

}  // namespace torchops::crf
