// One sweep over the points slices each term's messages, takes the softmax and splats it for the
// next iteration, chunk by chunk. All lattices over the same points have the same tiles. Q goes to
// memory only for grid terms, or for backward.
#include "crf/mean_field.h"

#include <atomic>
#include <span>

#include "crf/cpu/grid_messages.h"
#include "crf/cpu/messenger.h"
#include "crf/cpu/scores.h"
#include "lattice/cpu/layout.h"

namespace torchops::crf {
namespace {

using lattice::kMaxWidth;
using lattice::Tile;
using lattice::Tiling;

// Above this, one tile can take seconds: a matrix compatibility costs classes^2 a point.
constexpr int kManyClasses = 64;

Tiling tiling_of(int64_t points) {
  return Tiling({1, 1, {points, 0}});
}

// One thread's pass over one tile of one batch item.
template <class T>
class TileSweep {
 public:
  TileSweep(const MeanField<T>& problem, const std::vector<Messenger<T>>& messengers,
            const GridMessages<T>& grids, int64_t batch, int64_t tile)
      : problem_(problem),
        messengers_(messengers),
        grids_(grids),
        batch_(batch),
        tile_(tiling_of(problem.points)[tile]),
        panels_(plan_panels<T>(problem.classes)),
        scores_(problem.classes),
        messages_(problem.classes),
        stencils_(messengers.size()),
        lookaheads_(messengers.size()) {
    for (size_t term = 0; term < messengers.size(); ++term) {
      messengers[term].look_ahead(batch, lookaheads_[term]);
      messengers[term].look_ahead(batch, tile, table_lookaheads_);
      if (!messengers[term].term().is_matrix) diagonal_terms_.push_back(term);
    }
  }

  // Sweep 0 only sends, and the last sweep only receives. Returns whether every softmax exists.
  bool run(int64_t sweep) {
    const bool is_last = sweep == problem_.iterations;
    const bool is_given = sweep == 0 && problem_.initial;
    const int64_t points = problem_.points;
    const int64_t first = batch_ * problem_.classes * points;
    const T* source = (is_given ? problem_.initial : problem_.logits) + first;
    score_lookahead_.add(source, problem_.classes, points);
    grids_.look_ahead(batch_, score_lookahead_);
    const Channels target =
        is_last ? problem_.planes(problem_.output) : grids_.probabilities(sweep);
    const Result result = is_last ? problem_.result : Result::kProbabilities;
    const bool has_long_chunks = problem_.classes > kManyClasses;
    bool valid = true;
    tile_.for_each_chunk([&](const Chunk& chunk) {
      if (has_long_chunks) check_interrupt();
      scores_.load(source + chunk.begin, points, chunk.count);
      if (sweep > 0) receive(chunk);
      if (!is_given && result != Result::kScores)
        valid &= scores_.softmax(result == Result::kLog, chunk.count);
      if (target.data)
        scores_.store(target.at<T>(batch_, 0, chunk.begin), target.channel_stride, chunk.count);
      if (!is_last && !messengers_.empty()) send(chunk, sweep > 0);
    });
    return valid;
  }

 private:
  // Terms with a diagonal compatibility share one transpose from rows to lines.
  void receive(const Chunk& chunk) {
    for (TableLookahead<T>& lookahead : table_lookaheads_) {
      lookahead.next_chunk();
    }
    scores_.centre();
    grids_.receive(batch_, chunk, messages_, scores_);
    for (size_t term = 0; term < messengers_.size(); ++term) {
      const Term<T>& given = messengers_[term].term();
      lookaheads_[term].follow(chunk);
      messengers_[term].locate(batch_, chunk, given.receiving, &stencils_[term]);
      if (given.is_matrix) {
        gather_messages(chunk, {&term, 1});
        scores_.add_mixed(messages_, given.compatibility);
      }
    }
    if (diagonal_terms_.empty()) return;
    gather_messages(chunk, diagonal_terms_);
    scores_.add(messages_);
  }

  void gather_messages(const Chunk& chunk, std::span<const size_t> terms) {
    for (size_t index = 0; index < panels_.size(); ++index) {
      const Panel& panel = panels_[index];
      std::fill_n(rows_, kChunk * panel.width, 0);
      for (const size_t term : terms) {
        const Lookahead& lookahead = index == 0 ? lookaheads_[term] : no_lookahead_;
        messengers_[term].receive(batch_, stencils_[term], lookahead, index, rows_);
      }
      lattice::store_rows(rows_, panel.width, {0, 0, chunk.count}, 0,
                          messages_.channels(panel.first, panel.count));
    }
  }

  void send(const Chunk& chunk, bool has_received) {
    for (size_t term = 0; term < messengers_.size(); ++term) {
      const Term<T>& given = messengers_[term].term();
      if (has_received && given.sending == given.receiving) continue;
      messengers_[term].locate(batch_, chunk, given.sending, &stencils_[term]);
    }
    score_lookahead_.follow(chunk);
    for (size_t index = 0; index < panels_.size(); ++index) {
      const Panel& panel = panels_[index];
      lattice::load_rows<T>({scores_.channels(panel.first, panel.count)}, 0, kChunk,
                            {0, 0, chunk.count}, panel.width, rows_);
      for (size_t term = 0; term < messengers_.size(); ++term) {
        const bool is_final = index + 1 == panels_.size() && term + 1 == messengers_.size();
        messengers_[term].send(batch_, stencils_[term], is_final ? score_lookahead_ : no_lookahead_,
                               index, rows_);
      }
    }
  }

  alignas(64) T rows_[kChunk * kMaxWidth<T>];
  const MeanField<T>& problem_;
  const std::vector<Messenger<T>>& messengers_;
  const GridMessages<T>& grids_;
  int64_t batch_;
  Tile tile_;
  std::vector<Panel> panels_;
  Scores<T> scores_;
  Scores<T> messages_;
  Buffer<Stencil<T>> stencils_;
  std::vector<Lookahead> lookaheads_;
  std::vector<TableLookahead<T>> table_lookaheads_;
  Lookahead score_lookahead_;
  Lookahead no_lookahead_;
  std::vector<size_t> diagonal_terms_;
};

}  // namespace

template <class T>
bool run(const MeanField<T>& problem) {
  if (problem.batch == 0) return true;
  std::vector<Messenger<T>> messengers;
  for (const Term<T>& term : problem.terms) {
    messengers.emplace_back(term, problem.batch, problem.classes);
  }
  const GridMessages<T> grids(problem);
  const int64_t tiles = tiling_of(problem.points).per_item();
  for (int64_t sweep = 0; sweep <= problem.iterations; ++sweep) {
    check_interrupt();  // With no points there are no tasks to do it.
    std::atomic<bool> valid{true};
    parallel_tasks(problem.batch * tiles, [&](int64_t task) {
      const int64_t tile = task % tiles;
      for (size_t term = 0; sweep < problem.iterations && term < messengers.size(); ++term) {
        messengers[term].clear(task / tiles, tile);
      }
      if (!TileSweep<T>(problem, messengers, grids, task / tiles, tile).run(sweep)) valid = false;
    });
    if (sweep == 0 && !valid) return false;
    if (sweep < problem.iterations) grids.deliver(sweep);
    for (size_t term = 0; sweep < problem.iterations && term < messengers.size(); ++term) {
      messengers[term].deliver(sweep + 1 == problem.iterations);
    }
  }
  return true;
}

template bool run(const MeanField<float>&);
template bool run(const MeanField<double>&);

}  // namespace torchops::crf
