// Each field is a table of its own, kFieldWidth wide: the data, its first moments, and then its
// second ones. A moment's splat is the filter's, with weights that are multiplied by the offsets.
#include <utility>

#include "common/cuda/half.h"
#include "common/cuda/reduce.h"
#include "lattice/cuda/piece.h"
#include "lattice/cuda/steps.h"
#include "lattice/moments.h"

namespace torchops::lattice {
namespace {

constexpr int kThreads = 128;

template <class T>
struct alignas(16) Field {
  T values[kFieldWidth];
};

// (fields, groups, rows)
template <class T>
struct Fields {
  Field<T>* rows;
  int64_t per_group;
  int64_t per_field;
  int axes;
  bool has_second;

  // Of order 0, which is the data's on every axis, 1 or 2.
  __device__ Field<T>& at(int order, int axis, int64_t group, int64_t row) const {
    const int field = order == 0 ? 0 : 1 + (order - 1) * axes + axis;
    return rows[field * per_field + group * per_group + row];
  }
};

// One point's place on one axis, relative to each of its corners.
template <class T>
struct Offsets {
  const T* weights;
  const uint8_t* ranks;
  int64_t stride;
  int dims;
  int axis;

  __device__ Offsets(const Topology& topology, const Side<T>& side, int64_t item, int64_t point,
                     int own_axis)
      : stride(topology.points[side.index]), dims(topology.dims), axis(own_axis) {
    weights = side.weights + item * (dims + 1) * stride + point;
    ranks = side.ranks + item * dims * stride + point;
  }

  __device__ T corner_from_first(const MomentAxes<T>& axes, int corner) const {
    T sum = 0;
    for (int step = 0; step < dims; ++step) {
      if (ranks[step * stride] < corner) sum += axes.steps[step][axis];
    }
    return sum;
  }

