// One sweep over the points slices each term's messages, takes the softmax and splats it for the
// next iteration, chunk by chunk, so Q never goes to memory. All lattices over the same points have
// the same tiles.
#include "crf/mean_field.h"

#include <atomic>

#include "crf/cpu/scores.h"
#include "lattice/cpu/layout.h"
#include "lattice/cpu/steps.h"

namespace torchops::crf {
namespace {

using namespace lattice;

// The tables of as many classes as one row holds.
template <class T>
struct Panel {
  int first;
  int count;
  int width;
  int64_t group_size;
  Buffer<T> blurred;
  Buffer<T> splatted;
};

// One term, with its tables.
template <class T>
class Messenger {
 public:
  Messenger(const Term<T>& term, int64_t batch, int classes)
      : term_(term), side_{kPoints, term.weights}, groups_(batch / term.topology.items) {
    for (int first = 0; first < classes; first += kMaxWidth<T>) {
      const int count = std::min(kMaxWidth<T>, classes - first);
      visit_width<T>(count, [&]<int Width>() {
        const int64_t size = table_rows(term.topology) * Width;
        panels_.push_back(
            {first, count, Width, size, Buffer<T>(groups_ * size), Buffer<T>(groups_ * size)});
      });
    }
  }

  void look_ahead(int64_t batch, Lookahead& lookahead) const {
    lookahead.add(term_.topology, side_, item(batch));
  }

  void receive(int64_t batch, const Chunk& chunk, const Lookahead& lookahead, Scores<T>& messages,
               Scores<T>& scores) const {
    const Stencil<T> stencil = stencil_of(batch, chunk, term_.receiving);
    for (const Panel<T>& panel : panels_) {
      alignas(64) T rows[kChunk * kMaxWidth<T>];
      slice_chunk<T>(stencil, lookahead, panel.blurred.data() + group(batch) * panel.group_size,
                     panel.width, rows, nullptr);
      store_rows(rows, panel.width, {0, 0, chunk.count}, 0,
                 messages.channels(panel.first, panel.count));
    }
    scores.add(messages, term_.compatibility, term_.is_matrix);
  }

  void clear(int64_t batch, int64_t tile) const {
    const int64_t index = item(batch) * Tiling(term_.topology).per_item() + tile;
    for (const Panel<T>& panel : panels_) {
      clear_tile(term_.topology, index, panel.width, splatted(panel, batch));
    }
  }

  // Splats the rows of one panel.
  void send(int64_t batch, const Chunk& chunk, const Lookahead& lookahead, size_t panel,
            const T* rows) const {
    splat_chunk(stencil_of(batch, chunk, term_.sending), lookahead, rows, panels_[panel].width,
                splatted(panels_[panel], batch));
  }

  // Makes what was sent ready to be received.
  void deliver(bool is_last) {
    for (Panel<T>& panel : panels_) {
      const Table<T> table{panel.splatted.data(), groups_, panel.width};
      finish_splat(term_.topology, table);
      blur(term_.topology, table, {panel.blurred.data(), groups_, panel.width}, false, term_.scale);
      if (term_.topology.dims % 2 == 1) std::swap(panel.blurred, panel.splatted);
      if (is_last) panel.splatted = {};  // makes room for the output
    }
  }

  const std::vector<Panel<T>>& panels() const { return panels_; }

 private:
  int64_t item(int64_t batch) const { return groups_ > 1 ? 0 : batch; }
  int64_t group(int64_t batch) const { return groups_ > 1 ? batch : 0; }

  T* splatted(const Panel<T>& panel, int64_t batch) const {
    return panel.splatted.data() + group(batch) * panel.group_size;
  }

  Stencil<T> stencil_of(int64_t batch, const Chunk& chunk, const T* factors) const {
    Stencil<T> stencil(term_.topology, side_, {item(batch), chunk.begin, chunk.count});
    stencil.multiply(factors + batch * term_.factor_stride + chunk.begin);
    return stencil;
  }

  Term<T> term_;
  Side<T> side_;
  int64_t groups_;
  std::vector<Panel<T>> panels_;
};

template <class T>
void send_all(const std::vector<Messenger<T>>& messengers, int64_t batch, const Chunk& chunk,
              const Lookahead& lookahead, const Scores<T>& scores) {
  Lookahead nothing;
  const std::vector<Panel<T>>& panels = messengers[0].panels();
  for (size_t index = 0; index < panels.size(); ++index) {
    const Panel<T>& panel = panels[index];
    alignas(64) T rows[kChunk * kMaxWidth<T>];
    load_rows<T>({scores.channels(panel.first, panel.count)}, 0, kChunk, {0, 0, chunk.count},
                 panel.width, rows);
    for (size_t term = 0; term < messengers.size(); ++term) {
      messengers[term].send(batch, chunk, index + term == 0 ? lookahead : nothing, index, rows);
    }
  }
}

// Sweep 0 only sends, and the last sweep only receives. Returns whether every softmax exists.
template <class T>
bool sweep_tile(const MeanField<T>& problem, const std::vector<Messenger<T>>& messengers,
                int64_t sweep, int64_t batch, int64_t tile_index, const Tile& tile) {
  const bool is_last = sweep == problem.iterations;
  const int64_t first = batch * problem.classes * problem.points;
  const bool is_given = sweep == 0 && problem.initial;
  const T* source = (is_given ? problem.initial : problem.logits) + first;
  Scores<T> scores(problem.classes);
  Scores<T> messages(problem.classes);
  Lookahead of_scores;
  of_scores.add(source, problem.classes, problem.points);
  std::vector<Lookahead> of_terms(messengers.size());
  for (size_t term = 0; term < messengers.size(); ++term) {
    messengers[term].look_ahead(batch, of_terms[term]);
    if (!is_last) messengers[term].clear(batch, tile_index);
  }

  bool valid = true;
  tile.for_each_chunk([&](const Chunk& chunk) {
    scores.load(source + chunk.begin, problem.points, chunk.count);
    for (size_t term = 0; sweep > 0 && term < messengers.size(); ++term) {
      of_terms[term].follow(chunk);
      messengers[term].receive(batch, chunk, of_terms[term], messages, scores);
    }
    if (!is_given) valid &= scores.softmax(is_last && problem.log, chunk.count);
    if (is_last)
      return scores.store(problem.output + first + chunk.begin, problem.points, chunk.count);
    of_scores.follow(chunk);
    send_all(messengers, batch, chunk, of_scores, scores);
  });
  return valid;
}

}  // namespace

template <class T>
bool run(const MeanField<T>& problem) {
  if (problem.batch == 0) return true;
  std::vector<Messenger<T>> messengers;
  for (const Term<T>& term : problem.terms) {
    messengers.emplace_back(term, problem.batch, problem.classes);
  }
  const Tiling tiling(problem.terms[0].topology);
  const int64_t tiles = tiling.per_item();
  for (int64_t sweep = 0; sweep <= problem.iterations; ++sweep) {
    std::atomic<bool> valid{true};
    parallel_tasks(problem.batch * tiles, [&](int64_t task) {
      const int64_t tile = task % tiles;
      if (!sweep_tile(problem, messengers, sweep, task / tiles, tile, tiling[tile])) valid = false;
    });
    if (sweep == 0 && !valid) return false;
    for (size_t term = 0; sweep < problem.iterations && term < messengers.size(); ++term) {
      messengers[term].deliver(sweep + 1 == problem.iterations);
    }
  }
  return true;
}

template bool run(const MeanField<float>&);
template bool run(const MeanField<double>&);

}  // namespace torchops::crf
