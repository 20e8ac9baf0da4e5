// The kernels behind token scores and the KL divergence, which may write over their logits.
// torchops/logits/_chunk_operators.py declares the operators.
#include <tuple>

#include "bindings/logits_layout.h"
#include "logits/distributions.h"

namespace torchops::logits {
namespace {

// A chunk's logits and upstream gradient, fitted to the kernels.
struct Chunk {
  OnDeviceOf guard;
  Tensor given;
  Arrangement dense;
  Geometry geometry;
  Tensor logits;
  OptionalTensor upstream;

  Chunk(const Tensor& input, int64_t gap)
      : guard(input),
        given(with_checked_classes(input, 1)),
        dense(Arrangement::contiguous(shape_of(input))),
        geometry{input.size(0), static_cast<int>(input.size(1)), 1, gap},
        logits(gap ? input : dense.fit(input, kAlignment)) {
    require(input.dim() == 2 && geometry.classes > 0, "expected rows of at least one class");
  }

  const void* take_upstream(const OptionalTensor& numbers, const Shape& sizes) {
    if (!numbers) return nullptr;
    require_same_device(given, *numbers);
    require(numbers->scalar_type() == compute_type(given), "expected the input's compute dtype");
    upstream = Arrangement::contiguous(sizes).fit(*numbers);
    return upstream->const_data_ptr();
  }

  void hand_back_gradient() {
    const bool is_copy = logits.const_data_ptr() != given.const_data_ptr();
    if (upstream && is_copy) torch::stable::copy_(given, logits);
  }
};

struct ScoreInputs : Named {
  Tensor input = next<Tensor>();
  Tensor target = next<Tensor>();
  int64_t ignore_index = next<int64_t>();
  double softcap = next<double>();
  double logit_scale = next<double>();
  OptionalTensor upstream = next<OptionalTensor>();
};

std::tuple<Tensor, Tensor> run_scores(ScoreInputs& inputs) {
  Chunk chunk(inputs.input, row_gap(inputs.input));
  const int64_t rows = chunk.geometry.rows();
  require_same_device(inputs.input, inputs.target);
  const Tensor target = Arrangement::contiguous({rows}).fit(inputs.target);
  const Tensor scores = allocate({kScores, rows}, compute_type(inputs.input));
  const Tensor argmax = allocate({rows}, ScalarType::Long);
  token_scores({.geometry = chunk.geometry,
                .input = sink(chunk.logits),
                .labels = labels_of(target, inputs.ignore_index),
                .softcap = inputs.softcap,
                .logit_scale = inputs.logit_scale,
                .upstream = chunk.take_upstream(inputs.upstream, {kScores, rows}),
                .scores = scores.mutable_data_ptr(),
                .argmax = pointer<int64_t>(argmax)});
  chunk.hand_back_gradient();
  return {scores, argmax};
}

struct DivergenceInputs : Named {
  Tensor input = next<Tensor>();
  Tensor teacher = next<Tensor>();
  double temperature = next<double>();
  OptionalTensor upstream = next<OptionalTensor>();
};

Tensor run_divergence(DivergenceInputs& inputs) {
  Tensor teacher = inputs.teacher;
  require_same_device(inputs.input, teacher);
  require(shape_of(teacher) == shape_of(inputs.input), "the shapes do not match");
  const ScalarType wide = compute_type(inputs.input);
  require(teacher.scalar_type() == inputs.input.scalar_type() || teacher.scalar_type() == wide,
          "expected the input's dtype or its compute dtype");
  const int64_t gap = row_gap(teacher) == row_gap(inputs.input) ? row_gap(teacher) : 0;
  Chunk chunk(inputs.input, gap);
  if (!gap) teacher = chunk.dense.fit(teacher, kAlignment);
  const Tensor losses = allocate({chunk.geometry.rows()}, wide);
  kl_div({.geometry = chunk.geometry,
          .input = sink(chunk.logits),
          .teacher = source(teacher),
          .temperature = inputs.temperature,
          .upstream = chunk.take_upstream(inputs.upstream, {chunk.geometry.rows()}),
          .losses = losses.mutable_data_ptr()});
  chunk.hand_back_gradient();
  return losses;
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("token_scores_", boxed<run_scores>);
  m.impl("kl_div_", boxed<run_divergence>);
}

}  // namespace torchops::logits
