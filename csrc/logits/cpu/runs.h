// Loops over a contiguous run of numbers, one vector at a time.
#pragma once

#include <algorithm>

#include "common/cpu/lanes.h"
#include "common/cpu/math.h"
#include "logits/loss.h"

// For the body of a vector loop, which is instantiated several times and must not become a call.
#define TORCHOPS_LOOP_BODY __attribute__((always_inline))

namespace torchops::logits {

using simd::broadcast;
using simd::Math;
using simd::Native;

template <class T>
constexpr int kLanes = simd::kNativeLanes<T>;

constexpr int kCacheLine = 64;

// One vector's place in a run. A loop body does its loads and stores through this, and so is
// written once for whole vectors and for the partial ones at the ends.
template <class T, bool kStreams = false>
struct Whole {
  int index;

  template <class Stored>
  TORCHOPS_INLINE Native<T> load(const Stored* run) const {
    return simd::load<Native<T>>(run + index);
  }

  template <class Stored>
  TORCHOPS_INLINE void store(Stored* run, Native<T> value) const {
    simd::store(run + index, value);
  }

  // Stores to the run that `write_run` was given.
  template <class Stored>
  TORCHOPS_INLINE void write(Stored* run, Native<T> value) const {
    if constexpr (kStreams) return simd::stream(run + index, value);
    store(run, value);
  }

  // Replaces the lanes past the end of the run.
  TORCHOPS_INLINE Native<T> pad(Native<T> value, T) const { return value; }
};

template <class T>
struct Part {
  int index;
  int count;

  template <class Stored>
  TORCHOPS_INLINE Native<T> load(const Stored* run) const {
    return simd::load_first<Native<T>>(run + index, count);
  }

  template <class Stored>
  TORCHOPS_INLINE void store(Stored* run, Native<T> value) const {
    simd::store_first(run + index, value, count);
  }

  template <class Stored>
  TORCHOPS_INLINE void write(Stored* run, Native<T> value) const {
    store(run, value);
  }

  TORCHOPS_INLINE Native<T> pad(Native<T> value, T filler) const {
    return simd::kLaneNumbers<Native<T>> < T(count) ? value : broadcast<Native<T>>(filler);
  }
};

// Calls `body(place)` for each vector of [begin, end).
template <class T, bool kStreams = false, class Body>
TORCHOPS_INLINE void for_each_vector(int begin, int end, Body body) {
  int index = begin;
  for (; index + kLanes<T> <= end; index += kLanes<T>) {
    body(Whole<T, kStreams>{index});
  }
  if (index < end) body(Part<T>{index, end - index});
}

// Reduces [begin, end) by `so_far = step(so_far, place)`, in two chains so that one step need not
// wait for the last, and then by `combine`.
template <class T, class Step, class Combine>
TORCHOPS_INLINE Native<T> reduce_run(int begin, int end, Native<T> initial, Step step,
                                     Combine combine) {
  Native<T> even = initial;
  Native<T> odd = initial;
  int index = begin;
  for (; index + 2 * kLanes<T> <= end; index += 2 * kLanes<T>) {
    even = step(even, Whole<T>{index});
    odd = step(odd, Whole<T>{index + kLanes<T>});
  }
  for_each_vector<T>(index, end, [&](auto place) TORCHOPS_LOOP_BODY { even = step(even, place); });
  return combine(even, odd);
}

// Each lane's largest `value(place)`, and no less than `floor`.
template <class T, class Value>
TORCHOPS_INLINE Native<T> max_of_run(int begin, int end, Native<T> floor, Value value) {
  const auto step = [&](Native<T> max, auto place) TORCHOPS_LOOP_BODY {
    return larger(place.pad(value(place), kLowest<T>), max);
  };
  return reduce_run<T>(begin, end, floor, step, [](auto a, auto b) { return larger(a, b); });
}

// How many terms are summed before they join a total, which keeps the rounding of long rows small.
// Also how much of a row cross-entropy holds in the L1 cache.
constexpr int kBlock = 1024;

// Each lane's sum of `value(place)`.
template <class T, class Value>
TORCHOPS_INLINE Native<T> sum_of_run(int begin, int end, Value value) {
  const auto step = [&](Native<T> sum, auto place)
                        TORCHOPS_LOOP_BODY { return sum + place.pad(value(place), 0); };
  Native<T> total{};
  for (int first = begin; first < end; first += kBlock) {
    const int last = std::min(first + kBlock, end);
    total += reduce_run<T>(first, last, Native<T>{}, step, [](auto a, auto b) { return a + b; });
  }
  return total;
}

// Like `for_each_vector`, for a body that fills `run` by `place.write`. With `streams`, the whole
// cache lines among it bypass the caches.
template <class Stored, class Body>
TORCHOPS_INLINE void write_run(Stored* run, int count, bool streams, Body body) {
  using T = Compute<Stored>;
  constexpr int kPerLine = kCacheLine / sizeof(Stored);
  int done = 0;
  int stop = count;
  if (streams) {
    stop = std::min<int>(-reinterpret_cast<uintptr_t>(run) % kCacheLine / sizeof(Stored), count);
  }
  // The plain loop is instantiated once, and runs before the streamed lines and again after them.
  while (true) {
    for_each_vector<T>(done, stop, body);
    if (stop == count) return;
    done = stop + (count - stop) / kPerLine * kPerLine;
    for (int index = stop; index < done; index += kLanes<T>) {
      body(Whole<T, true>{index});
    }
    stop = count;
  }
}

// Asks for memory that will be needed soon. The address need not be valid.
template <class Stored>
TORCHOPS_INLINE void prefetch(const Stored* run, int64_t index) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(run) + index * sizeof(Stored);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// How far ahead of a loop to prefetch: about what memory delivers while one request is served.
template <class Stored>
constexpr int kLookAhead = 4096 / sizeof(Stored);

// A place in the run at `start` of an array whose type is only known at run time.
template <class T, class Place>
TORCHOPS_INLINE Native<T> load_any(Source source, int64_t start, Place place) {
  if constexpr (std::is_same_v<T, float>) {
    if (source.dtype == DType::kFloat16) return place.load(source.as<Float16>() + start);
    if (source.dtype == DType::kBFloat16) return place.load(source.as<BFloat16>() + start);
  }
  return place.load(source.as<T>() + start);
}

template <class T, class Place>
TORCHOPS_INLINE void store_any(Sink sink, int64_t start, Place place, Native<T> value) {
  if constexpr (std::is_same_v<T, float>) {
    if (sink.dtype == DType::kFloat16) return place.store(sink.as<Float16>() + start, value);
    if (sink.dtype == DType::kBFloat16) return place.store(sink.as<BFloat16>() + start, value);
  }
  place.store(sink.as<T>() + start, value);
}

}  // namespace torchops::logits
