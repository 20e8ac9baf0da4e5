// The fused mean field. torchops/crf/_operators.py has its schema.
#include "bindings/lattice_tensors.h"
#include "crf/mean_field.h"

namespace torchops::crf {
namespace {

// The order of each term's tensors in the operator's list.
enum { kWeights, kCorners, kNeighbors, kSchedule, kSending, kReceiving, kCompatibility, kPerTerm };

template <class T>
Term<T> read_term(const Tensor* tensors, double scale, const MeanField<T>& problem,
                  ScalarType type) {
  for (const int index : {kWeights, kSending, kReceiving, kCompatibility}) {
    require(tensors[index].scalar_type() == type && tensors[index].is_contiguous(),
            "a term's tensors must be contiguous, and of the logits' type");
  }
  const lattice::Topology topology = lattice::topology_of(tensors[kWeights], 0, tensors[kCorners],
                                                          tensors[kNeighbors], tensors[kSchedule]);
  const int64_t factors = tensors[kSending].numel();
  const bool is_matrix = tensors[kCompatibility].dim() == 2;
  const int64_t classes = problem.classes;
  require(topology.points[lattice::kPoints] == problem.points &&
              (topology.items == 1 || topology.items == problem.batch) &&
              (factors == problem.points || factors == problem.batch * problem.points) &&
              tensors[kReceiving].numel() == factors &&
              tensors[kCompatibility].numel() == (is_matrix ? classes * classes : classes),
          "a term does not fit the logits");
  return {topology,
          pointer<const T>(tensors[kWeights]),
          static_cast<T>(scale),
          pointer<const T>(tensors[kSending]),
          pointer<const T>(tensors[kReceiving]),
          factors == problem.points ? 0 : problem.points,
          pointer<const T>(tensors[kCompatibility]),
          is_matrix};
}

Tensor crf_mean_field(Tensor logits, OptionalTensor initial, std::vector<Tensor> terms,
                      std::vector<double> scales, int64_t iterations, bool log) {
  const OnDeviceOf device(logits);
  require(logits.dim() >= 3 && logits.size(1) >= 1 && logits.size(1) <= INT32_MAX &&
              logits.scalar_type() == compute_type(logits) && logits.is_contiguous(),
          "logits must be contiguous (B, C, *S), in float32 or float64");
  require(!initial || (shape_of(*initial) == shape_of(logits) && initial->is_contiguous() &&
                       initial->scalar_type() == logits.scalar_type()),
          "the initial Q must be like the logits");
  require(!scales.empty() && terms.size() == kPerTerm * scales.size() && iterations >= 1,
          "there must be at least one term and one iteration");
  const Tensor output = allocate(shape_of(logits), logits.scalar_type());
  visit_compute(float_dtype(logits), [&]<class T>() {
    MeanField<T> problem{logits.size(0),
                         static_cast<int>(logits.size(1)),
                         lattice::point_count(logits),
                         pointer<const T>(logits),
                         pointer<const T>(initial),
                         pointer<T>(output),
                         log,
                         iterations,
                         {}};
    for (size_t term = 0; term < scales.size(); ++term) {
      problem.terms.push_back(
          read_term(&terms[kPerTerm * term], scales[term], problem, logits.scalar_type()));
    }
    require(run(problem), "logits must not hold NaN or +inf, nor -inf in every class of a point");
  });
  return output;
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("crf_mean_field", TORCH_BOX(&crf_mean_field));
}

}  // namespace torchops::crf
