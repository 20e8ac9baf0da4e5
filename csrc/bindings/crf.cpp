// The fused mean field. torchops/crf/_fused.py declares it.
#include "bindings/lattice_tensors.h"
#include "bindings/window_tensors.h"
#include "crf/mean_field.h"

namespace torchops::crf {
namespace {

using Tensors = std::vector<Tensor>;

// In these three, each list has an entry for each term.
struct Couplings : Named {
  Tensors sending = next<Tensors>();
  Tensors receiving = next<Tensors>();
  Tensors compatibility = next<Tensors>();

  template <class T>
  Coupling<T> read(size_t index, const MeanField<T>& problem, ScalarType type) const {
    for (const Tensors* tensors : {&sending, &receiving, &compatibility}) {
      require(tensors->at(index).scalar_type() == type && tensors->at(index).is_contiguous(),
              "a term's tensors must be contiguous, and of the logits' type");
    }
    const int64_t factors = sending[index].numel();
    const bool is_matrix = compatibility[index].dim() == 2;
    const int64_t classes = problem.classes;
    require((factors == problem.points || factors == problem.batch * problem.points) &&
                receiving[index].numel() == factors &&
                compatibility[index].numel() == (is_matrix ? classes * classes : classes),
            "a term does not fit the logits");
    return {pointer<const T>(sending[index]), pointer<const T>(receiving[index]),
            factors == problem.points ? 0 : problem.points, pointer<const T>(compatibility[index]),
            is_matrix};
  }
};

struct LatticeTerms : Named {
  Tensors weights = next<Tensors>();
  Tensors corners = next<Tensors>();
  Tensors neighbors = next<Tensors>();
  Tensors schedule = next<Tensors>();
  std::vector<double> scale = next<std::vector<double>>();
  Couplings couplings = next<Couplings>();

  template <class T>
  Term<T> read(size_t index, const MeanField<T>& problem, ScalarType type) const {
    const Tensor& own = weights.at(index);
    const lattice::Topology topology =
        lattice::topology_of(own, 0, corners.at(index), neighbors.at(index), schedule.at(index));
    require(own.scalar_type() == type && own.is_contiguous() &&
                topology.points[lattice::kPoints] == problem.points &&
                (topology.items == 1 || topology.items == problem.batch),
            "a term does not fit the logits");
    return {couplings.read(index, problem, type), topology, pointer<const T>(own),
            static_cast<T>(scale[index])};
  }
};

struct GridTerms : Named {
  Tensors guide = next<Tensors>();
  Tensors scales = next<Tensors>();
  Tensors mask = next<Tensors>();  // empty for none
  Couplings couplings = next<Couplings>();

  direct::WindowOf window(size_t index, const Tensor& logits) const {
    const bool has_mask = mask.at(index).numel() > 0;
    return {logits, guide[index], scales.at(index),
            has_mask ? OptionalTensor(mask[index]) : std::nullopt};
  }
};

struct Inputs : Named {
  Tensor logits = next<Tensor>();
  OptionalTensor initial = next<OptionalTensor>();
  LatticeTerms lattices = next<LatticeTerms>();
  GridTerms grids = next<GridTerms>();
  int64_t iterations = next<int64_t>();
  std::string result = next<std::string>();
  bool keep_history = next<bool>();
};

std::tuple<Tensor, Tensor> crf_mean_field(Inputs& inputs) {
  const Tensor& logits = inputs.logits;
  const OptionalTensor& initial = inputs.initial;
  const OnDeviceOf device(logits);
  require(logits.dim() >= 3 && logits.size(1) >= 1 && logits.size(1) <= INT32_MAX &&
              logits.scalar_type() == compute_type(logits) && logits.is_contiguous(),
          "logits must be contiguous (B, C, *S), in float32 or float64");
  require(!initial || (shape_of(*initial) == shape_of(logits) && initial->is_contiguous() &&
                       initial->scalar_type() == logits.scalar_type()),
          "the initial Q must be like the logits");
  require(inputs.lattices.scale.size() + inputs.grids.guide.size() >= 1 && inputs.iterations >= 1,
          "there must be at least one term and one iteration");
  const Tensor output = allocate(shape_of(logits), logits.scalar_type());
  Shape history_shape = shape_of(logits);
  history_shape.insert(history_shape.begin(), inputs.keep_history ? inputs.iterations : 0);
  const Tensor history = allocate(history_shape, logits.scalar_type());
  const Result result = inputs.result == "log"      ? Result::kLog
                        : inputs.result == "scores" ? Result::kScores
                                                    : Result::kProbabilities;
  visit_compute(float_dtype(logits), [&]<class T>() {
    MeanField<T> problem{logits.size(0),
                         static_cast<int>(logits.size(1)),
                         point_count(logits),
                         pointer<const T>(logits),
                         pointer<const T>(initial),
                         pointer<T>(output),
                         result,
                         inputs.keep_history ? pointer<T>(history) : nullptr,
                         inputs.iterations,
                         {},
                         {}};
    const ScalarType type = logits.scalar_type();
    for (size_t term = 0; term < inputs.lattices.scale.size(); ++term) {
      problem.terms.push_back(inputs.lattices.read(term, problem, type));
    }
    std::vector<direct::WindowOf> windows;
    for (size_t term = 0; term < inputs.grids.guide.size(); ++term) {
      windows.push_back(inputs.grids.window(term, logits));
      problem.grid_terms.push_back(
          {inputs.grids.couplings.read(term, problem, type), windows.back().view<T>()});
    }
    require(run(problem), "logits must not hold NaN or +inf, nor -inf in every class of a point");
  });
  return {output, history};
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("crf_mean_field", boxed<crf_mean_field>);
}

}  // namespace torchops::crf
