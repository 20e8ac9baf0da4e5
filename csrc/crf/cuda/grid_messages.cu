#include "common/cuda/launch.h"
#include "crf/cuda/grid_messages.h"

namespace torchops::crf {
namespace {

constexpr int kThreads = 256;

// A thread for each class of each point.
template <class T>
__global__ void __launch_bounds__(kThreads)
    mix_classes(Coupling<T> coupling, int64_t count, int classes, int64_t points,
                const T* __restrict__ filtered, bool accumulate, T* __restrict__ messages) {
  const int64_t index = cuda::global_thread();
  if (index >= count) return;
  const int64_t point = index % points;
  const int64_t label = index / points % classes;
  const int64_t item = index / points / classes;
  T sum = 0;
  if (coupling.is_matrix) {
    const T* column = filtered + item * classes * points + point;
    for (int other = 0; other < classes; ++other) {
      sum += coupling.compatibility[label * classes + other] * column[other * points];
    }
  } else {
    sum = coupling.compatibility[label] * filtered[index];
  }
  const T factor = coupling.receiving[item * coupling.factor_stride + point];
  messages[index] = (accumulate ? messages[index] : 0) + factor * sum;
}

}  // namespace

template <class T>
GridMessages<T>::GridMessages(const MeanField<T>& problem) : problem_(problem) {
  for (size_t term = 0; term < problem.grid_terms.size(); ++term) {
    filtered_.emplace_back(problem.batch * problem.classes * problem.points);
  }
}

template <class T>
void GridMessages<T>::send(Update<T>& step) const {
  for (size_t term = 0; term < filtered_.size(); ++term) {
    problem_.grid_terms[term].filter(problem_.planes(step.planes),
                                     problem_.planes(filtered_[term].data()));
  }
  step.grid = {};
  step.has_collected = false;
  const int64_t count = problem_.batch * problem_.classes * problem_.points;
  for (size_t term = 0; term < filtered_.size(); ++term) {
    const Coupling<T>& coupling = problem_.grid_terms[term];
    const T* filtered = filtered_[term].data();
    if (!coupling.is_matrix && !step.grid.filtered) {
      step.grid = {filtered, {coupling.receiving, coupling.factor_stride}, coupling.compatibility};
      continue;
    }
    cuda::launch(mix_classes<T>, cuda::covering(count, kThreads), coupling, count, problem_.classes,
                 problem_.points, filtered, step.has_collected, problem_.output);
    step.has_collected = true;
  }
}

template class GridMessages<float>;
template class GridMessages<double>;

}  // namespace torchops::crf
