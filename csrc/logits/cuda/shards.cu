#undef NDEBUG  // Ranks that disagree must stop in a release build too.
#include <cassert>

#include "logits/cuda/team.h"
#include "logits/shards.h"

namespace torchops::logits {
namespace {

constexpr int kPlaceThreads = 256;

// One block. The host's part of the report comes as an argument, which takes no copy of its own.
__global__ void __launch_bounds__(kMaxThreads)
    report_kernel(const __grid_constant__ Report known, Labels labels, int64_t rows,
                  Report* report) {
  static_assert(sizeof(known.text) == kMaxThreads);
  report->text[threadIdx.x] = known.text[threadIdx.x];
  LabelSummary summary;
  for (int64_t row = threadIdx.x; row < rows; row += kMaxThreads) {
    summary.add(labels, row);
  }
  summary.lowest = reduce_neighbours(summary.lowest, kMaxThreads, Min{});
  summary.highest = reduce_neighbours(summary.highest, kMaxThreads, Max{});
  summary.checksum = reduce_neighbours(summary.checksum, kMaxThreads, Sum{});
  if (threadIdx.x > 0) return;
  report->mistake = known.mistake;
  report->digest = known.digest;
  report->classes = known.classes;
  report->weights = known.weights;
  report->labels = summary;
}

template <class T>
__global__ void __launch_bounds__(kPlaceThreads)
    place_kernel(const __grid_constant__ Placing placing) {
  const Place place = placing.locate();
  const bool ranks_make_the_same_call_and_labels_are_in_range = place.is_agreed;
  if (cuda::global_thread() == 0) assert(ranks_make_the_same_call_and_labels_are_in_range);
  if (place.is_agreed) placing.step<T>(place, cuda::global_thread());
}

}  // namespace

void write_report(const Report& known, Labels labels, int64_t rows, Report* report) {
  cuda::launch(report_kernel, {1, kMaxThreads}, known, labels, rows, report);
}

void place_shard(const Placing& placing) {
  visit_compute(placing.weight.dtype, [&]<class T>() {
    cuda::launch(place_kernel<T>, cuda::covering(placing.steps(), kPlaceThreads), placing);
  });
}

}  // namespace torchops::logits
