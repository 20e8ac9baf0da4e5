// Reads floats, and writes what they become after a round trip through the named 16-bit type.
#include "common/cuda/half.h"
#include "sample.h"

template <class Stored>
__global__ void round_trip(float* values, int count) {
  const int64_t index = global_thread();
  if (index < count) values[index] = widen(narrow<Stored>(values[index]));
}

void run_sample(const std::string& type) {
  std::vector<float> values(1 << 20);
  values.resize(fread(values.data(), sizeof(float), values.size(), stdin));
  float* memory = upload(values);
  launch(type == "float16" ? round_trip<torchops::Float16> : round_trip<torchops::BFloat16>,
         covering(values.size(), 256), memory, values.size());
  fwrite(download(memory, values.size()).data(), sizeof(float), values.size(), stdout);
}
