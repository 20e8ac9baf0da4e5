// Softmax's operators. torchops/logits/_softmax_operator.py declares them.
#include "bindings/logits_layout.h"

namespace torchops::logits {
namespace {

struct Inputs : Named {
  Tensor input = next<Tensor>();
  int64_t axis = next<int64_t>();
  bool log = next<bool>();
  bool widen = next<bool>();
};

Tensor run_softmax(Inputs& inputs) {
  const Tensor& input = inputs.input;
  const OnDeviceOf guard(input);
  const Layout layout(input, inputs.axis);
  const Tensor fitted = layout.fit(input);
  const Tensor output =
      layout.working.empty(inputs.widen ? compute_type(input) : input.scalar_type());
  if (input.numel() > 0) softmax(layout.geometry, inputs.log, source(fitted), sink(output));
  return layout.results.fit(output);
}

struct BackwardInputs : Named {
  Tensor output = next<Tensor>();
  Tensor upstream = next<Tensor>();
  int64_t axis = next<int64_t>();
  bool log = next<bool>();
};

Tensor run_softmax_backward(BackwardInputs& inputs) {
  const Tensor& output = inputs.output;
  const Tensor& upstream = inputs.upstream;
  const OnDeviceOf guard(output);
  require_same_device(output, upstream);
  require(output.scalar_type() == upstream.scalar_type(), "the dtypes do not match");
  const Layout layout(output, inputs.axis);
  const Tensor fitted_output = layout.fit(output);
  const Tensor fitted_upstream = layout.fit(upstream);
  const Tensor gradient = layout.working.empty(output.scalar_type());
  if (output.numel() > 0) {
    softmax_backward(layout.geometry, inputs.log, source(fitted_output), source(fitted_upstream),
                     sink(gradient));
  }
  return layout.results.fit(gradient);
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("softmax", boxed<run_softmax>);
  m.impl("softmax_backward", boxed<run_softmax_backward>);
}

}  // namespace torchops::logits
