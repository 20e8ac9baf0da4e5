#include "common/cuda/reduce.h"

namespace torchops::cuda {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_row(const double* values, int64_t length, T* totals) {
  double sum = 0;
  for (int64_t index = threadIdx.x; index < length; index += kThreads) {
    sum += values[blockIdx.x * length + index];
  }
  sum = block_sum<kThreads>(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] += static_cast<T>(sum);
}

}  // namespace

template <class T>
void add_row_sums(const double* values, int64_t rows, int64_t length, T* totals) {
  launch(sum_row<T>, {rows, kThreads}, values, length, totals);
}

template void add_row_sums(const double*, int64_t, int64_t, float*);
template void add_row_sums(const double*, int64_t, int64_t, double*);

}  // namespace torchops::cuda
