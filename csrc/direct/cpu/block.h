// What the direct sums share on the CPU. A block of targets lies in the lanes of two vectors, and
// takes its sources some at a time. Each step goes over all of those, through an array in the L1
// cache, and has the registers to itself.
#pragma once

#include "common/cpu/lanes.h"
#include "common/cpu/math.h"

namespace torchops::direct {

template <class T>
struct Block {
  using Part = simd::Native<T>;
  static constexpr int kPartLanes = simd::kLanes<Part>;
  static constexpr int kLanes = 2 * kPartLanes;

  Part low;
  Part high;

  Block() = default;
  TORCHOPS_INLINE Block(Part first, Part second) : low(first), high(second) {}

  // GCC would copy the whole through the stack, in pieces that are narrower than a vector.
  TORCHOPS_INLINE Block(const Block& other) : low(other.low), high(other.high) {}
  TORCHOPS_INLINE Block& operator=(const Block& other) {
    low = other.low;
    high = other.high;
    return *this;
  }

  TORCHOPS_INLINE static Block load(const T* source) {
    return {simd::load<Part>(source), simd::load<Part>(source + kPartLanes)};
  }

  TORCHOPS_INLINE static Block all(T value) {
    const Part part = simd::broadcast<Part>(value);
    return {part, part};
  }

  TORCHOPS_INLINE void store(T* target) const {
    simd::store(target, low);
    simd::store(target + kPartLanes, high);
  }

  // At most `count` lanes.
  TORCHOPS_INLINE void store_first(T* target, int64_t count) const {
    if (count >= kLanes) return store(target);
    T values[kLanes];
    store(values);
    memcpy(target, values, count * sizeof(T));
  }

  TORCHOPS_INLINE T sum() const { return simd::fold_sum(low + high)[0]; }

  TORCHOPS_INLINE Block operator+(Block other) const {
    return {low + other.low, high + other.high};
  }
  TORCHOPS_INLINE Block operator-(Block other) const {
    return {low - other.low, high - other.high};
  }
  TORCHOPS_INLINE Block operator*(Block other) const {
    return {low * other.low, high * other.high};
  }
  TORCHOPS_INLINE void operator+=(Block other) { *this = *this + other; }

  TORCHOPS_INLINE friend Block larger(Block a, Block b) {
    return {a.low > b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
  }

  TORCHOPS_INLINE friend Block smaller(Block a, Block b) {
    return {a.low < b.low ? a.low : b.low, a.high < b.high ? a.high : b.high};
  }

  TORCHOPS_INLINE bool any_at_most(Block bounds) const {
    return simd::any((low <= bounds.low) | (high <= bounds.high));
  }

  // `value` where this is above 0, and elsewhere 0.
  TORCHOPS_INLINE Block where_positive(Block value) const {
    return {low > 0 ? value.low : Part{}, high > 0 ? value.high : Part{}};
  }
};

// Weighs a squared distance s as exp(-scale^2 s / 2), or as 0 where scale^2 s exceeds `reach`.
// `Degree` is that of float's polynomial.
template <class T, int Degree>
class Falloff {
 public:
  Falloff(T reach, T scale)
      : rate_(static_cast<T>(scale * (scale * (sizeof(T) == 4 ? -std::numbers::log2e : -1) / 2))),
        limit_(reach / (scale * scale)) {}

  TORCHOPS_INLINE Block<T> operator()(Block<T> squared) const {
    return {weigh(squared.low), weigh(squared.high)};
  }

 private:
  using Part = simd::Native<T>;

  TORCHOPS_INLINE Part weigh(Part squared) const {
    if constexpr (sizeof(T) == 4) {
      return squared <= limit_ ? simd::Math::exp2_of_product<Degree>(squared, rate_) : Part{};
    } else {
      return squared <= limit_ ? simd::Math::exp(squared * rate_) : Part{};
    }
  }

