// exp, log and tanh for device code.
#pragma once

#include <cuda_runtime.h>

#include <cmath>

#include "common/portable.h"

namespace torchops::cuda {

struct Math {
  // Two instructions. The error grows with |x|, to 1e-6 of a result near 1e-9; results below the
  // normal range are 0.
  static TORCHOPS_INLINE float exp(float x) {
#ifdef __CUDA_ARCH__
    constexpr float kLog2OfE = 1.44269504f;
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * kLog2OfE));
    return result;
#else
    return ::expf(x);
#endif
  }

  static TORCHOPS_INLINE float log(float x) { return ::logf(x); }
  static TORCHOPS_INLINE float tanh(float x) { return ::tanhf(x); }

  static TORCHOPS_INLINE double exp(double x) { return ::exp(x); }
  static TORCHOPS_INLINE double log(double x) { return ::log(x); }
  static TORCHOPS_INLINE double tanh(double x) { return ::tanh(x); }
};

}  // namespace torchops::cuda
