// The grid terms' filtered Q, between one sweep and the next.
#pragma once

#include "crf/cpu/scores.h"
#include "crf/mean_field.h"
#include "lattice/cpu/lookahead.h"

namespace torchops::crf {

template <class T>
class GridMessages {
 public:
  // A first term that is separable uses the output. Q may be there too, so that term goes last.
  explicit GridMessages(const MeanField<T>& problem) : problem_(problem) {
    for (const GridTerm<T>& term : problem.grid_terms) {
      const bool is_in_place = filtered_.empty() && term.is_separable();
      buffers_.emplace_back(is_in_place ? 0 : problem.batch * problem.classes * problem.points);
      filtered_.push_back(is_in_place ? problem.output : buffers_.back().data());
    }
  }

  void deliver(const T* probabilities) const {
    for (size_t index = filtered_.size(); index-- > 0;) {
      problem_.grid_terms[index].filter(probabilities, problem_.classes, filtered_[index]);
    }
  }

  void look_ahead(int64_t batch, lattice::Lookahead& lookahead) const {
    for (const T* filtered : filtered_) {
      lookahead.add(filtered + batch * problem_.classes * problem_.points, problem_.classes,
                    problem_.points);
    }
  }

  void receive(int64_t batch, const lattice::Chunk& chunk, Scores<T>& scratch,
               Scores<T>& scores) const {
    const int64_t points = problem_.points;
    for (size_t index = 0; index < filtered_.size(); ++index) {
      const GridTerm<T>& term = problem_.grid_terms[index];
      const T* filtered = filtered_[index] + batch * problem_.classes * points + chunk.begin;
      const T* factors = term.receiving + batch * term.factor_stride + chunk.begin;
      if (term.is_matrix) {
        scratch.load(filtered, points, chunk.count);
        scratch.multiply(factors, chunk.count);
        scores.add_mixed(scratch, term.compatibility);
      } else {
        scores.add_scaled(filtered, points, term.compatibility, factors, chunk.count);
      }
    }
  }

 private:
  const MeanField<T>& problem_;
  std::vector<Buffer<T>> buffers_;
  std::vector<T*> filtered_;
};

}  // namespace torchops::crf
