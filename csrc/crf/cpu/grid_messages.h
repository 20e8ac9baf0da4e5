// The grid terms' filtered Q, between one sweep and the next.
#pragma once

#include "crf/cpu/scores.h"
#include "crf/mean_field.h"
#include "lattice/cpu/lookahead.h"

namespace torchops::crf {

template <class T>
class GridMessages {
 public:
  // An image's planes lie a power of two apart, and would evict each other from the caches.
  explicit GridMessages(const MeanField<T>& problem)
      : problem_(problem), plane_stride_(round_up(problem.points, 2 * kChunk) + kChunk) {
    for (const GridTerm<T>& term : problem.grid_terms) {
      filtered_.push_back(allocate());
      // Q may share the first term's array, so that one is filtered last.
      if (filtered_.size() == 1 && !problem.history)
        probabilities_ = term.is_separable() ? filtered_[0] : allocate();
    }
  }

  // Where the Q that an iteration starts from goes, if anywhere.
  Channels probabilities(int64_t iteration) const {
    return problem_.history ? problem_.planes(problem_.history_at(iteration)) : probabilities_;
  }

  void deliver(int64_t iteration) const {
    for (size_t index = filtered_.size(); index-- > 0;) {
      problem_.grid_terms[index].filter(probabilities(iteration), filtered_[index]);
    }
  }

  void look_ahead(int64_t batch, lattice::Lookahead& lookahead) const {
    for (const Channels& filtered : filtered_) {
      lookahead.add(filtered, batch);
    }
  }

  void receive(int64_t batch, const lattice::Chunk& chunk, Scores<T>& scratch,
               Scores<T>& scores) const {
    for (size_t index = 0; index < filtered_.size(); ++index) {
      const GridTerm<T>& term = problem_.grid_terms[index];
      const T* filtered = filtered_[index].at<const T>(batch, 0, chunk.begin);
      const T* factors = term.receiving + batch * term.factor_stride + chunk.begin;
      if (term.is_matrix) {
        scratch.load(filtered, plane_stride_, chunk.count);
        scratch.multiply(factors, chunk.count);
        scores.add_mixed(scratch, term.compatibility);
      } else {
        scores.add_scaled(filtered, plane_stride_, term.compatibility, factors, chunk.count);
      }
    }
  }

 private:
  Channels allocate() {
    buffers_.emplace_back(problem_.batch * problem_.classes * plane_stride_);
    return planes_of(buffers_.back().data(), problem_.classes, plane_stride_);
  }

  const MeanField<T>& problem_;
  int64_t plane_stride_;
  std::vector<Buffer<T>> buffers_;
  std::vector<Channels> filtered_;
  Channels probabilities_{};
};

}  // namespace torchops::crf
