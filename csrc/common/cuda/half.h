// Conversions between the four stored float types and the types that they compute in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/dtype.h"

namespace torchops::cuda {

template <class Stored>
__device__ __forceinline__ Compute<Stored> widen(Stored value) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return __bfloat162float(__ushort_as_bfloat16(value.bits));
  } else {
    return value;
  }
}

template <class Stored>
__device__ __forceinline__ Stored narrow(Compute<Stored> value) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else {
    return value;
  }
}

}  // namespace torchops::cuda
