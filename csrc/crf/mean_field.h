// Mean-field inference without gradients. cpu/ and cuda/ each define `run`.
#pragma once

#include <vector>

#include "lattice/kernels.h"

namespace torchops::crf {

// Adds compatibility @ (receiving * K(sending * Q)) to the logits, with K a lattice's filter.
template <class T>
struct Term {
  lattice::Topology topology;  // of one item, or of the whole batch
  const T* weights;
  T scale;
  const T* sending;        // (batch, points)
  const T* receiving;      // (batch, points)
  int64_t factor_stride;   // from one batch item's factors to the next: 0 if they share them
  const T* compatibility;  // (classes, classes), or its diagonal
  bool is_matrix;
};

// The arrays are (batch, classes, points).
template <class T>
struct MeanField {
  int64_t batch;
  int classes;
  int64_t points;
  const T* logits;
  const T* initial;  // Q to start from; if null, softmax(logits)
  T* output;
  bool log;  // whether the output is log Q
  int64_t iterations;
  std::vector<Term<T>> terms;
};

// Returns false, with no output, if a point's logits have no softmax: a NaN, +inf, or only -inf.
template <class T>
bool run(const MeanField<T>& problem);

}  // namespace torchops::crf
