// Softmax's operators. torchops/logits/_operators.py has their schemas.
#include "bindings/logits_layout.h"

namespace torchops::logits {
namespace {

Tensor run_softmax(Tensor input, int64_t axis, bool log, bool widen) {
  const OnDeviceOf guard(input);
  const Layout layout(input, axis);
  const Tensor fitted = layout.fit(input);
  const Tensor output = layout.working.empty(widen ? compute_type(input) : input.scalar_type());
  if (input.numel() > 0) softmax(layout.geometry, log, source(fitted), sink(output));
  return layout.results.fit(output);
}

Tensor run_softmax_backward(Tensor output, Tensor upstream, int64_t axis, bool log) {
  const OnDeviceOf guard(output);
  require_same_device(output, upstream);
  require(output.scalar_type() == upstream.scalar_type(), "the dtypes do not match");
  const Layout layout(output, axis);
  const Tensor fitted_output = layout.fit(output);
  const Tensor fitted_upstream = layout.fit(upstream);
  const Tensor gradient = layout.working.empty(output.scalar_type());
  if (output.numel() > 0) {
    softmax_backward(layout.geometry, log, source(fitted_output), source(fitted_upstream),
                     sink(gradient));
  }
  return layout.results.fit(gradient);
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("softmax", TORCH_BOX(&run_softmax));
  m.impl("softmax_backward", TORCH_BOX(&run_softmax_backward));
}

}  // namespace torchops::logits
