// The operators of sums between any points. torchops/direct/_cloud_kernels.py and
// _cloud_operator.py declare them.
#include "direct/cloud.h"

#include "bindings/channel_first.h"

namespace torchops::direct {
namespace {

struct PointTensors : Named {
  Tensor pos = next<Tensor>();
  Tensor present = next<Tensor>();
  OptionalTensor order = next<OptionalTensor>();
  OptionalTensor shifts = next<OptionalTensor>();

  template <class T>
  Points<T> view() {
    require(pos.dim() == 3 && pos.size(1) >= 1 && pos.size(1) < INT32_MAX / 2 &&
                pos.size(2) < INT32_MAX - 32 && pos.scalar_type() == compute_type(pos),
            "positions must be (B, D, N) with D and N below 2^31, in float32 or float64");
    make_dense(present, ScalarType::Bool);
    if (order) make_dense(*order, ScalarType::Int);
    if (shifts) make_dense(*shifts, pos.scalar_type());
    return {pos.size(2), ChannelsOf(pos).view, pointer<const uint8_t>(present),
            pointer<const int32_t>(order), pointer<const T>(shifts)};
  }

  void make_dense(Tensor& tensor, ScalarType type) const {
    require(shape_of(tensor) == Shape{pos.size(0), pos.size(2)} && tensor.scalar_type() == type,
            "the cloud's tensors do not belong together");
    tensor = dense(tensor);
  }

  // (B, C, N) values at these points.
  Values values(const Tensor& tensor) const {
    require(tensor.dim() == 3 && tensor.size(2) == pos.size(2) &&
                tensor.scalar_type() == pos.scalar_type() &&
                (pos.size(0) == 1 || tensor.size(0) == pos.size(0)),
            "the data does not fit the cloud");
    const int64_t groups = pos.size(0) == 1 ? tensor.size(0) : 1;
    require(groups * tensor.size(1) <= INT32_MAX, "the number of channels must be below 2^31");
    return {ChannelsOf(tensor).view, groups};
  }
};

struct CloudTensors : Named {
  PointTensors source = next<PointTensors>();
  PointTensors target = next<PointTensors>();
  double reach = next<double>();

  template <class T>
  Cloud<T> view() {
    const Cloud<T> cloud{source.pos.dim() ? source.pos.size(0) : 0, source.view<T>(),
                         target.view<T>(), static_cast<T>(reach)};
    require(target.pos.size(0) == cloud.items && target.pos.size(1) == cloud.dims() &&
                target.pos.scalar_type() == source.pos.scalar_type(),
            "the cloud's tensors do not belong together");
    return cloud;
  }
};

Tensor run_order(PointTensors& points) {
  const OnDeviceOf device(points.pos);
  Tensor order;
  visit_compute(float_dtype(points.pos), [&]<class T>() {
    const Points<T> view = points.view<T>();
    order = allocate(shape_of(points.present), ScalarType::Int);
    if (order.numel() > 0) sort_points(order.size(0), view, pointer<int32_t>(order));
  });
  return order;
}

Tensor run_nearest(CloudTensors& cloud) {
  const Tensor& pos = cloud.source.pos;
  const OnDeviceOf device(pos);
  Tensor nearest;
  visit_compute(float_dtype(pos), [&]<class T>() {
    const Cloud<T> view = cloud.view<T>();
    nearest = allocate(shape_of(cloud.target.present), pos.scalar_type());
    if (nearest.numel() > 0) find_nearest(view, pointer<T>(nearest));
  });
  return nearest;
}

struct SumInputs : Named {
  Tensor data = next<Tensor>();
  CloudTensors cloud = next<CloudTensors>();
  bool normalize = next<bool>();
  bool channels_last = next<bool>();
};

Tensor run_sum(SumInputs& inputs) {
  const Tensor& data = inputs.data;
  CloudTensors& cloud = inputs.cloud;
  const OnDeviceOf device(data);
  Tensor output;
  visit_compute(float_dtype(cloud.source.pos), [&]<class T>() {
    const Cloud<T> view = cloud.view<T>();
    const Values values = cloud.source.values(data);
    output = allocate_channels({data.size(0), data.size(1), view.target.count}, data.scalar_type(),
                               inputs.channels_last);
    if (output.numel() > 0) cloud_sum(view, values, cloud.target.values(output), inputs.normalize);
  });
  return output;
}

struct GradientInputs : Named {
  Tensor cotangent = next<Tensor>();
  Tensor data = next<Tensor>();
  CloudTensors cloud = next<CloudTensors>();
};

Tensor run_target_gradient(GradientInputs& inputs) {
  CloudTensors& cloud = inputs.cloud;
  const OnDeviceOf device(inputs.data);
  Tensor gradient = allocate(shape_of(cloud.target.pos), cloud.target.pos.scalar_type());
  visit_compute(float_dtype(cloud.source.pos), [&]<class T>() {
    const Cloud<T> view = cloud.view<T>();
    const Values data = cloud.source.values(inputs.data);
    const Values cotangent = cloud.target.values(inputs.cotangent);
    require(cotangent.count() == data.count(), "the cotangent must have the data's channels");
    if (gradient.numel() == 0 || data.count() == 0) {
      torch::stable::zero_(gradient);
      return;
    }
    target_gradient(view, cotangent, data, pointer<T>(gradient));
  });
  return gradient;
}

}  // namespace

TORCHOPS_KERNELS(m) {
  m.impl("cloud_order", boxed<run_order>);
  m.impl("cloud_nearest", boxed<run_nearest>);
  m.impl("cloud_sum", boxed<run_sum>);
  m.impl("cloud_target_gradient", boxed<run_target_gradient>);
}

}  // namespace torchops::direct
