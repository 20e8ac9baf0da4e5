// The operators of sums over a grid. torchops/direct/_window_operator.py and _separable.py declare
// them.
#include "bindings/window_tensors.h"
#include "common/runtime.h"

namespace torchops::direct {
namespace {

struct GuidedWindow : Named {
  Tensor guide = next<Tensor>();
  Tensor scales = next<Tensor>();
  OptionalTensor mask = next<OptionalTensor>();

  WindowOf over(const Tensor& data) const {
    require(guide.dim() >= 3 && guide.size(1) > 0, "the guide must have a channel");
    return {data, guide, scales, mask};
  }
};

struct SumInputs : Named {
  Tensor data = next<Tensor>();
  GuidedWindow window = next<GuidedWindow>();
  bool normalize = next<bool>();
  bool channels_last = next<bool>();
};

Tensor run_sum(SumInputs& inputs) {
  const Tensor& data = inputs.data;
  const OnDeviceOf device(data);
  const WindowOf window = inputs.window.over(data);
  const Tensor output = allocate_channels(shape_of(data), data.scalar_type(), inputs.channels_last);
  if (output.numel() == 0) return output;
  visit_compute(float_dtype(data), [&]<class T>() {
    window_sum<T>(window.view<T>(),
                  {ChannelsOf(data).view, ChannelsOf(output).view, inputs.normalize});
  });
  return output;
}

struct BackwardInputs : Named {
  Tensor cotangent = next<Tensor>();
  SumInputs forward = next<SumInputs>();
  bool for_data = next<bool>();
  bool for_guide = next<bool>();
  bool for_scales = next<bool>();
};

// Gradients that are not asked for have no channels. Each batch item gets its own.
std::tuple<Tensor, Tensor, Tensor> run_backward(BackwardInputs& inputs) {
  const Tensor& cotangent = inputs.cotangent;
  const SumInputs& forward = inputs.forward;
  const OnDeviceOf device(cotangent);
  const WindowOf window = forward.window.over(cotangent);
  require(shape_of(forward.data) == shape_of(cotangent) &&
              forward.data.scalar_type() == cotangent.scalar_type(),
          "the cotangent must be like the data");
  const int64_t batch = cotangent.size(0);
  const int64_t channels = cotangent.size(1);
  const ScalarType type = cotangent.scalar_type();
  const Tensor of_data = allocate_channels(shape_like(cotangent, batch, inputs.for_data * channels),
                                           type, forward.channels_last);
  Tensor of_guide =
      allocate(shape_like(cotangent, batch, inputs.for_guide * forward.window.guide.size(1)), type);
  Tensor of_scales = allocate({batch, inputs.for_scales * forward.window.scales.size(1)}, type);
  if (cotangent.numel() == 0) {
    torch::stable::zero_(of_guide);
    torch::stable::zero_(of_scales);
    return {of_data, of_guide, of_scales};
  }
  visit_compute(float_dtype(cotangent), [&]<class T>() {
    // The forward sum is made again: were it kept, nobody could change the result in place.
    const ChannelsOf data(forward.data);
    const int64_t points = point_count(cotangent);
    const int summed = forward.normalize && (inputs.for_guide || inputs.for_scales) ? channels : 0;
    const Buffer<T> sums(batch * summed * points);
    const Buffer<T> gain(forward.normalize ? batch * points : 0);
    const Channels output = planes_of(sums.data(), summed, points);
    if (forward.normalize) {
      window_sum<T>(window.view<T>(), {data.view.part(0, summed), output, true, gain.data()});
    }
    window_gradients<T>(
        window.view<T>(),
        {data.view, ChannelsOf(cotangent).view, output, forward.normalize ? gain.data() : nullptr,
         ChannelsOf(of_data).view, inputs.for_guide ? pointer<T>(of_guide) : nullptr,
         inputs.for_scales ? pointer<T>(of_scales) : nullptr});
  });
  return {of_data, of_guide, of_scales};
}

struct SeparableInputs : Named {
  Tensor data = next<Tensor>();
  Tensor scales = next<Tensor>();
  std::string squared_axes = next<std::string>();
};

Tensor run_separable(SeparableInputs& inputs) {
  const OnDeviceOf device(inputs.data);
  const Tensor data = dense(inputs.data);
  const WindowOf window(data, std::nullopt, inputs.scales, std::nullopt);
  const Tensor output = allocate(shape_of(data), data.scalar_type());
  if (output.numel() == 0) return output;
  visit_compute(float_dtype(data), [&]<class T>() {
    SeparableSum<T> sum{ChannelsOf(data).view, ChannelsOf(output).view};
    for (const char letter : inputs.squared_axes) {
      require(letter >= 'A' && letter - 'A' < data.dim() - 2, "there is no such axis to square");
      sum.powers[letter - 'A'] += 2;
    }
    separable_sum(window.view<T>(), sum);
  });
  return output;
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("window_sum", boxed<run_sum>);
  m.impl("window_backward", boxed<run_backward>);
  m.impl("separable_sum", boxed<run_separable>);
}

}  // namespace torchops::direct
