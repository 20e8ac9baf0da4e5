// `load` and `store` of float vectors from and to the 16-bit types, rounding to nearest even.
#pragma once

#include "common/cpu/simd.h"
#include "common/dtype.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace torchops::simd {
namespace half_detail {

template <class V>
using Bits16 = Vec<uint16_t, kLanes<V>>;

template <class V>
using Bits32 = Vec<uint32_t, kLanes<V>>;

// float16 has 13 fewer mantissa bits than float32, and an exponent bias that is smaller by 112.
constexpr int kMantissaShift = 13;
constexpr uint32_t kFloat16Infinity = 0x7c00;
constexpr uint32_t kFloat32Infinity = 0x7f800000;

template <class V>
TORCHOPS_INLINE V widen_float16(Bits16<V> stored) {
#ifdef __F16C__
  if constexpr (kLanes<V> == 4) {
    return _mm_cvtph_ps(_mm_cvtsi64_si128(bit_cast<int64_t>(stored)));
  } else if constexpr (kLanes<V> == 8) {
    return _mm256_cvtph_ps(bit_cast<__m128i>(stored));
  }
#endif
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16) return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(stored));
#endif
  const Bits32<V> bits = convert<uint32_t>(stored);
  const Bits32<V> magnitude = bits & 0x7fff;
  const Bits32<V> shifted = magnitude << kMantissaShift;
  const V subnormal = convert<float>(convert<int32_t>(magnitude)) * 0x1p-24f;
  Bits32<V> result = magnitude < 0x400 ? bit_cast<Bits32<V>>(subnormal) : shifted + (112u << 23);
  result = magnitude >= kFloat16Infinity ? shifted | kFloat32Infinity : result;
  return bit_cast<V>(result | (bits & 0x8000) << 16);
}

template <class V>
TORCHOPS_INLINE Bits16<V> narrow_float16(V value) {
#ifdef __F16C__
  if constexpr (kLanes<V> == 4) {
    return bit_cast<Bits16<V>>(_mm_cvtsi128_si64(_mm_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)));
  } else if constexpr (kLanes<V> == 8) {
    return bit_cast<Bits16<V>>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16) {
    return bit_cast<Bits16<V>>(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  const auto bits = bit_cast<Bits32<V>>(value);
  const Bits32<V> magnitude = bits & 0x7fffffff;
  const V absolute = bit_cast<V>(magnitude);
  const Bits32<V> odd = magnitude >> kMantissaShift & 1;
  const Bits32<V> normal = (magnitude - (112u << 23) + 0xfff + odd) >> kMantissaShift;
  // Floats next to 0.5 are 2^-24 apart, as subnormal float16s are, so the sum does the rounding.
  const Bits32<V> subnormal = bit_cast<Bits32<V>>(absolute + 0.5f) - bit_cast<uint32_t>(0.5f);
  Bits32<V> result = absolute < 0x1p-14f ? subnormal : normal;
  result = absolute >= 0x1p16f ? broadcast<Bits32<V>>(kFloat16Infinity) : result;
  result = value != value ? broadcast<Bits32<V>>(0x7e00) : result;
  return convert<uint16_t>(result | (bits >> 16 & 0x8000));
}

template <class V>
TORCHOPS_INLINE Bits32<V> zero_extend(Bits16<V> stored) {
  // GCC splits the generic conversion into halves.
#ifdef __AVX2__
  if constexpr (kLanes<V> == 8) {
    return bit_cast<Bits32<V>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(stored)));
  }
#endif
#ifdef __AVX512F__
  if constexpr (kLanes<V> == 16) {
    return bit_cast<Bits32<V>>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(stored)));
  }
#endif
  return convert<uint32_t>(stored);
}

}  // namespace half_detail

template <class V>
TORCHOPS_INLINE V load(const Float16* source) {
  return half_detail::widen_float16<V>(load<half_detail::Bits16<V>>(&source->bits));
}

template <class V>
TORCHOPS_INLINE void store(Float16* target, V value) {
  store(&target->bits, half_detail::narrow_float16(value));
}

template <class V>
TORCHOPS_INLINE V load(const BFloat16* source) {
  const auto stored = load<half_detail::Bits16<V>>(&source->bits);
  return bit_cast<V>(half_detail::zero_extend<V>(stored) << 16);
}

template <class V>
TORCHOPS_INLINE void store(BFloat16* target, V value) {
  using Bits = half_detail::Bits32<V>;
  const Bits bits = bit_cast<Bits>(value);
  const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(&target->bits, convert<uint16_t>(value != value ? broadcast<Bits>(0x7fc0) : rounded));
}

// One value of any of the four types.
template <class Stored>
TORCHOPS_INLINE Compute<Stored> load_one(const Stored* source) {
  if constexpr (std::is_floating_point_v<Stored>) {
    return *source;
  } else {
    const Stored padded[4] = {*source};
    return load<Vec<float, 4>>(padded)[0];
  }
}

template <class Stored>
TORCHOPS_INLINE void store_one(Stored* target, Compute<Stored> value) {
  if constexpr (std::is_floating_point_v<Stored>) {
    *target = value;
  } else {
    Stored padded[4];
    store(padded, broadcast<Vec<float, 4>>(value));
    *target = padded[0];
  }
}

}  // namespace torchops::simd
