// Shuffles, votes and barriers, against what the CUDA programming guide says of each.
#include <cassert>

#include "sample.h"

__global__ void shuffles() {
  const int lane = threadIdx.x % kWarpSize;
  const int own = threadIdx.x;
  assert(__shfl_sync(kWholeWarp, own, 5) == own - lane + 5);
  assert(__shfl_sync(kWholeWarp, own, 13, 8) == own - lane % 8 + 5);
  assert(__shfl_up_sync(kWholeWarp, own, 3, 16) == (lane % 16 < 3 ? own : own - 3));
  assert(__shfl_down_sync(kWholeWarp, own, 3, 8) == (lane % 8 < 5 ? own + 3 : own));
  assert(__shfl_xor_sync(kWholeWarp, own, 8, 8) == (own & ~8));
  assert(__shfl_xor_sync(kWholeWarp, own + 0.1, 1) == (own ^ 1) + 0.1);
  assert(__shfl_xor_sync(kWholeWarp, (long long)own << 40, 2) == (long long)(own ^ 2) << 40);
  if (lane % 2 == 0) {
    assert(__shfl_sync(0x55555555, own, 2) == own - lane + 2);
  } else {
    assert(__shfl_sync(0xaaaaaaaa, own, 3) == own - lane + 3);
  }
}

__global__ void votes() {
  const int lane = threadIdx.x % kWarpSize;
  assert(__ballot_sync(kWholeWarp, lane % 4 == 3) == 0x88888888);
  assert(__any_sync(kWholeWarp, lane == 7) && !__any_sync(kWholeWarp, 0));
  assert(__all_sync(kWholeWarp, 2) && !__all_sync(kWholeWarp, lane != 7));
  assert(__match_any_sync(kWholeWarp, (unsigned long long)(lane / 4) << 40) == 15u << (lane & ~3));
  assert(__reduce_add_sync(kWholeWarp, lane) == 496);
  assert(__reduce_min_sync(kWholeWarp, lane - 9) == -9);
  assert(__reduce_max_sync(kWholeWarp, unsigned(lane - 9)) == 0xffffffff);
  assert(__syncthreads_count(lane == 0) == 2);
  assert(__syncthreads_or(threadIdx.x == 40) && !__syncthreads_and(threadIdx.x != 40));
}

__global__ void early_returns() {
  __shared__ int values[40];
  if (threadIdx.x >= 40) return;
  values[threadIdx.x] = threadIdx.x;
  __syncwarp();  // Neighbours have written.
  assert(values[threadIdx.x ^ 1] == int(threadIdx.x ^ 1));
  assert(__ballot_sync(kWholeWarp, 1) == (threadIdx.x < 32 ? kWholeWarp : 0xff));
  __syncthreads();
  assert(values[39 - threadIdx.x] == int(39 - threadIdx.x));
}

void run_sample(const std::string&) {
  launch(shuffles, {2, 1024});
  launch(votes, {2, 64});
  launch(early_returns, {20, 70});
  check(cudaStreamSynchronize(stream()));
}
