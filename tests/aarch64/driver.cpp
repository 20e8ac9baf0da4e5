// Runs one kernel, forward and backward, without torch: `driver KERNEL NAME=NUMBER...`.
// Each array is a file in the working folder, which is mapped and so takes the results.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <string>

#include "common/runtime.h"
#include "crf/mean_field.h"
#include "lattice/build.h"
#include "lattice/filter.h"
#include "logits/kernels.h"

namespace torchops {
namespace {

std::map<std::string, double> numbers;

double real(const char* name) {
  return numbers.at(name);
}

int whole(const char* name) {
  return static_cast<int>(real(name));
}

DType dtype(const char* name) {
  return static_cast<DType>(whole(name));
}

// Null if there is no such file.
template <class T = void>
T* array(const char* name) {
  const int file = open(name, O_RDWR);
  if (file < 0) return nullptr;
  const size_t bytes = lseek(file, 0, SEEK_END);
  return static_cast<T*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
}

// Lives until the process ends.
template <class T>
T* scratch(int64_t count) {
  static std::vector<Buffer<T>> buffers;
  return buffers.emplace_back(count).data();
}

Channels channels(const char* name, DType type, int count, bool is_last) {
  const int64_t points = whole("points");
  return {array(name), type, count, count * points, is_last ? 1 : points, is_last ? count : 1};
}

template <class T>
lattice::Filter<T> build_filter() {
  const DType type = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;
  lattice::Topology topology{whole("dims"), whole("batch"), {whole("points"), 0}};
  const int64_t corners = topology.corner_count();
  topology.corners = scratch<int32_t>(corners);
  const lattice::PointSet points{channels("pos", type, topology.dims, false),
                                 array<uint8_t>("mask"), scratch<T>(corners), type,
                                 scratch<uint8_t>(corners)};
  lattice::PointSet no_queries = points;
  no_queries.mask = nullptr;
  lattice::build(topology, {points, no_queries}, true, {scratch<int32_t>, scratch<int32_t>});
  const lattice::Side<T> side{lattice::kPoints, static_cast<T*>(points.weights), points.ranks};
  return {topology, side, side, 1, false, whole("normalize") != 0, static_cast<T>(real("scale"))};
}

template <class T>
void filter() {
  const auto filter = build_filter<T>();
  const auto values = [](const char* name) {
    return channels(name, dtype("dtype"), whole("channels"), whole("channels_last"));
  };
  T* kept = scratch<T>(filter.kept_size(whole("channels")));
  T* gain = filter.normalize ? scratch<T>(whole("batch") * whole("points")) : nullptr;
  filter.forward(values("data"), values("output"), kept, gain);
  const Channels grad_data = values("grad_data");
  T* grad_pos = array<T>("grad_pos");
  filter.backward(values("upstream"), values("data"), kept, gain, {&grad_data, grad_pos, grad_pos});
}

template <class T>
bool mean_field() {
  const auto filter = build_filter<T>();
  const crf::Coupling<T> coupling{array<T>("factor"), array<T>("factor"), whole("points"),
                                  array<T>("compatibility"), whole("is_matrix") != 0};
  const crf::Term<T> term{coupling, filter.topology, filter.source.weights, filter.scale};
  return crf::run<T>({whole("batch"),
                      whole("classes"),
                      whole("points"),
                      array<T>("logits"),
                      nullptr,
                      array<T>("output"),
                      crf::Result::kLog,
                      nullptr,
                      whole("iterations"),
                      {term}});
}

logits::Geometry geometry() {
  return {whole("outer"), whole("classes"), whole("inner")};
}

logits::Source source(const char* name) {
  return {array(name), dtype("dtype")};
}

logits::Sink sink(const char* name) {
  return {array(name), dtype("dtype")};
}

void softmax() {
  logits::softmax(geometry(), whole("log"), source("input"), sink("output"));
  logits::softmax_backward(geometry(), whole("log"), source("output"), source("upstream"),
                           sink("grad_input"));
}

void cross_entropy() {
  const logits::CrossEntropy problem{
      .geometry = geometry(),
      .input = source("input"),
      .labels = {array("labels"), 8, -100},
      .probabilities = source("probabilities"),
      .weight = array("weight"),
      .reduction = logits::Reduction::kNone,
      .label_smoothing = real("label_smoothing"),
      .z_loss = real("z_loss"),
      .softcap = real("softcap"),
      .logit_scale = real("logit_scale"),
      .statistics = scratch<double>((logits::kPull + 1) * geometry().rows()),
      .divisor = scratch<double>(1)};
  logits::cross_entropy(problem, sink("output"));
  logits::cross_entropy_backward(problem, source("upstream"), sink("grad_input"), {});
}

bool run(const std::string& kernel) {
  const bool is_double = dtype("dtype") == DType::kFloat64;
  if (kernel == "mean_field") return is_double ? mean_field<double>() : mean_field<float>();
  const std::map<std::string, void (*)()> kernels = {
      {"filter", is_double ? filter<double> : filter<float>},
      {"softmax", softmax},
      {"cross_entropy", cross_entropy}};
  kernels.at(kernel)();
  return true;
}

}  // namespace
}  // namespace torchops

int main(int count, char** words) {
  for (int index = 2; index < count; ++index) {
    const std::string word = words[index];
    const size_t equals = word.find('=');
    torchops::numbers[word.substr(0, equals)] = std::stod(word.substr(equals + 1));
  }
  return torchops::run(words[1]) ? 0 : 1;
}
