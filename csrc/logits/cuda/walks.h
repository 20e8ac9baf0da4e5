// What the kernels share: the choice of a walk, and a row's sums gathered over one.
#pragma once

#include "common/cuda/math.h"
#include "logits/cuda/packed_walk.h"
#include "logits/cuda/strided_walk.h"

namespace torchops::logits {

using cuda::Math;

constexpr const Absent* kAbsent = nullptr;

// Launches the instance of a kernel, `kernel_for(Walk*)`, that the plan calls for.
template <class Stored, class KernelFor, class... Arguments>
void launch_walk(const Plan& plan, KernelFor kernel_for, const Arguments&... arguments) {
  constexpr int kSharedBytesWithoutAsking = 47 << 10;
  auto kernel = kernel_for(static_cast<PackedWalk<Stored>*>(nullptr));
  if (plan.kind == WalkKind::kStaged) kernel = kernel_for(static_cast<StridedWalk<true>*>(nullptr));
  if (plan.kind == WalkKind::kStrided)
    kernel = kernel_for(static_cast<StridedWalk<false>*>(nullptr));
  if (plan.shared_bytes > kSharedBytesWithoutAsking) {
    cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                     max_shared_bytes()));
  }
  cuda::launch(kernel, {plan.blocks, plan.threads(), plan.shared_bytes}, plan, arguments...);
}

template <class T, int N>
__device__ __forceinline__ void to_logits(Values<T, N>& values, const ScaleAndCap<T, Math>& map) {
  update(values, [&](T input, int) { return map.scaled(input); });
  if (map.is_capped()) update(values, [&](T scaled, int) { return map.capped(scaled); });
}

template <class T, int N>
__device__ __forceinline__ void add_logits(RowSums<T, Math>& sums, const Values<T, N>& logits) {
  T max = sums.max;
  for_each(logits, [&](T logit, int) { max = fmax(logit, max); });
  sums.raise_max(max);
  T sum = 0;
  for_each(logits, [&](T logit, int) { sum += Math::exp(logit - max); });
  sums.exponentials += sum;
}

// Gives every thread of a team the row's maximum and its sum of exponentials.
template <class T, class Walk>
__device__ __forceinline__ void merge_logits(RowSums<T, Math>& sums, const Walk& walk) {
  sums.raise_max(walk.reduce(sums.max, Max{}));
  sums.exponentials = walk.reduce(sums.exponentials, Sum{});
}

}  // namespace torchops::logits
