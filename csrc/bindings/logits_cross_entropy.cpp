// Cross-entropy's operators. torchops/logits/_loss_operator.py declares them.
#include <tuple>

#include "bindings/logits_layout.h"

namespace torchops::logits {
namespace {

struct LossOptions : Named {
  int64_t ignore_index = next<int64_t>();
  int64_t reduction = next<int64_t>();
  double label_smoothing = next<double>();
  double z_loss = next<double>();
  double softcap = next<double>();
  double logit_scale = next<double>();

  void apply_to(CrossEntropy& problem) const {
    require(reduction >= 0 && reduction <= 2, "unknown reduction");
    problem.reduction = static_cast<Reduction>(reduction);
    problem.label_smoothing = label_smoothing;
    problem.z_loss = z_loss;
    problem.softcap = softcap;
    problem.logit_scale = logit_scale;
  }
};

struct Problem : Named {
  Tensor input = next<Tensor>();
  Tensor target = next<Tensor>();
  OptionalTensor weight = next<OptionalTensor>();
  LossOptions options = next<LossOptions>();
};

// The arguments that forward and backward share, fitted to the kernels and kept alive for them.
struct Operands {
  OnDeviceOf guard;
  Layout layout;
  Arrangement rows;
  Tensor input;
  Tensor target;
  OptionalTensor weight;
  CrossEntropy problem{};

  // All full-size tensors share one geometry, so the input keeps its gaps only if it is the only
  // one.
  Operands(const Problem& given, bool makes_gradient)
      : guard(given.input),
        layout(given.input, given.input.dim() > 1,
               holds_labels(given.target) && !makes_gradient ? row_gap(given.input) : 0),
        rows(layout.working.without(given.input.dim() > 1)),
        input(layout.geometry.gap ? given.input : layout.fit(given.input)),
        target(holds_labels(given.target) ? rows.fit(given.target) : layout.fit(given.target)) {
    const LossOptions& options = given.options;
    require_same_device(input, given.target);
    require(layout.geometry.classes > 0, "expected at least one class");
    if (holds_labels(target)) {
      problem.labels = labels_of(target, options.ignore_index);
    } else {
      if (float_dtype(target) != float_dtype(input)) {
        target = converted(target, compute_type(input));
      }
      problem.probabilities = source(target);
    }
    if (given.weight) weight = fit_numbers(*given.weight, {layout.geometry.classes});
    problem.geometry = layout.geometry;
    problem.input = source(input);
    problem.weight = pointer<const void>(weight);
    options.apply_to(problem);
  }

  void make_shard(const Tensor& all_classes) {
    require_same_device(input, all_classes);
    require(all_classes.scalar_type() == ScalarType::Long && all_classes.numel() == 1,
            "expected one int64 for the number of classes");
    problem.all_classes = pointer<const int64_t>(all_classes);
  }

  Tensor converted(const Tensor& full_size, ScalarType type) const {
    if (full_size.scalar_type() == type) return full_size;
    Tensor copy = layout.working.empty(type);
    torch::stable::copy_(copy, full_size);
    return copy;
  }

  Tensor fit_numbers(const Tensor& numbers, const Shape& sizes) const {
    require_same_device(input, numbers);
    require(numbers.scalar_type() == compute_type(input), "expected the input's compute dtype");
    return Arrangement::contiguous(sizes).fit(numbers);
  }

  // Not `saves_pull`: the labels of no rows have a null pointer too.
  Shape statistics_sizes() const {
    const bool dense = !holds_labels(target) || problem.label_smoothing != 0 || problem.is_shard();
    return {dense ? kPull + 1 : kPull, layout.geometry.rows()};
  }

