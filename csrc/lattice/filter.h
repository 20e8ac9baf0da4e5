// The filter and its gradients as sequences of kernels, on whichever device the library serves.
//
// Channels go through in panels, each as wide as one table row, so scratch memory does not grow
// with their number. When normalising, each panel carries its own column of ones.
#pragma once

#include "lattice/kernels.h"

namespace torchops::lattice {

template <class T>
struct Filter {
  Topology topology;
  Side<T> source;
  Side<T> target;
  int64_t groups;
  bool reverse;  // runs the blur's passes backwards, as its adjoint does
  bool normalize;
  T scale;

  // The length of the blurred tables that `forward` can keep.
  int64_t kept_size(int channels) const;

  // `kept` and `gain`, the reciprocal of the normaliser, are for `backward`; each may be null.
  void forward(const Channels& data, const Channels& output, T* kept, T* gain) const;

  // Any of these may be null; the positions' may be the same array, which then gets their sum.
  struct Gradients {
    const Channels* data;
    T* source_positions;
    T* target_positions;
    // Smooth gradients are added to their arrays, but for the first `fixed_axes`.
    bool smooth = false;
    int fixed_axes = 0;
    T* second_moments = nullptr;  // (items, D), as moments.h defines them
  };

  // Position gradients need `data` and `kept`.
  void backward(const Channels& cotangent, const Channels& data, const T* kept, const T* gain,
                const Gradients& gradients) const;

  // The gradient of <cotangent, unnormalised filter of data> in the target's weights.
  void target_weight_gradient(const Channels& cotangent, const Channels& data, T* gradient) const;
};

}  // namespace torchops::lattice
