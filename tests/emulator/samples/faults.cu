// Commits the named mistake.
#include <cassert>
#include <functional>
#include <map>

#include "sample.h"

__global__ void write_at(int* target, int index) {
  target[index] = 1;
}

__global__ void copy_vector(const int* source, int* target) {
  *reinterpret_cast<int4*>(target) = __ldg(reinterpret_cast<const int4*>(source));
}

__global__ void diverge() {
  if (threadIdx.x < 32) {
    __syncthreads();
  } else {
    __syncthreads();
  }
}

__global__ void shuffle_in_a_branch() {
  if (threadIdx.x < 16) __shfl_sync(kWholeWarp, 1, 0);
  __syncthreads();
}

__global__ void vote_with_mask(unsigned mask) {
  __ballot_sync(mask, 1);
}

__global__ void read_a_missing_lane(int* target) {
  target[__shfl_down_sync(kWholeWarp, 0, 1)] = 1;
}

__global__ void read_unwritten_shared(int* target) {
  __shared__ int indices[2];
  indices[blockIdx.x] = 0;
  target[indices[1 - blockIdx.x]] = 1;
}

__global__ void read_unwritten_dynamic_shared(int* target) {
  target[*dynamic_shared<int>()] = 1;
}

__global__ void read_a_count_too_early(int* target) {
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  atomicAdd(&count, 1);
  *target = count;
}

__global__ void overwrite_too_early(int* target) {
  __shared__ int value;
  if (threadIdx.x == 0) value = 0;
  __syncthreads();
  *target = value;
  __shfl_sync(kWholeWarp, 0, 0);
  if (threadIdx.x == 0) value = 1;
}

__global__ void divide_and_shift(int* target, int divisor, int distance) {
  *target = 7 / divisor << distance;
}

__global__ void assert_positive(int value) {
  assert(value > 0);
}

__global__ void trap() {
  __trap();
}

void run_sample(const std::string& name) {
  int* memory = allocate<int>(9);
  std::vector<int> on_host(9);
  const Grid one{1, 1};
  constexpr auto kDynamicLimit = cudaFuncAttributeMaxDynamicSharedMemorySize;
  // clang-format off
  const std::map<std::string, std::function<void()>> faults = {
      {"past_the_end", [&] { launch(write_at, one, memory, 9); }},
      {"before_the_start", [&] { launch(write_at, one, memory, -1); }},
      {"after_free", [&] { cudaFree(memory), launch(write_at, one, memory, 0); }},
      {"host_pointer", [&] { launch(write_at, one, on_host.data(), 0); }},
      {"host_access", [&] { *memory = 1; }},
      {"vector_tail", [&] { launch(copy_vector, one, memory + 8, memory); }},
      {"misaligned", [&] { launch(copy_vector, one, memory + 2, allocate<int>(4)); }},
      {"long_fill", [&] { fill_bytes(memory, 0, 10); }},
      {"long_copy", [&] { download(memory, 10); }},
      {"divergent_barrier", [&] { launch(diverge, {1, 64}); }},
      {"deadlock", [&] { launch(shuffle_in_a_branch, {1, 32}); }},
      {"wrong_mask", [&] { launch(vote_with_mask, {1, 32}, 0xffff); }},
      {"missing_lane", [&] { launch(read_a_missing_lane, {1, 20}, memory); }},
      {"unwritten_shared", [&] { launch(read_unwritten_shared, {2, 1}, memory); }},
      {"unwritten_dynamic", [&] { launch(read_unwritten_dynamic_shared, {1, 1, 4}, memory); }},
      {"read_after_atomic", [&] { launch(read_a_count_too_early, {1, 32}, memory); }},
      {"write_after_read", [&] { launch(overwrite_too_early, {1, 32}, memory); }},
      {"zero_divisor", [&] { launch(divide_and_shift, one, memory, 0, 0); }},
      {"long_shift", [&] { launch(divide_and_shift, one, memory, 1, 32); }},
      {"assert", [&] { launch(assert_positive, one, 0); }},
      {"trap", [&] { launch(trap, one); }},
      {"no_threads", [&] { launch(write_at, {1, 0}, memory, 0); }},
      {"many_threads", [&] { launch(write_at, {1, 1025}, memory, 0); }},
      {"much_dynamic", [&] { launch(write_at, {1, 1, 49 << 10}, memory, 0); }},
      {"much_static", [&] { launch(overwrite_too_early, {1, 1, 48 << 10}, memory); }},
      {"more_than_a_t4", [&] { check(cudaFuncSetAttribute(write_at, kDynamicLimit, 65 << 10)); }},
      {"no_room_for_static", [&] {
         check(cudaFuncSetAttribute(overwrite_too_early, kDynamicLimit, 64 << 10));
         launch(overwrite_too_early, one, memory);
       }},
      {"none", [&] {
         check(cudaFuncSetAttribute(write_at, kDynamicLimit, 64 << 10));
         launch(write_at, {1, 1, 64 << 10}, memory, 8);
       }},
  };
  // clang-format on
  faults.at(name)();
}
