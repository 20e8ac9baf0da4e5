// Cross-entropy's operators. torchops/logits/_operators.py has their schemas.
#include <tuple>

#include "bindings/logits_layout.h"

namespace torchops::logits {
namespace {

bool holds_labels(const Tensor& target) {
  const ScalarType type = target.scalar_type();
  return type == ScalarType::Long || type == ScalarType::Int || type == ScalarType::Short ||
         type == ScalarType::Byte;
}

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
  Operands(const Tensor& any_input, const Tensor& any_target, const OptionalTensor& any_weight,
           int64_t ignore_index, int64_t reduction, double label_smoothing, double z_loss,
           double softcap, double logit_scale, bool makes_gradient)
      : guard(any_input),
        layout(any_input, any_input.dim() > 1,
               holds_labels(any_target) && !makes_gradient ? row_gap(any_input) : 0),
        rows(layout.working.without(any_input.dim() > 1)),
        input(layout.geometry.gap ? any_input : layout.fit(any_input)),
        target(holds_labels(any_target) ? rows.fit(any_target) : layout.fit(any_target)) {
    require_same_device(input, any_target);
    require(layout.geometry.classes > 0, "expected at least one class");
    require(reduction >= 0 && reduction <= 2, "unknown reduction");
    if (holds_labels(target)) {
      problem.labels = {target.const_data_ptr(), static_cast<int>(target.element_size()),
                        ignore_index};
    } else {
      if (float_dtype(target) != float_dtype(input)) {
        target = converted(target, compute_type(input));
      }
      problem.probabilities = source(target);
    }
    if (any_weight) weight = fit_numbers(*any_weight, {layout.geometry.classes});
    problem.geometry = layout.geometry;
    problem.input = source(input);
    problem.weight = pointer<const void>(weight);
    problem.reduction = static_cast<Reduction>(reduction);
    problem.label_smoothing = label_smoothing;
    problem.z_loss = z_loss;
    problem.softcap = softcap;
    problem.logit_scale = logit_scale;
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

  // Not `has_dense_target`: the labels of no rows have a null pointer too.
  Shape statistics_sizes() const {
    const bool dense = !holds_labels(target) || problem.label_smoothing != 0;
    return {dense ? kPull + 1 : kPull, layout.geometry.rows()};
  }

  Arrangement losses() const {
    return problem.reduction == Reduction::kNone ? rows : Arrangement::contiguous({});
  }
};

std::tuple<Tensor, Tensor, Tensor> run_forward(Tensor input, Tensor target, OptionalTensor weight,
                                               int64_t ignore_index, int64_t reduction,
                                               double label_smoothing, double z_loss,
                                               double softcap, double logit_scale, bool widen) {
  Operands operands(input, target, weight, ignore_index, reduction, label_smoothing, z_loss,
                    softcap, logit_scale, false);
  const Tensor loss = operands.losses().empty(widen ? compute_type(input) : input.scalar_type());
  const Tensor statistics = allocate(operands.statistics_sizes(), compute_type(input));
  const Tensor divisor = allocate({}, compute_type(input));
  operands.problem.statistics = statistics.mutable_data_ptr();
  operands.problem.divisor = divisor.mutable_data_ptr();
  cross_entropy(operands.problem, sink(loss));
  return {Arrangement::contiguous(shape_of(loss)).fit(loss), statistics, divisor};
}

// Returns the gradient of the input, or with kInPlace writes it over the input and returns an
// empty tensor; then the gradient of the target, which is empty unless `for_target`.
template <bool kInPlace>
std::tuple<Tensor, Tensor> run_backward(Tensor input, Tensor target, OptionalTensor weight,
                                        int64_t ignore_index, int64_t reduction,
                                        double label_smoothing, double z_loss, double softcap,
                                        double logit_scale, Tensor any_statistics,
                                        Tensor any_divisor, Tensor any_upstream, bool for_target) {
  Operands operands(input, target, weight, ignore_index, reduction, label_smoothing, z_loss,
                    softcap, logit_scale, !kInPlace);
  require(!(for_target && holds_labels(target)), "labels have no gradient");
  require_same_device(input, any_upstream);
  const Layout& layout = operands.layout;
  const Tensor statistics = operands.fit_numbers(any_statistics, operands.statistics_sizes());
  const Tensor divisor = operands.fit_numbers(any_divisor, {});
  const Tensor upstream = operands.losses().fit(any_upstream);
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
  m.impl("cross_entropy", TORCH_BOX(&run_forward));
  m.impl("cross_entropy_backward", TORCH_BOX(&run_backward<false>));
  m.impl("cross_entropy_backward_", TORCH_BOX(&run_backward<true>));
}

}  // namespace torchops::logits