  // Calls visit(corner, weight, the point less the corner).
  template <class Visit>
  __device__ __forceinline__ void for_each_corner(const MomentAxes<T>& axes, Visit visit) const {
    T from_first = 0;
    for (int corner = 1; corner <= dims; ++corner) {
      from_first += weights[corner * stride] * corner_from_first(axes, corner);
    }
    for (int corner = 0; corner <= dims; ++corner) {
      visit(corner, weights[corner * stride], from_first - corner_from_first(axes, corner));
    }
  }
};

// A thread for each point of each item, in a copy of the grid for each axis.
template <class T>
__global__ void __launch_bounds__(kThreads)
    weigh_offsets(RepeatedGrid grid, const __grid_constant__ Topology topology, Side<T> side,
                  const __grid_constant__ MomentAxes<T> axes, bool has_second, T* sets) {
  const int64_t points = topology.points[side.index];
  const int64_t index = grid.block() * kThreads + threadIdx.x;
  if (index >= topology.items * points) return;
  const int64_t item = index / points;
  const int axis = grid.copy();
  const int64_t set_size = topology.corner_count(side.index);
  T* own = sets + item * (topology.dims + 1) * points + index % points;
  Offsets<T>(topology, side, item, index % points, axis)
      .for_each_corner(axes, [&](int corner, T weight, T offset) {
        T* place = own + corner * points;
        if (axis == 0) *place = weight;
        place[(1 + axis) * set_size] = weight * offset;
        if (has_second) place[(1 + axes.count + axis) * set_size] = weight * offset * offset;
      });
}

// A thread for each row, in a copy of the grid for each group. About this vertex, a neighbour's
// displacements are longer by the step to it.
template <class T>
__global__ void __launch_bounds__(kThreads)
    blur_moments(RepeatedGrid grid, const int32_t* next, const int32_t* previous,
                 const __grid_constant__ MomentAxes<T> axes, int blur_axis, T scale,
                 Fields<T> source, Fields<T> target) {
  const int64_t row = grid.block() * kThreads + threadIdx.x;
  if (row >= source.per_group) return;
  const int64_t group = grid.copy();
  const int64_t after = next[row];
  const int64_t before = previous[row];
  // moved(lane) is what the move adds to the neighbours' sum.
  const auto blur_field = [&](int order, int axis, auto moved) {
    const Field<T> own = source.at(order, axis, group, row);
    const Field<T> one = source.at(order, axis, group, after);
    const Field<T> other = source.at(order, axis, group, before);
    Field<T> result;
#pragma unroll
    for (int lane = 0; lane < kFieldWidth; ++lane) {
      const T around = one.values[lane] + other.values[lane] + moved(lane);
      result.values[lane] = (2 * own.values[lane] + around) * (scale / 4);
    }
    target.at(order, axis, group, row) = result;
  };
  blur_field(0, 0, [](int) { return T{0}; });
  const Field<T> data_after = source.at(0, 0, group, after);
  const Field<T> data_before = source.at(0, 0, group, before);
  for (int axis = 0; axis < axes.count; ++axis) {
    const T step = axes.steps[blur_axis][axis];
    blur_field(1, axis, [&](int lane) {
      return step * (data_after.values[lane] - data_before.values[lane]);
    });
    if (!source.has_second) continue;
    const Field<T> first_after = source.at(1, axis, group, after);
    const Field<T> first_before = source.at(1, axis, group, before);
    blur_field(2, axis, [&](int lane) {
      return step * (2 * (first_after.values[lane] - first_before.values[lane]) +
                     step * (data_after.values[lane] + data_before.values[lane]));
    });
  }
}

template <class T, class Stored>
__device__ __forceinline__ Field<T> own_row(const PointRows<T>& rows, int64_t batch, int64_t points,
                                            int64_t point) {
  Field<T> row{};
#pragma unroll
  for (int lane = 0; lane < kFieldWidth; ++lane) {
    if (lane < rows.data.count)
      row.values[lane] = cuda::widen(*rows.data.template at<const Stored>(batch, lane, point));
  }
  if (rows.ones) row.values[kFieldWidth - 1] = 1;
  if (rows.last) row.values[kFieldWidth - 1] = rows.last[batch * points + point];
  return row;
}

template <class T>
__device__ __forceinline__ T dot(const Field<T> a, const Field<T> b) {
  T sum = 0;
#pragma unroll
  for (int lane = 0; lane < kFieldWidth; ++lane) {
    sum += a.values[lane] * b.values[lane];
  }
  return sum;
}

template <class T, class Stored>
__device__ __forceinline__ void store_row(const Field<T>& row, const Channels& target,
                                          int64_t batch, int64_t point) {
#pragma unroll
  for (int lane = 0; lane < kFieldWidth; ++lane) {
    if (lane < target.count)
      *target.at<Stored>(batch, lane, point) = cuda::narrow<Stored>(row.values[lane]);
  }
}

// A thread for each point, in a copy of the grid for each axis of each item. `block_moments` is
// (items, D, blocks). With no bound on the blocks, ptxas spills to fit more of them.
template <class T, class Stored>
__global__ void __launch_bounds__(kThreads, 4)
    slice_moments(RepeatedGrid grid, const __grid_constant__ Topology topology, Moments<T> moments,
                  const __grid_constant__ MomentAxes<T> axes, Fields<T> fields,
                  double* block_moments) {
  const MomentSide<T>& target = moments.target;
  const int64_t points = topology.points[target.side.index];
  const int64_t point = grid.block() * kThreads + threadIdx.x;
  const int64_t item = grid.copy() / axes.count;
  const int axis = grid.copy() % axes.count;
  const int64_t line = item * topology.dims + axes.first + axis;
  const int32_t* corners =
      topology.corners_of(target.side.index) + item * (topology.dims + 1) * points + point;
  T first = 0;
  T second = 0;
  for (int64_t group = 0; point < points && group < moments.groups; ++group) {
    const int64_t batch = group * topology.items + item;
    const T gain = target.gain ? target.gain[item * points + point] : 1;
    // A masked or unreached point's own row may hold NaN.
    const Field<T> own = *corners != 0 && gain > 0
                             ? own_row<T, Stored>(target.rows, batch, points, point)
                             : Field<T>{};
    Field<T> filtered{};
    Offsets<T>(topology, target.side, item, point, axis)
        .for_each_corner(axes, [&](int corner, T weight, T offset) {
          const int32_t row = corners[corner * points];
          const Field<T> data = fields.at(0, 0, group, row);
          const T about_corner = dot(own, fields.at(1, axis, group, row));
          const T moved = about_corner - offset * dot(own, data);
          first += gain * weight * moved;
          if (fields.has_second) {
            second += gain * weight *
                      (dot(own, fields.at(2, axis, group, row)) - offset * (about_corner + moved));
          }
#pragma unroll
          for (int lane = 0; lane < kFieldWidth; ++lane) {
            filtered.values[lane] += weight * data.values[lane];
          }
        });
    if (axis == 0) store_row<T, Stored>(filtered, moments.filtered, batch, point);
  }
  if (moments.first && point < points && axes.first + axis >= moments.fixed_axes)
    moments.first[line * points + point] += first;
  if (!fields.has_second) return;
  const double total = cuda::block_sum<kThreads>(second);
  if (threadIdx.x == 0) block_moments[line * grid.per_copy + grid.block()] = total;
}

template <class T>
int field_count(const Moments<T>& moments, int axes) {
  return 1 + (moments.second ? 2 : 1) * axes;
}

}  // namespace

template <class T>
int64_t moment_scratch_size(const Topology& topology, const Moments<T>& moments, int axes) {
  return 2 * field_count(moments, axes) * moments.groups * table_rows(topology) * kFieldWidth;
}

template <class T>
void add_moments(const Topology& topology, const Moments<T>& moments, const MomentAxes<T>& axes,
                 T* scratch) {
  T* table = scratch;
  T* other = scratch + moment_scratch_size(topology, moments, axes.count) / 2;
  const MomentSide<T>& source = moments.source;
  const int sets = field_count(moments, axes.count);
  const Buffer<T> weights(sets * topology.corner_count(source.side.index));
  const RepeatedGrid sources(topology.items * topology.points[source.side.index], kThreads);
  cuda::launch(weigh_offsets<T>, sources.times(axes.count, kThreads), sources, topology,
               source.side, axes, moments.second != nullptr, weights.data());
  splat<T>(topology, {source.side.index, weights.data()}, source.rows, source.gain,
           {table, sets * moments.groups, kFieldWidth}, sets);

  const int64_t rows = table_rows(topology);
  const auto fields_in = [&](T* values) {
    return Fields<T>{reinterpret_cast<Field<T>*>(values), rows, moments.groups * rows, axes.count,
                     moments.second != nullptr};
  };
  const RepeatedGrid vertices(rows, kThreads);
  for (int pass = 0; pass <= topology.dims; ++pass) {
    const int axis = moments.reverse ? topology.dims - pass : pass;
    cuda::launch(blur_moments<T>, vertices.times(moments.groups, kThreads), vertices,
                 topology.next_along(axis), topology.previous_along(axis), axes, axis,
                 pass == topology.dims ? moments.scale : 1, fields_in(table), fields_in(other));
    std::swap(table, other);
  }

  const RepeatedGrid targets(topology.points[moments.target.side.index], kThreads);
  const int64_t lines = moments.second ? topology.items * topology.dims : 0;
  const Buffer<double> block_moments(lines * targets.per_copy);
  cuda::fill_bytes(block_moments.data(), 0, lines * targets.per_copy);
  visit_stored<T>(moments.target.rows.data.dtype, [&]<class Stored>() {
    cuda::launch(slice_moments<T, Stored>, targets.times(topology.items * axes.count, kThreads),
                 targets, topology, moments, axes, fields_in(table), block_moments.data());
  });
  cuda::add_row_sums(block_moments.data(), lines, targets.per_copy, moments.second);
}

template int64_t moment_scratch_size(const Topology&, const Moments<float>&, int);
template int64_t moment_scratch_size(const Topology&, const Moments<double>&, int);
template void add_moments(const Topology&, const Moments<float>&, const MomentAxes<float>&, float*);
template void add_moments(const Topology&, const Moments<double>&, const MomentAxes<double>&,
                          double*);

}  // namespace torchops::lattice