  Arrangement losses() const {
    return problem.reduction == Reduction::kNone ? rows : Arrangement::contiguous({});
  }
};

struct Inputs : Named {
  Problem problem = next<Problem>();
  bool widen = next<bool>();
};

std::tuple<Tensor, Tensor, Tensor> run_forward(Inputs& inputs) {
  Operands operands(inputs.problem, false);
  const Tensor& input = operands.input;
  const Tensor loss =
      operands.losses().empty(inputs.widen ? compute_type(input) : input.scalar_type());
  const Tensor statistics = allocate(operands.statistics_sizes(), compute_type(input));
  const Tensor divisor = allocate({}, compute_type(input));
  operands.problem.statistics = statistics.mutable_data_ptr();
  operands.problem.divisor = divisor.mutable_data_ptr();
  cross_entropy(operands.problem, sink(loss));
  return {Arrangement::contiguous(shape_of(loss)).fit(loss), statistics, divisor};
}

struct ShardInputs : Named {
  Problem problem = next<Problem>();
  Tensor all_classes = next<Tensor>();
};

Tensor run_shard(ShardInputs& inputs) {
  Operands operands(inputs.problem, false);
  operands.make_shard(inputs.all_classes);
  const Tensor sums =
      allocate({1, kShardSums, operands.layout.geometry.rows()}, compute_type(operands.input));
  operands.problem.statistics = sums.mutable_data_ptr();
  cross_entropy(operands.problem, Sink{});
  return sums;
}

struct MergeInputs : Named {
  Tensor sums = next<Tensor>();
  LossOptions options = next<LossOptions>();
  bool has_labels = next<bool>();
};

std::tuple<Tensor, Tensor, Tensor> run_merge(MergeInputs& inputs) {
  const OnDeviceOf guard(inputs.sums);
  const ScalarType type = compute_type(inputs.sums);
  const Shape sizes = shape_of(inputs.sums);
  require(sizes.size() == 3 && sizes[0] > 0 && sizes[1] == kShardSums &&
              inputs.sums.scalar_type() == type,
          "expected each rank's sums, in float32 or float64");
  const Tensor sums = Arrangement::contiguous(sizes).fit(inputs.sums);
  CrossEntropy problem{.geometry = {sizes[2], 1, 1}, .input = source(sums)};
  inputs.options.apply_to(problem);
  const Tensor loss =
      allocate(problem.reduction == Reduction::kNone ? Shape{sizes[2]} : Shape{}, type);
  const Tensor statistics = allocate({kPull + 1, sizes[2]}, type);
  const Tensor divisor = allocate({}, type);
  problem.statistics = statistics.mutable_data_ptr();
  problem.divisor = divisor.mutable_data_ptr();
  merge_shards(problem, sums.const_data_ptr(), sizes[0], inputs.has_labels, sink(loss));
  return {loss, statistics, divisor};
}

struct BackwardInputs : Named {
  Problem problem = next<Problem>();
  Tensor statistics = next<Tensor>();
  Tensor divisor = next<Tensor>();
  Tensor upstream = next<Tensor>();
  bool for_target = next<bool>();
  OptionalTensor all_classes = next<OptionalTensor>();
};

// Returns the gradient of the input, or with kInPlace writes it over the input and returns an
// empty tensor; then the gradient of the target, which is empty unless `for_target`.
template <bool kInPlace>
std::tuple<Tensor, Tensor> run_backward(BackwardInputs& inputs) {
  Operands operands(inputs.problem, !kInPlace);
  if (inputs.all_classes) operands.make_shard(*inputs.all_classes);
  Tensor& input = inputs.problem.input;
  const Tensor& target = inputs.problem.target;
  const bool for_target = inputs.for_target;
  require(!(for_target && holds_labels(target)), "labels have no gradient");
  require_same_device(input, inputs.upstream);
  const Layout& layout = operands.layout;
  const Tensor statistics = operands.fit_numbers(inputs.statistics, operands.statistics_sizes());
  const Tensor divisor = operands.fit_numbers(inputs.divisor, {});
  const Tensor upstream = operands.losses().fit(inputs.upstream);
  operands.problem.statistics = const_cast<void*>(statistics.const_data_ptr());
  operands.problem.divisor = const_cast<void*>(divisor.const_data_ptr());

  const bool is_copy = operands.input.const_data_ptr() != input.const_data_ptr();
  const Tensor grad_input =
      kInPlace || is_copy ? operands.input : layout.working.empty(input.scalar_type());
  const Tensor grad_target = for_target ? layout.working.empty(operands.target.scalar_type())
                                        : allocate({0}, input.scalar_type());
  if (input.numel() > 0) {
    cross_entropy_backward(operands.problem, source(upstream), sink(grad_input),
                           for_target ? sink(grad_target) : Sink{});
  }
  if (kInPlace && is_copy) torch::stable::copy_(input, grad_input);
  return {kInPlace ? allocate({0}, input.scalar_type()) : layout.results.fit(grad_input),
          for_target ? layout.results.fit(operands.converted(grad_target, target.scalar_type()))
                     : grad_target};
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("cross_entropy", boxed<run_forward>);
  m.impl("cross_entropy_shard", boxed<run_shard>);
  m.impl("cross_entropy_merge", boxed<run_merge>);
  m.impl("cross_entropy_backward", boxed<run_backward<false>>);
  m.impl("cross_entropy_backward_", boxed<run_backward<true>>);
}

}  // namespace torchops::logits
