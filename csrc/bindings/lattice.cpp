// The lattice's operators. torchops/lattice declares them, and has the friendly errors; the checks
// here are those that memory safety needs.
#include <string>
#include <tuple>

#include "bindings/lattice_tensors.h"
#include "lattice/build.h"
#include "lattice/filter.h"

namespace torchops::lattice {
namespace {

// One side's inputs and outputs during a build.
struct LocatedSide {
  ChannelsOf positions;
  OptionalTensor mask;
  Tensor weights;
  Tensor ranks;

  LocatedSide(const Tensor& pos, const OptionalTensor& present, ScalarType weight_type)
      : positions(pos),
        weights(allocate(shape_like(pos, pos.size(0), pos.size(1) + 1), weight_type)),
        ranks(allocate(shape_of(pos), ScalarType::Byte)) {
    require(pos.scalar_type() == compute_type(pos), "positions must be float32 or float64");
    if (!present) return;
    require(present->scalar_type() == ScalarType::Bool &&
                present->numel() == pos.size(0) * point_count(pos),
            "a mask must hold one bool per point");
    mask = dense(*present);
  }

  PointSet set() const {
    return {positions.view, pointer<const uint8_t>(mask), pointer<void>(weights),
            float_dtype(weights), pointer<uint8_t>(ranks)};
  }
};

struct BuildInputs : Named {
  Tensor pos = next<Tensor>();
  OptionalTensor mask = next<OptionalTensor>();
  OptionalTensor query = next<OptionalTensor>();
  OptionalTensor query_mask = next<OptionalTensor>();
  bool offset = next<bool>();
  std::string pos_name = next<std::string>();
};

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> lattice_build(
    BuildInputs& inputs) {
  const Tensor& pos = inputs.pos;
  const OnDeviceOf device(pos);
  require(pos.dim() >= 3 && pos.size(1) >= 1 && pos.size(1) <= kMaxDims,
          "pos must be (B, D, *S) with D from 1 to 32");
  const int64_t items = pos.size(0);
  const int dims = pos.size(1);
  const Tensor queries =
      inputs.query ? *inputs.query : allocate({items, dims, 0}, pos.scalar_type());
  require(queries.dim() >= 3 && queries.size(0) == items && queries.size(1) == dims,
          "query must have the batch size and the channels of pos");
  Topology topology{dims, items, {point_count(pos), point_count(queries)}};
  // The margin keeps the kernels' 32-bit look-aheads from overflowing.
  require(topology.corner_count() <= INT32_MAX - 65536,
          "too many points: batch * (points + queries) * (D + 1) must stay below 2^31 - 2^16");

  const bool is_double = compute_type(pos) == ScalarType::Double;
  const ScalarType weight_type = is_double ? ScalarType::Double : compute_type(queries);
  const LocatedSide points(pos, inputs.mask, weight_type);
  const LocatedSide readers(queries, inputs.query_mask, weight_type);
  const Tensor corners = allocate({topology.corner_count()}, ScalarType::Int);
  topology.corners = pointer<int32_t>(corners);
  Tensor neighbors;
  Tensor schedule;
  const auto into = [](Tensor& tensor) {
    return [&tensor](int64_t length) {
      tensor = allocate({length}, ScalarType::Int);
      return pointer<int32_t>(tensor);
    };
  };
  build(topology, {points.set(), readers.set()}, inputs.offset, {into(neighbors), into(schedule)},
        inputs.pos_name);
  return {points.weights, points.ranks, readers.weights, readers.ranks,
          corners,        neighbors,    schedule};
}

struct Graph : Named {
  Tensor corners = next<Tensor>();
  Tensor neighbors = next<Tensor>();
  Tensor schedule = next<Tensor>();
  double scale = next<double>();
};

struct Route : Named {
  Tensor source_weights = next<Tensor>();
  Tensor target_weights = next<Tensor>();
  Graph graph = next<Graph>();
  bool has_query = next<bool>();
  bool transpose = next<bool>();

