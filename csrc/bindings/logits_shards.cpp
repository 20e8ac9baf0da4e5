// How ranks agree on a sharded loss. torchops/logits/_shard_operators.py declares the operators.
#include <tuple>

#include "bindings/logits_layout.h"
#include "logits/shards.h"

namespace torchops::logits {
namespace {

constexpr int64_t kReportWords = sizeof(Report) / sizeof(int64_t);

Tensor dense_labels(const Tensor& labels) {
  require(labels.dim() == 1, "expected one label a row");
  return Arrangement::contiguous(shape_of(labels)).fit(labels);
}

struct ReportInputs : Named {
  Tensor labels = next<Tensor>();
  int64_t ignore_index = next<int64_t>();
  int64_t mistake = next<int64_t>();
  int64_t digest = next<int64_t>();
  int64_t classes = next<int64_t>();
  int64_t weights = next<int64_t>();
  std::string text = next<std::string>();
};

Tensor run_report(ReportInputs& inputs) {
  const OnDeviceOf guard(inputs.labels);
  const Tensor labels = dense_labels(inputs.labels);
  Report known{inputs.mistake, inputs.digest, inputs.classes, inputs.weights};
  inputs.text.copy(known.text, sizeof(known.text));
  const Tensor report = allocate({1, kReportWords}, ScalarType::Long);
  write_report(known, labels_of(labels, inputs.ignore_index), labels.numel(),
               pointer<Report>(report));
  return report;
}

struct PlaceInputs : Named {
  Tensor reports = next<Tensor>();
  int64_t rank = next<int64_t>();
  OptionalTensor labels = next<OptionalTensor>();
  int64_t ignore_index = next<int64_t>();
  OptionalTensor weight = next<OptionalTensor>();
  int64_t classes = next<int64_t>();
};

std::tuple<Tensor, Tensor, Tensor> run_place(PlaceInputs& inputs) {
  const OnDeviceOf guard(inputs.reports);
  require(inputs.reports.scalar_type() == ScalarType::Long && inputs.reports.dim() == 2 &&
              inputs.rank >= 0 && inputs.rank < inputs.reports.size(0) && inputs.classes >= 0,
          "expected a report from each rank");
  const int64_t ranks = inputs.reports.size(0);
  const Tensor reports = Arrangement::contiguous({ranks, kReportWords}).fit(inputs.reports);
  Placing placing{.reports = pointer<const Report>(reports),
                  .ranks = static_cast<int>(ranks),
                  .rank = static_cast<int>(inputs.rank),
                  .weights = kNoWeight,
                  .classes = inputs.classes};
  OptionalTensor labels;
  if (inputs.labels) {
    require_same_device(reports, *inputs.labels);
    labels = dense_labels(*inputs.labels);
    placing.labels = labels_of(*labels, inputs.ignore_index);
    placing.rows = labels->numel();
  }
  OptionalTensor weight;
  if (inputs.weight) {
    require_same_device(reports, *inputs.weight);
    weight = Arrangement::contiguous({inputs.weight->numel()}).fit(*inputs.weight);
    require(weight->scalar_type() == compute_type(*weight), "expected float32 or float64");
    placing.weight = source(*weight);
    placing.weights = weight->numel();
  }
  const Tensor own_labels = allocate({placing.rows}, ScalarType::Long);
  const Tensor own_weight =
      weight ? allocate({inputs.classes}, weight->scalar_type()) : allocate({0}, ScalarType::Float);
  const Tensor all_classes = allocate({}, ScalarType::Long);
  placing.own_labels = pointer<int64_t>(own_labels);
  placing.own_weight = own_weight.mutable_data_ptr();
  placing.all_classes = pointer<int64_t>(all_classes);
  place_shard(placing);
  return {own_labels, own_weight, all_classes};
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("shard_report", boxed<run_report>);
  m.impl("shard_place", boxed<run_place>);
}

}  // namespace torchops::logits
