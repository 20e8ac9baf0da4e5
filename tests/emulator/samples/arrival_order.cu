// Prints the order in which threads ran, for two launches.
#include "sample.h"

__global__ void queue_up(int* length, int* queue) {
  queue[atomicAdd(length, 1)] = global_thread();
}

void run_sample(const std::string&) {
  for (int round = 0; round < 2; ++round) {
    int* queue = allocate<int>(256);
    launch(queue_up, {8, 32}, upload<int>({0}), queue);
    for (const int thread : download(queue, 256)) {
      printf("%d ", thread);
    }
    printf("\n");
  }
}
