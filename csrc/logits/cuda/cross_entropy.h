// What the two directions of cross-entropy share.
#pragma once

#include "logits/cuda/walks.h"

namespace torchops::logits {

// Calls `body.operator()<Stored, Probability>(plan)`, where Probability is Absent for labels.
template <class Body>
void visit_cross_entropy(const CrossEntropy& problem, Body body) {
  const auto with_plan = [&]<class Stored, class Probability>() {
    constexpr int kBytes = sizeof(Stored) + kBytesOf<Probability>;
    const Plan plan = make_plan(problem.geometry, {sizeof(Stored), kBytes, kBytes, false});
    body.template operator()<Stored, Probability>(plan);
  };
  if (problem.probabilities.data) {
    visit_dtype_pair(problem.input.dtype, problem.probabilities.dtype, with_plan);
  } else {
    visit_dtype(problem.input.dtype,
                [&]<class Stored>() { with_plan.template operator()<Stored, Absent>(); });
  }
}

template <class T>
__device__ __forceinline__ T class_weight(const CrossEntropy& problem, int index) {
  return problem.weight ? static_cast<const T*>(problem.weight)[index] : 1;
}

template <class T>
__device__ __forceinline__ T& statistic(const CrossEntropy& problem, Statistic which, int64_t row) {
  return static_cast<T*>(problem.statistics)[which * problem.geometry.rows() + row];
}

// Labels have no probabilities: their own class is accounted for apart.
__device__ __forceinline__ float probability_at(Absent, int) {
  return 0;
}

template <class T, int N>
__device__ __forceinline__ T probability_at(const Values<T, N>& probabilities, int index) {
  return probabilities.at[index];
}

}  // namespace torchops::logits
