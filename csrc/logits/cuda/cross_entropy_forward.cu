// One read of the logits. Each block leaves the totals of its rows, and a second kernel adds those
// up in a fixed order: no atomics, and no wait for the host.
#undef NDEBUG  // A label out of range must stop the kernel in a release build too.
#include <cassert>

#include "logits/cuda/cross_entropy.h"

namespace torchops::logits {
namespace {

template <class T>
__device__ __forceinline__ void store_number(Sink sink, int64_t index, T value) {
  if (sink.dtype == DType::kFloat16) {
    sink.as<Float16>()[index] = cuda::narrow<Float16>(value);
  } else if (sink.dtype == DType::kBFloat16) {
    sink.as<BFloat16>()[index] = cuda::narrow<BFloat16>(value);
  } else {
    sink.as<T>()[index] = value;
  }
}

// Returns the row's label, kIgnored or kElsewhere.
__device__ __forceinline__ int checked_label(const CrossEntropy& problem, int64_t row) {
  const int64_t label = problem.labels[row];
  if (label == problem.labels.ignored) return kIgnored;
  const bool target_is_a_class_index = problem.is_class(label);
  assert(target_is_a_class_index);
  return target_is_a_class_index ? static_cast<int>(label) : kIgnored;
}

// Stores a row's statistics, and returns its loss.
template <class T>
__device__ __forceinline__ T finish_row(const CrossEntropy& problem, const Loss<T, Math>& loss,
                                        int64_t row, const RowSums<T, Math>& sums, bool counted) {
  const T log_sum = Math::log(sums.exponentials);
  statistic<T>(problem, kMaximum, row) = counted ? sums.max : 0;
  statistic<T>(problem, kLogSum, row) = counted ? log_sum : 0;
  if (problem.has_dense_target()) {
    const T pull = loss.pull(sums.shares, sums.target_weight, sums.max, log_sum);
    statistic<T>(problem, kPull, row) = counted ? pull : 0;
  }
  return counted ? loss.row_loss(sums, log_sum) : 0;
}

// A row that does not count gets sums that merge to a loss of 0.
template <class T>
__device__ __forceinline__ void store_shard_sums(const CrossEntropy& problem, int64_t row,
                                                 const RowSums<T, Math>& sums, bool counted) {
  const T lines[kShardSums] = {sums.max, sums.exponentials, sums.shortfall, sums.shares,
                               sums.target_weight};
#pragma unroll
  for (int line = 0; line < kShardSums; ++line) {
    static_cast<T*>(problem.statistics)[line * problem.geometry.rows() + row] =
        counted ? lines[line] : T(line == 1);
  }
}

template <class Walk, class Stored, class Probability, class T = Compute<Stored>>
__global__ void __launch_bounds__(max_threads(sizeof(Stored)), 1)
    cross_entropy_kernel(const __grid_constant__ Plan plan,
                         const __grid_constant__ CrossEntropy problem, const Loss<T, Math> of_host,
                         Sink row_losses, Totals* block_totals) {
  constexpr bool kSoft = kIsPresent<Probability>;
  const bool dense = kSoft || problem.has_dense_target();
  const Loss<T, Math> loss = of_host.on_device(problem);
  Walk walk(plan);
  const Stored* const input = walk.read(problem.input.as<Stored>());
  const Probability* const target = walk.read(problem.probabilities.as<Probability>());
  const int label = !kSoft && walk.has_row() ? checked_label(problem, walk.row()) : kIgnored;
  const bool counted = kSoft ? walk.has_row() : label != kIgnored;
  if (!counted) walk.skip_row();
  walk.wait();

  // Loaded early, to be in flight along with the row.
  const bool holds_label = label >= 0 && walk.leads_row();
  const T label_input = holds_label ? walk.load(input, label) : 0;
  const T label_weight = holds_label ? class_weight<T>(problem, label) : 0;

  RowSums<T, Math> sums{kLowest<T>};
  walk.each(input, target, [&](int first, auto logits, auto probabilities) {
    to_logits(logits, loss);
    add_logits(sums, logits);
    if (!dense) return;
    for_each(logits, [&](T logit, int i) {
      const T weight = class_weight<T>(problem, first + i);
      const T probability = probability_at(probabilities, i);
      sums.add_share(loss.share(weight, probability), logit);
      if (kSoft) sums.target_weight += weight * probability;
    });
  });
  merge_logits(sums, walk);
  if (dense) {
    sums.shortfall = walk.reduce(sums.shortfall, Sum{});
    sums.shares = walk.reduce(sums.shares, Sum{});
  }
  if (kSoft) sums.target_weight = walk.reduce(sums.target_weight, Sum{});

  if (holds_label) sums.add_label(loss, label_weight, loss.logit(label_input));
  if (problem.is_shard()) {
    if (walk.leads_row()) store_shard_sums(problem, walk.row(), sums, counted);
    return;
  }

  T row_loss = 0;
  T divisor = 0;
  if (walk.leads_row()) {
    row_loss = finish_row(problem, loss, walk.row(), sums, counted);
    divisor = kSoft ? 1 : label_weight;
    if (!block_totals) store_number(row_losses, walk.row(), row_loss);
  }

  if (!block_totals) {
    if (cuda::global_thread() == 0) *static_cast<T*>(problem.divisor) = 1;
    return;
  }
  if (plan.log2_rows > 0) {
    row_loss = reduce_neighbours(row_loss, blockDim.x, Sum{});
    divisor = reduce_neighbours(divisor, blockDim.x, Sum{});
  }
  if (threadIdx.x == 0) block_totals[blockIdx.x] = {row_loss, divisor};
}

constexpr int kMergeThreads = 256;

template <class T>
__global__ void __launch_bounds__(kMergeThreads, 1)
    merge_kernel(const __grid_constant__ CrossEntropy problem, const Loss<T, Math> loss,
                 const T* shards, int ranks, bool has_labels, T* row_losses, Totals* block_totals) {
  const int64_t rows = problem.geometry.rows();
  const int64_t row = cuda::global_thread();
  T row_loss = 0;
  T divisor = 0;
  if (row < rows) {
    const auto sums =
        merged_sums<T, Math>(ranks, [&](int64_t line) { return shards[line * rows + row]; });
    row_loss = finish_row(problem, loss, row, sums, true);
    divisor = has_labels ? sums.target_weight : 1;
    if (problem.reduction == Reduction::kNone) row_losses[row] = row_loss;
  }
  row_loss = reduce_neighbours(row_loss, kMergeThreads, Sum{});
  divisor = reduce_neighbours(divisor, kMergeThreads, Sum{});
  if (threadIdx.x == 0) block_totals[blockIdx.x] = {row_loss, divisor};
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads)
    total_kernel(const Totals* block_totals, int64_t blocks, Reduction reduction, Sink loss,
                 T* divisor) {
  Totals totals{};
#pragma unroll 8
  for (int64_t block = threadIdx.x; block < blocks; block += kMaxThreads) {
    const Totals part = block_totals[block];
    totals.loss += part.loss;
    totals.divisor += part.divisor;
  }
  totals.loss = reduce_neighbours(totals.loss, kMaxThreads, Sum{});
  totals.divisor = reduce_neighbours(totals.divisor, kMaxThreads, Sum{});
  if (threadIdx.x > 0) return;
  if (reduction != Reduction::kNone) {
    store_number<T>(loss, 0, reduced(totals.loss, totals.divisor, reduction));
  }
  *divisor = reduction == Reduction::kMean ? totals.divisor : 1;
}

void finish(const CrossEntropy& problem, const Totals* block_totals, int64_t blocks, Sink loss) {
  visit_compute(problem.input.dtype, [&]<class T>() {
    cuda::launch(total_kernel<T>, {1, kMaxThreads}, block_totals, blocks, problem.reduction, loss,
                 static_cast<T*>(problem.divisor));
  });
}

}  // namespace

void cross_entropy(const CrossEntropy& problem, Sink loss) {
  if (problem.geometry.rows() == 0) {
    if (!problem.is_shard()) finish(problem, nullptr, 0, loss);
    return;
  }
  visit_cross_entropy(problem, [&]<class Stored, class Probability>(const Plan& plan) {
    const bool reduces = problem.reduction != Reduction::kNone && !problem.is_shard();
    const auto block_totals = reduces ? Buffer<Totals>(plan.blocks) : Buffer<Totals>();
    launch_walk<Stored>(
        plan, []<class Walk>(Walk*) { return cross_entropy_kernel<Walk, Stored, Probability>; },
        problem, Loss<Compute<Stored>, Math>(problem), loss, block_totals.data());
    if (reduces) finish(problem, block_totals.data(), plan.blocks, loss);
  });
}

void merge_shards(const CrossEntropy& problem, const void* sums, int ranks, bool has_labels,
                  Sink loss) {
  const cuda::Grid grid = cuda::covering(problem.geometry.rows(), kMergeThreads);
  const Buffer<Totals> block_totals(grid.blocks);
  visit_compute(loss.dtype, [&]<class T>() {
    cuda::launch(merge_kernel<T>, grid, problem, Loss<T, Math>(problem),
                 static_cast<const T*>(sums), ranks, has_labels, loss.as<T>(), block_totals.data());
  });
  finish(problem, block_totals.data(), grid.blocks, loss);
}

}  // namespace torchops::logits
