// Each sample is an ordinary CUDA program that checks its own results.
#pragma once

#include <cstdio>
#include <vector>

#include "common/cuda/dynamic_shared.h"
#include "common/cuda/launch.h"

using namespace torchops::cuda;

void* torchops::current_stream() {
  return nullptr;
}

template <class T>
T* allocate(size_t count) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, count * sizeof(T)));
  return static_cast<T*>(memory);
}

template <class T>
T* upload(const std::vector<T>& values) {
  T* memory = allocate<T>(values.size());
  check(cudaMemcpyAsync(memory, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  return memory;
}

template <class T>
std::vector<T> download(const T* memory, size_t count) {
  std::vector<T> values(count);
  check(cudaMemcpyAsync(values.data(), memory, count * sizeof(T), cudaMemcpyDeviceToHost));
  check(cudaStreamSynchronize(stream()));
  return values;
}

inline void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("wrong result: ") + what);
}

void run_sample(const std::string& argument);

int main(int count, char** arguments) {
  try {
    run_sample(count > 1 ? arguments[1] : "");
  } catch (const std::exception& error) {
    fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
