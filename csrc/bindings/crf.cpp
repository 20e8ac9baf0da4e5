// The fused mean field. torchops/crf/_operators.py declares it.
#include "bindings/lattice_tensors.h"
#include "crf/mean_field.h"

namespace torchops::crf {
namespace {

// Each list has an entry for each term.
struct Terms : Named {
  std::vector<Tensor> weights = next<std::vector<Tensor>>();
  std::vector<Tensor> corners = next<std::vector<Tensor>>();
  std::vector<Tensor> neighbors = next<std::vector<Tensor>>();
  std::vector<Tensor> schedule = next<std::vector<Tensor>>();
  std::vector<double> scale = next<std::vector<double>>();
  std::vector<Tensor> sending = next<std::vector<Tensor>>();
  std::vector<Tensor> receiving = next<std::vector<Tensor>>();
  std::vector<Tensor> compatibility = next<std::vector<Tensor>>();
};

struct Inputs : Named {
  Tensor logits = next<Tensor>();
  OptionalTensor initial = next<OptionalTensor>();
  Terms terms = next<Terms>();
  int64_t iterations = next<int64_t>();
  bool log = next<bool>();
};

template <class T>
Term<T> read_term(const Terms& terms, size_t index, const MeanField<T>& problem, ScalarType type) {
  const Tensor& weights = terms.weights.at(index);
  const Tensor& sending = terms.sending.at(index);
  const Tensor& receiving = terms.receiving.at(index);
  const Tensor& compatibility = terms.compatibility.at(index);
  for (const Tensor* tensor : {&weights, &sending, &receiving, &compatibility}) {
    require(tensor->scalar_type() == type && tensor->is_contiguous(),
            "a term's tensors must be contiguous, and of the logits' type");
  }
  const lattice::Topology topology = lattice::topology_of(
      weights, 0, terms.corners.at(index), terms.neighbors.at(index), terms.schedule.at(index));
  const int64_t factors = sending.numel();
  const bool is_matrix = compatibility.dim() == 2;
  const int64_t classes = problem.classes;
  require(topology.points[lattice::kPoints] == problem.points &&
              (topology.items == 1 || topology.items == problem.batch) &&
              (factors == problem.points || factors == problem.batch * problem.points) &&
              receiving.numel() == factors &&
              compatibility.numel() == (is_matrix ? classes * classes : classes),
          "a term does not fit the logits");
  return {topology,
          pointer<const T>(weights),
          static_cast<T>(terms.scale[index]),
          pointer<const T>(sending),
          pointer<const T>(receiving),
          factors == problem.points ? 0 : problem.points,
          pointer<const T>(compatibility),
          is_matrix};
}

Tensor crf_mean_field(Inputs& inputs) {
  const Tensor& logits = inputs.logits;
  const OptionalTensor& initial = inputs.initial;
  const OnDeviceOf device(logits);
  require(logits.dim() >= 3 && logits.size(1) >= 1 && logits.size(1) <= INT32_MAX &&
              logits.scalar_type() == compute_type(logits) && logits.is_contiguous(),
          "logits must be contiguous (B, C, *S), in float32 or float64");
  require(!initial || (shape_of(*initial) == shape_of(logits) && initial->is_contiguous() &&
                       initial->scalar_type() == logits.scalar_type()),
          "the initial Q must be like the logits");
  require(!inputs.terms.scale.empty() && inputs.iterations >= 1,
          "there must be at least one term and one iteration");
  const Tensor output = allocate(shape_of(logits), logits.scalar_type());
  visit_compute(float_dtype(logits), [&]<class T>() {
    MeanField<T> problem{logits.size(0),
                         static_cast<int>(logits.size(1)),
                         lattice::point_count(logits),
                         pointer<const T>(logits),
                         pointer<const T>(initial),
                         pointer<T>(output),
                         inputs.log,
                         inputs.iterations,
                         {}};
    for (size_t term = 0; term < inputs.terms.scale.size(); ++term) {
      problem.terms.push_back(read_term(inputs.terms, term, problem, logits.scalar_type()));
    }
    require(run(problem), "logits must not hold NaN or +inf, nor -inf in every class of a point");
  });
  return output;
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("crf_mean_field", boxed<crf_mean_field>);
}

}  // namespace torchops::crf
