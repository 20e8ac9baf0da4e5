// Softmax and log-softmax. Each direction visits a row once for its sums and once for its results.
#include "logits/cuda/walks.h"

namespace torchops::logits {
namespace {

template <class Walk, class In, class Out>
__global__ void __launch_bounds__(max_threads(sizeof(In)), 1)
    softmax_kernel(const __grid_constant__ Plan plan, bool log, const In* input, Out* output) {
  using T = Compute<In>;
  Walk walk(plan);
  const In* const in = walk.read(input);
  Out* const out = walk.write(output, in);
  walk.wait();

  RowSums<T, Math> sums{kLowest<T>};
  walk.template each<Visit::kFirst>(in, kAbsent,
                                    [&](int, auto logits, Absent) { add_logits(sums, logits); });
  merge_logits(sums, walk);

  const T normaliser = log ? Math::log(sums.exponentials) : 1 / sums.exponentials;
  walk.template each<Visit::kSecond>(in, kAbsent, [&](int first, auto values, Absent) {
    if (log) {
      update(values, [&](T logit, int) { return (logit - sums.max) - normaliser; });
    } else {
      update(values, [&](T logit, int) { return Math::exp(logit - sums.max) * normaliser; });
    }
    walk.store(out, first, values);
  });
  walk.flush(output, out);
}

template <class Walk, class Stored>
__global__ void __launch_bounds__(max_threads(sizeof(Stored)), 1)
    softmax_backward_kernel(const __grid_constant__ Plan plan, bool log, const Stored* output,
                            const Stored* upstream, Stored* gradient) {
  using T = Compute<Stored>;
  Walk walk(plan);
  const Stored* const ys = walk.read(output);
  const Stored* const gs = walk.read(upstream);
  Stored* const out = walk.write(gradient, ys);
  walk.wait();

  T sum = 0;
  walk.template each<Visit::kFirst>(ys, gs, [&](int, auto y, auto g) {
    for_each(g, [&](T value, int i) { sum += value * (log ? 1 : y.at[i]); });
  });
  sum = walk.reduce(sum, Sum{});

  walk.template each<Visit::kSecond>(ys, gs, [&](int first, auto y, auto g) {
    update(g, [&](T value, int i) { return softmax_gradient<Math>(y.at[i], value, sum, log); });
    walk.store(out, first, g);
  });
  walk.flush(gradient, out);
}

}  // namespace

void softmax(const Geometry& geometry, bool log, Source input, Sink output) {
  visit_dtype_pair(input.dtype, output.dtype, [&]<class In, class Out>() {
    constexpr int kTileBytes = sizeof(In) + (std::is_same_v<In, Out> ? 0 : sizeof(Out));
    launch_walk<In>(
        make_plan(geometry, {sizeof(In), sizeof(In), kTileBytes, true}),
        []<class Walk>(Walk*) { return softmax_kernel<Walk, In, Out>; }, log, input.as<In>(),
        output.as<Out>());
  });
}

void softmax_backward(const Geometry& geometry, bool log, Source output, Source upstream,
                      Sink gradient) {
  visit_dtype(output.dtype, [&]<class Stored>() {
    launch_walk<Stored>(
        make_plan(geometry, {sizeof(Stored), 2 * sizeof(Stored), 2 * sizeof(Stored), true}),
        []<class Walk>(Walk*) { return softmax_backward_kernel<Walk, Stored>; }, log,
        output.as<Stored>(), upstream.as<Stored>(), gradient.as<Stored>());
  });
}

}  // namespace torchops::logits