  // `data` gives the batch size and the type.
  template <class T>
  Filter<T> filter(const Tensor& data, bool normalize) {
    source_weights = dense(source_weights);
    target_weights = dense(target_weights);
    const int source = has_query && transpose ? kQueries : kPoints;
    const int target = has_query && !transpose ? kQueries : kPoints;
    const Topology topology =
        topology_of(source == kPoints ? source_weights : target_weights,
                    has_query ? point_count(transpose ? source_weights : target_weights) : 0,
                    graph.corners, graph.neighbors, graph.schedule);
    const int64_t items = topology.items;
    require(source_weights.numel() == topology.corner_count(source) &&
                target_weights.numel() == topology.corner_count(target),
            "the lattice's tensors do not belong together");
    require(source_weights.scalar_type() == compute_type(data) &&
                target_weights.scalar_type() == compute_type(data),
            "the lattice's weights must have the type that data computes in");
    require(data.size(0) == items || items == 1, "data must have the lattice's batch size");
    return {topology,
            {source, pointer<const T>(source_weights)},
            {target, pointer<const T>(target_weights)},
            items == 1 ? data.size(0) : 1,
            transpose,
            normalize,
            static_cast<T>(graph.scale)};
  }
};

// Checks that `values` has the points of `weights`, and the batch, channels and type of `like`.
void check_lies_on(const Tensor& values, const Tensor& weights, const Tensor& like) {
  require(shape_of(values) == shape_like(weights, like.size(0), like.size(1)) &&
              compute_type(values) == compute_type(like),
          "the data does not fit the lattice");
}

struct ForwardInputs : Named {
  Tensor data = next<Tensor>();
  Route route = next<Route>();
  bool normalize = next<bool>();
  bool channels_last = next<bool>();
  bool keep_tables = next<bool>();
};

std::tuple<Tensor, Tensor, Tensor> lattice_forward(ForwardInputs& inputs) {
  const Tensor& data = inputs.data;
  Route& route = inputs.route;
  const OnDeviceOf device(data);
  std::tuple<Tensor, Tensor, Tensor> results;
  visit_compute(float_dtype(data), [&]<class T>() {
    const Filter<T> filter = route.filter<T>(data, inputs.normalize);
    check_lies_on(data, route.source_weights, data);
    const ChannelsOf input(data);
    const ScalarType type = compute_type(data);
    const Tensor output =
        allocate_channels(shape_like(route.target_weights, data.size(0), data.size(1)),
                          data.scalar_type(), inputs.channels_last);
    const Tensor gain =
        allocate(shape_like(route.target_weights, filter.topology.items, inputs.normalize), type);
    const Tensor tables =
        allocate({inputs.keep_tables ? filter.kept_size(input.view.count) : 0}, type);
    filter.forward(input.view, ChannelsOf(output).view,
                   inputs.keep_tables ? pointer<T>(tables) : nullptr,
                   inputs.normalize ? pointer<T>(gain) : nullptr);
    results = {output, gain, tables};
  });
  return results;
}

struct BackwardInputs : Named {
  Tensor cotangent = next<Tensor>();
  OptionalTensor data = next<OptionalTensor>();
  Tensor gain = next<Tensor>();
  Tensor tables = next<Tensor>();
  Tensor source_ranks = next<Tensor>();
  Tensor target_ranks = next<Tensor>();
  Route route = next<Route>();
  bool normalize = next<bool>();
  bool channels_last = next<bool>();
  bool smooth = next<bool>();
  int64_t fixed_axes = next<int64_t>();
  bool for_data = next<bool>();
  bool for_source = next<bool>();
  bool for_target = next<bool>();
  bool for_stretch = next<bool>();
};

// Gradients that are not asked for have no channels. Without queries, the source's holds both.
std::tuple<Tensor, Tensor, Tensor, Tensor> lattice_backward(BackwardInputs& inputs) {
  const Tensor& cotangent = inputs.cotangent;
  const OptionalTensor& data = inputs.data;
  Route& route = inputs.route;
  const Tensor& source_weights = route.source_weights;
  const Tensor& target_weights = route.target_weights;
  const OnDeviceOf device(cotangent);
  std::tuple<Tensor, Tensor, Tensor, Tensor> results;
  visit_compute(float_dtype(cotangent), [&]<class T>() {
    Filter<T> filter = route.filter<T>(cotangent, inputs.normalize);
    check_lies_on(cotangent, target_weights, cotangent);
    if (data) check_lies_on(*data, source_weights, cotangent);
    require(!data || data->scalar_type() == cotangent.scalar_type(), "the dtypes do not match");
    const int64_t items = filter.topology.items;
    const int64_t channels = cotangent.size(1);
    const int dims = filter.topology.dims;
    const bool reads_tables = inputs.normalize || !inputs.smooth;
    require(!(inputs.for_source || inputs.for_target || inputs.for_stretch) ||
                (data && (!reads_tables || inputs.tables.numel() == filter.kept_size(channels))),
            "position gradients need the data, and the tables that the forward pass keeps");
    require(inputs.fixed_axes >= 0 && inputs.fixed_axes <= dims &&
                (inputs.smooth || !inputs.for_stretch),
            "only a smooth gradient has a stretch, and at most D fixed axes");
    require(inputs.gain.numel() == inputs.normalize * items * point_count(target_weights) &&
                inputs.source_ranks.numel() == items * dims * point_count(source_weights) &&
                inputs.target_ranks.numel() == items * dims * point_count(target_weights),
            "the lattice's tensors do not belong together");
    filter.source.ranks = pointer<const uint8_t>(inputs.source_ranks);
    filter.target.ranks = pointer<const uint8_t>(inputs.target_ranks);

    const ScalarType type = compute_type(cotangent);
    const Tensor data_gradient =
        allocate_channels(shape_like(source_weights, cotangent.size(0), inputs.for_data * channels),
                          cotangent.scalar_type(), inputs.channels_last);
    Tensor source_gradient =
        allocate(shape_like(source_weights, items, inputs.for_source * dims), type);
    Tensor target_gradient =
        allocate(shape_like(target_weights, items, inputs.for_target * dims), type);
    Tensor second_moments = allocate({items, inputs.for_stretch * dims}, type);
    results = {data_gradient, source_gradient, target_gradient, second_moments};
    if (filter.groups == 0 || inputs.smooth) {
      torch::stable::zero_(source_gradient);
      torch::stable::zero_(target_gradient);
      torch::stable::zero_(second_moments);
    }
    if (filter.groups == 0) return;
    const ChannelsOf data_output(data_gradient);
    T* source = inputs.for_source ? pointer<T>(source_gradient) : nullptr;
    T* target = inputs.for_target ? pointer<T>(target_gradient) : nullptr;
    filter.backward(
        ChannelsOf(cotangent).view, data ? ChannelsOf(*data).view : Channels{},
        pointer<const T>(inputs.tables), pointer<const T>(inputs.gain),
        {inputs.for_data ? &data_output.view : nullptr, source, route.has_query ? target : source,
         inputs.smooth, static_cast<int>(inputs.fixed_axes),
         inputs.for_stretch ? pointer<T>(second_moments) : nullptr});
  });
  return results;
}

struct WeightGradientInputs : Named {
  Tensor cotangent = next<Tensor>();
  Tensor data = next<Tensor>();
  Route route = next<Route>();
};

// The target's weights only give the result its shape.
Tensor lattice_weight_gradient(WeightGradientInputs& inputs) {
  const Tensor& data = inputs.data;
  Route& route = inputs.route;
  const OnDeviceOf device(data);
  Tensor gradient = allocate(shape_of(route.target_weights), compute_type(data));
  visit_compute(float_dtype(data), [&]<class T>() {
    const Filter<T> filter = route.filter<T>(data, false);
    check_lies_on(data, route.source_weights, data);
    check_lies_on(inputs.cotangent, route.target_weights, data);
    if (filter.groups == 0) {
      torch::stable::zero_(gradient);
      return;
    }
    filter.target_weight_gradient(ChannelsOf(inputs.cotangent).view, ChannelsOf(data).view,
                                  pointer<T>(gradient));
  });
  return gradient;
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("lattice_build", boxed<lattice_build>);
  m.impl("lattice_forward", boxed<lattice_forward>);
  m.impl("lattice_backward", boxed<lattice_backward>);
  m.impl("lattice_weight_gradient", boxed<lattice_weight_gradient>);
}

}  // namespace torchops::lattice
