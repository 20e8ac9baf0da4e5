// Work across the lanes of a vector: reductions, transposes, and the ends of arrays.
#pragma once

#include "common/cpu/half.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace torchops::simd {
namespace lanes_detail {

template <int Distance, class V, int... Lane>
TORCHOPS_INLINE V swap_lanes(V value, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane ^ Distance)...>(value, value);
}

// Treats a and b as rows of 2 x 2 matrices of blocks, each Size lanes wide, and transposes those.
template <int Size, class V, int... Lane>
TORCHOPS_INLINE void swap_blocks(V& a, V& b, std::integer_sequence<int, Lane...>) {
  const V upper = shuffle<(Lane & Size ? kLanes<V> + Lane - Size : Lane)...>(a, b);
  b = shuffle<(Lane & Size ? kLanes<V> + Lane : Lane + Size)...>(a, b);
  a = upper;
}

template <class V, int... Lane>
constexpr V numbered(std::integer_sequence<int, Lane...>) {
  return V{Lane...};
}

template <class V>
using EachLane = std::make_integer_sequence<int, kLanes<V>>;

// Copies `count` elements, touching no memory past them.
template <int Lanes, class Stored>
TORCHOPS_INLINE void copy_first(Stored* target, const Stored* source, int count) {
#pragma GCC unroll 8
  for (int size = Lanes; size > 0; size /= 2) {
    if (count & size) {
      memcpy(target, source, size * sizeof(Stored));
      target += size;
      source += size;
    }
  }
}

}  // namespace lanes_detail

// 0, 1, 2, ...
template <class V>
constexpr V kLaneNumbers = lanes_detail::numbered<V>(lanes_detail::EachLane<V>{});

// Combines all lanes, and gives the result in each.
template <class V, class Combine, int Distance = kLanes<V> / 2>
TORCHOPS_INLINE V fold(V value, Combine combine) {
  value = combine(value, lanes_detail::swap_lanes<Distance>(value, lanes_detail::EachLane<V>{}));
  if constexpr (Distance > 1) return fold<V, Combine, Distance / 2>(value, combine);
  return value;
}

template <class V>
TORCHOPS_INLINE V fold_sum(V value) {
  return fold(value, [](V a, V b) { return a + b; });
}

template <class V>
TORCHOPS_INLINE V fold_max(V value) {
  return fold(value, [](V a, V b) { return a > b ? a : b; });
}

// Whether a comparison holds in any lane.
template <class Mask>
TORCHOPS_INLINE bool any(Mask mask) {
#ifdef __AVX512F__
  if constexpr (sizeof(Mask) == 64) {
    return _mm512_test_epi32_mask(bit_cast<__m512i>(mask), bit_cast<__m512i>(mask));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(Mask) == 32) return _mm256_movemask_ps(bit_cast<__m256>(mask));
#endif
#ifdef __SSE2__
  if constexpr (sizeof(Mask) == 16) return _mm_movemask_ps(bit_cast<__m128>(mask));
#endif
  return fold(mask, [](Mask a, Mask b) { return a | b; })[0];
}

template <class V, int Size = kLanes<V> / 2>
TORCHOPS_INLINE void transpose(V (&rows)[kLanes<V>]) {
#pragma GCC unroll 16
  for (int row = 0; row < kLanes<V>; ++row) {
    if (row & Size) continue;
    lanes_detail::swap_blocks<Size>(rows[row], rows[row + Size], lanes_detail::EachLane<V>{});
  }
  if constexpr (Size > 1) transpose<V, Size / 2>(rows);
}

// Loads `count` lanes; the others are 0.
template <class V, class Stored>
TORCHOPS_INLINE V load_first(const Stored* source, int count) {
  Stored padded[kLanes<V>] = {};
#if defined(__AVX512BW__) && TORCHOPS_VECTOR_BYTES == 64
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(V) == 64 && sizeof(Stored) == 8) return _mm512_maskz_loadu_pd(mask, source);
  if constexpr (sizeof(V) == 64 && sizeof(Stored) == 4) return _mm512_maskz_loadu_ps(mask, source);
  if constexpr (sizeof(V) == 64 && sizeof(Stored) == 2) {
    store(&padded->bits, bit_cast<Vec<uint16_t, 16>>(_mm256_maskz_loadu_epi16(mask, source)));
    return load<V>(padded);
  }
#endif
  lanes_detail::copy_first<kLanes<V>>(padded, source, count);
  return load<V>(padded);
}

template <class V, class Stored>
TORCHOPS_INLINE void store_first(Stored* target, V value, int count) {
  Stored padded[kLanes<V>];
  store(padded, value);
#if defined(__AVX512BW__) && TORCHOPS_VECTOR_BYTES == 64
  const __mmask16 mask = (1u << count) - 1;
  if constexpr (sizeof(V) == 64 && sizeof(Stored) == 8)
    return _mm512_mask_storeu_pd(target, mask, value);
  if constexpr (sizeof(V) == 64 && sizeof(Stored) == 4)
    return _mm512_mask_storeu_ps(target, mask, value);
  if constexpr (sizeof(V) == 64 && sizeof(Stored) == 2) {
    return _mm256_mask_storeu_epi16(target, mask, bit_cast<__m256i>(padded));
  }
#endif
  lanes_detail::copy_first<kLanes<V>>(target, padded, count);
}

// Stores past the caches, which spares reading the line first. `target` must be aligned to the
// bytes stored, and the thread must call `finish_streaming` before another reads them.
template <class V, class Stored>
TORCHOPS_INLINE void stream(Stored* target, V value) {
  Stored narrowed[kLanes<V>];
  store(narrowed, value);
#ifdef __AVX512F__
  if constexpr (sizeof(narrowed) == 64) {
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(target), bit_cast<__m512i>(narrowed));
  }
#endif
#ifdef __AVX2__
  if constexpr (sizeof(narrowed) == 32) {
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(target), bit_cast<__m256i>(narrowed));
  }
#endif
#ifdef __SSE2__
  if constexpr (sizeof(narrowed) == 16) {
    return _mm_stream_si128(reinterpret_cast<__m128i*>(target), bit_cast<__m128i>(narrowed));
  }
#endif
  memcpy(target, narrowed, sizeof(narrowed));
}

inline void finish_streaming() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

}  // namespace torchops::simd
