// Mean field on CUDA. Q is kept as the rows that splat reads, once for all terms. An iteration
// splats and blurs each term, and one update slices them all, takes the softmax and writes the next
// rows. Grid terms filter a second copy of Q.
#include <algorithm>

#include "crf/cuda/grid_messages.h"
#include "crf/cuda/update.h"
#include "crf/mean_field.h"

namespace torchops::crf {
namespace {

// As few as hold the classes, and then as narrow as they can be.
template <class T>
EvenPanels plan_even_panels(const MeanField<T>& problem) {
  EvenPanels panels{problem.batch, problem.points, problem.classes};
  panels.count = ceil_div(problem.classes, lattice::kMaxWidth<T>);
  lattice::visit_width<T>(ceil_div(problem.classes, panels.count),
                          [&]<int Width>() { panels.width = Width; });
  return panels;
}

// One term, and the table that holds its messages between updates.
template <class T>
class Messenger {
 public:
  Messenger(const Term<T>& term, const EvenPanels& panels)
      : term_(term),
        groups_(panels.count * panels.batch / term.topology.items),
        width_(panels.width),
        factor_batch_(term.factor_stride == 0 ? 1 : panels.batch),
        table_(table_size()) {}

  int64_t table_size() const { return groups_ * lattice::table_rows(term_.topology) * width_; }

  void send(const T* rows, T* scratch) const {
    lattice::Table<T> table{table_.data(), groups_, width_};
    lattice::Table<T> other{scratch, groups_, width_};
    if (lattice::blur_ends_in_other(term_.topology.dims)) std::swap(table, other);
    lattice::splat_rows<T>(term_.topology, {lattice::kPoints, term_.weights}, rows,
                           {term_.sending, factor_batch_}, table);
    lattice::blur(term_.topology, table, other, false, term_.scale);
  }

  Inbox<T> inbox() const {
    return {term_.topology,
            term_.weights,
            lattice::as_pieces(table_.data()),
            {term_.receiving, factor_batch_},
            term_.compatibility,
            term_.is_matrix};
  }

 private:
  const Term<T>& term_;
  int64_t groups_;
  int width_;
  uint32_t factor_batch_;
  Buffer<T> table_;
};

// Gives the update the terms that it can slice itself, and collects the others' messages for it.
template <class T>
void receive(Update<T> step, const std::vector<Messenger<T>>& messengers) {
  for (const Messenger<T>& messenger : messengers) {
    const Inbox<T> inbox = messenger.inbox();
    if (!inbox.is_matrix && step.inbox_count < kMostInboxes) {
      step.inboxes[step.inbox_count++] = inbox;
    } else {
      collect(step.panels, inbox, step.output, step.has_collected);
      step.has_collected = true;
    }
  }
  update(step);
}

// Where the Q that an iteration starts from goes. For the grid terms alone, it borrows the output.
template <class T>
T* planes_for(const MeanField<T>& problem, int64_t iteration) {
  if (problem.history) return problem.history_at(iteration);
  return problem.grid_terms.empty() ? nullptr : problem.output;
}

// The first update. Returns whether every point has a softmax, for which it waits.
template <class T>
bool start(Update<T> step) {
  const Buffer<int32_t> failed(1);
  step.failed = failed.data();
  cuda::fill_bytes(step.failed, 0, 1);
  update(step);
  return !cuda::read_back(step.failed);
}

}  // namespace

template <class T>
bool run(const MeanField<T>& problem) {
  if (problem.batch == 0 || problem.points == 0) return true;
  const EvenPanels panels = plan_even_panels(problem);
  std::vector<Messenger<T>> messengers;
  int64_t largest_table = 0;
  for (const Term<T>& term : problem.terms) {
    largest_table = std::max(largest_table, messengers.emplace_back(term, panels).table_size());
  }
  const Buffer<T> scratch(largest_table);
  const Buffer<T> rows(
      messengers.empty() ? 0 : panels.count * panels.batch * panels.points * panels.width);
  const GridMessages<T> grids(problem);
  const Buffer<T> peaks(panels.batch * panels.points);

  Update<T> step{panels, problem.logits, peaks.data()};
  step.output = problem.output;
  step.rows = messengers.empty() ? nullptr : lattice::as_pieces(rows.data());
  step.planes = planes_for(problem, 0);
  if (!start(step)) return false;
  if (problem.initial && step.rows) pack(panels, problem.initial, step.rows);
  if (problem.initial && step.planes) {
    cuda::copy(problem.initial, step.planes, problem.batch * problem.classes * problem.points);
  }
  for (int64_t iteration = 1; iteration <= problem.iterations; ++iteration) {
    check_interrupt();
    for (const Messenger<T>& messenger : messengers) {
      messenger.send(rows.data(), scratch.data());
    }
    grids.send(step);
    if (iteration < problem.iterations) {
      step.planes = planes_for(problem, iteration);
    } else {
      step.rows = nullptr;
      step.planes = problem.output;
      step.result = problem.result;
    }
    receive(step, messengers);
  }
  return true;
}

template bool run(const MeanField<float>&);
template bool run(const MeanField<double>&);

}  // namespace torchops::crf
