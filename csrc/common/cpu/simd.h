// A small vector type over the compiler's vector extensions. Arithmetic, comparisons, `?:` and
// `[]` are built in, and a scalar operand is broadcast.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "common/portable.h"

// Any width compiles for any instruction set, so the widest logic can be tested on any machine.
#ifndef TORCHOPS_VECTOR_BYTES
#if defined(__AVX512F__)
#define TORCHOPS_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define TORCHOPS_VECTOR_BYTES 32
#else
#define TORCHOPS_VECTOR_BYTES 16
#endif
#endif

namespace torchops::simd {

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * Lanes)));
};

template <class T, int Lanes>
using Vec = typename VectorOf<T, Lanes>::type;

// How many T fill one register.
template <class T>
constexpr int kNativeLanes = TORCHOPS_VECTOR_BYTES / sizeof(T);

template <class T>
using Native = Vec<T, kNativeLanes<T>>;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);

template <class V>
TORCHOPS_INLINE V broadcast(Element<V> value) {
  return value - V{};  // Unlike a sum, this keeps the sign of -0 and costs no instruction.
}

template <class V>
TORCHOPS_INLINE V load(const Element<V>* source) {
  V value;
  memcpy(&value, source, sizeof(V));
  return value;
}

template <class V>
TORCHOPS_INLINE void store(Element<V>* target, V value) {
  // Unlike memcpy, a typed store leaves the compiler sure that pointers and sizes are unchanged.
  typedef V Unaligned __attribute__((aligned(alignof(Element<V>))));
  *reinterpret_cast<Unaligned*>(target) = value;
}

// Converts each lane to the type To.
template <class To, class V>
TORCHOPS_INLINE Vec<To, kLanes<V>> convert(V value) {
  return __builtin_convertvector(value, Vec<To, kLanes<V>>);
}

// Picks lanes by their index in the concatenation of a and b.
template <int... Index, class V>
TORCHOPS_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Index...});
#endif
}

template <class V>
TORCHOPS_INLINE void transpose4(V (&rows)[4]) {
  static_assert(kLanes<V> == 4);
  const V low01 = shuffle<0, 4, 1, 5>(rows[0], rows[1]);
  const V low23 = shuffle<0, 4, 1, 5>(rows[2], rows[3]);
  const V high01 = shuffle<2, 6, 3, 7>(rows[0], rows[1]);
  const V high23 = shuffle<2, 6, 3, 7>(rows[2], rows[3]);
  rows[0] = shuffle<0, 1, 4, 5>(low01, low23);
  rows[1] = shuffle<2, 3, 6, 7>(low01, low23);
  rows[2] = shuffle<0, 1, 4, 5>(high01, high23);
  rows[3] = shuffle<2, 3, 6, 7>(high01, high23);
}

}  // namespace torchops::simd