  T rate_;
  T limit_;
};

template <int Size, class Body>
TORCHOPS_INLINE void visit_size(int size, int first, Body& body) {
  if constexpr (Size > 1) {
    if (size < Size) return visit_size<Size - 1>(size, first, body);
  }
  body.template operator()<Size>(first);
}

// Calls `body.operator()<Size>(first)` for even groups of the channels, as few as `Most` allows.
template <int Most, class Body>
TORCHOPS_INLINE void for_each_group(int channels, Body body) {
  int first = 0;
  for (int groups = ceil_div(channels, Most); groups > 0; --groups) {
    const int size = channels - first > 2 * Most ? Most : ceil_div(channels - first, groups);
    visit_size<Most>(size, first, body);
    first += size;
  }
}

// The steps below take `Size` channels. source(k, channel) is a Block of source k, and own(channel)
// one of the targets. Their sums lie `stride` apart, and get a subtotal, which bounds the rounding.

template <class T>
TORCHOPS_INLINE void add_to(T* sums, Block<T> values) {
  (Block<T>::load(sums) + values).store(sums);
}

// sums[channel] += weight(k) * source(k, channel), and with `WithTotal`, sums[Size] += weight(k).
template <int Size, bool WithTotal, class T, class Weight, class Source>
TORCHOPS_INLINE void add_weighted(int count, Weight weight, Source source, T* sums,
                                  int64_t stride) {
  Block<T> partial[Size + 1] = {};
  for (int k = 0; k < count; ++k) {
    const Block<T> factor = weight(k);
#pragma GCC unroll 6
    for (int channel = 0; channel < Size; ++channel) {
      partial[channel] += factor * source(k, channel);
    }
    partial[Size] += factor;
  }
#pragma GCC unroll 7
  for (int channel = 0; channel < Size + WithTotal; ++channel) {
    add_to(sums + channel * stride, partial[channel]);
  }
}

// Calls emit(k, value), where value is start(k) after combine(value, own, source, channel) for
// each channel.
template <int Size, class Start, class Own, class Source, class Combine, class Emit>
TORCHOPS_INLINE void fold_channels(int count, Start start, Own own, Source source, Combine combine,
                                   Emit emit) {
  decltype(own(0)) held[Size];
#pragma GCC unroll 4
  for (int channel = 0; channel < Size; ++channel) {
    held[channel] = own(channel);
  }
  for (int k = 0; k < count; ++k) {
    auto value = start(k);
#pragma GCC unroll 4
    for (int channel = 0; channel < Size; ++channel) {
      value = combine(value, held[channel], source(k, channel), channel);
    }
    emit(k, value);
  }
}

constexpr auto kAddProduct = [](auto sum, auto own, auto source, int) {
  return sum + own * source;
};

// With d = source(k, axis) - own(axis): first[axis] += mass(k) * d, and with `WithSecond`,
// second[axis] += mass(k) * d^2.
template <int Size, bool WithSecond, class T, class Mass, class Own, class Source>
TORCHOPS_INLINE void add_moments(int count, Mass mass, Own own, Source source, T* first, T* second,
                                 int64_t stride) {
  Block<T> held[Size];
  Block<T> firsts[Size] = {};
  Block<T> seconds[Size] = {};
#pragma GCC unroll 3
  for (int axis = 0; axis < Size; ++axis) {
    held[axis] = own(axis);
  }
  for (int k = 0; k < count; ++k) {
    const Block<T> factor = mass(k);
#pragma GCC unroll 3
    for (int axis = 0; axis < Size; ++axis) {
      const Block<T> difference = source(k, axis) - held[axis];
      const Block<T> moment = factor * difference;
      firsts[axis] += moment;
      seconds[axis] += moment * difference;
    }
  }
#pragma GCC unroll 3
  for (int axis = 0; axis < Size; ++axis) {
    add_to(first + axis * stride, firsts[axis]);
    if constexpr (WithSecond) add_to(second + axis * stride, seconds[axis]);
  }
}

}  // namespace torchops::direct
