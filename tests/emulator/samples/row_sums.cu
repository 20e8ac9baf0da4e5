// Block-wide sums through both kinds of shared memory, launched from several host threads.
#include <future>

#include "sample.h"

constexpr int kThreads = 96;
constexpr int kWarps = kThreads / kWarpSize;

__global__ void sum_rows(const float4* rows, int row_count, int columns, float* sums) {
  __shared__ float warp_sums[kWarps];
  float4* staged = dynamic_shared<float4>();
  for (int row = blockIdx.x; row < row_count; row += gridDim.x) {
    for (int column = threadIdx.x; column < columns; column += kThreads) {
      staged[columns - 1 - column] = rows[row * columns + column];
    }
    __syncthreads();  // The row is staged.
    float sum = 0;
    for (int own = threadIdx.x; own < columns; own += kThreads) {
      sum += staged[own].x + staged[own].y + staged[own].z + staged[own].w;
    }
    for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    }
    if (threadIdx.x % kWarpSize == 0) warp_sums[threadIdx.x / kWarpSize] = sum;
    __syncthreads();  // The warps' sums are ready.
    if (threadIdx.x == 0) sums[row] = warp_sums[0] + warp_sums[1] + warp_sums[2];
  }
}

void sum_and_compare(int columns) {
  constexpr int kRows = 7;
  std::vector<float4> rows;
  std::vector<float> expected(kRows);
  for (int index = 0; index < kRows * columns; ++index) {
    rows.push_back(make_float4(index, 1, 2, 3));
    expected[index / columns] += index + 6;
  }
  float* sums = allocate<float>(kRows);
  const int shared_bytes = columns * sizeof(float4);
  launch(sum_rows, {3, kThreads, shared_bytes}, upload(rows), kRows, columns, sums);
  expect(download(sums, kRows) == expected, "row sums");
}

void run_sample(const std::string&) {
  std::vector<std::future<void>> callers;
  for (const int columns : {200, 1, 96, 333}) {
    callers.push_back(std::async(std::launch::async, sum_and_compare, columns));
  }
  for (auto& caller : callers) {
    caller.get();
  }
}
