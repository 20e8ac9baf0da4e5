// A chunk of points with a line of kChunk values per class, so that vectors run across points
// whatever the number of classes.
#pragma once

#include "common/cpu/math.h"
#include "common/runtime.h"
#include "lattice/cpu/tiling.h"

namespace torchops::crf {

using lattice::kChunk;

template <class T>
class Scores {
 public:
  explicit Scores(int classes) : classes_(classes), values_(int64_t{classes} * kChunk) {
    std::fill_n(values_.data(), int64_t{classes} * kChunk, 0);
  }

  // Some of the classes, for the lattice's loads and stores.
  Channels channels(int first, int count) const { return planes_of(line(first), count, kChunk); }

  void load(const T* source, int64_t stride, int count) {
    for (int label = 0; label < classes_; ++label) {
      if (count == kChunk) {
        copy_line(source + label * stride, line(label));
      } else {
        std::fill(std::copy_n(source + label * stride, count, line(label)), line(label + 1), 0);
      }
    }
  }

  void store(T* target, int64_t stride, int count) const {
    for (int label = 0; label < classes_; ++label) {
      if (count == kChunk) {
        copy_line(line(label), target + label * stride);
      } else {
        std::copy_n(line(label), count, target + label * stride);
      }
    }
  }

  // Subtracts each point's largest score, beside which its messages might be rounded away.
  void centre() {
    Line peaks;
    find_peaks(peaks);
    for (int label = 0; label < classes_; ++label) {
      for_each_vector([&](int vector, int point) {
        simd::store(line(label) + point, at(label, point) - peaks[vector]);
      });
    }
  }

  void add(const Scores& messages) {
    T* __restrict sums = line(0);
    const T* terms = messages.line(0);
    for (int64_t index = 0; index < int64_t{classes_} * kChunk; ++index) {
      sums[index] += terms[index];
    }
  }

  // Multiplies by a factor for each of `count` points.
  void multiply(const T* __restrict factors, int count) {
    for (int label = 0; label < classes_; ++label) {
      std::transform(factors, factors + count, line(label), line(label), std::multiplies<>());
    }
  }

  // Adds diagonal[class] * factors[point] * messages[class * stride + point] to `count` points.
  void add_scaled(const T* messages, int64_t stride, const T* diagonal, const T* factors,
                  int count) {
    for (int label = 0; label < classes_; ++label, messages += stride) {
      T* __restrict sums = line(label);
      for (int point = 0; point < count; ++point) {
        sums[point] += diagonal[label] * (factors[point] * messages[point]);
      }
    }
  }

  void add_mixed(const Scores& messages, const T* matrix) {
    for (int64_t label = 0; label < classes_; ++label) {
      alignas(64) T sums[kChunk];
      std::copy_n(line(label), kChunk, sums);
      for (int other = 0; other < classes_; ++other) {
        const T* message = messages.line(other);
        for (int point = 0; point < kChunk; ++point) {
          sums[point] += matrix[label * classes_ + other] * message[point];
        }
      }
      std::copy_n(sums, kChunk, line(label));
    }
  }

  // Returns whether the first `count` points have a softmax.
  bool softmax(bool log, int count) {
    Line peaks;
    Line totals{};
    find_peaks(peaks);
    for (int label = 0; label < classes_; ++label) {
      for_each_vector([&](int vector, int point) {
        const Values shifted = at(label, point) - peaks[vector];
        const Values power = simd::Math::exp(shifted);
        simd::store(line(label) + point, log ? shifted : power);
        totals[vector] += power;
      });
    }
    Line factors;
    alignas(64) T sums[kChunk];
    for_each_vector([&](int vector, int point) {
      factors[vector] = log ? simd::Math::log(totals[vector]) : 1 / totals[vector];
      simd::store(sums + point, totals[vector]);
    });
    for (int label = 0; label < classes_; ++label) {
      for_each_vector([&](int vector, int point) {
        const Values value = at(label, point);
        simd::store(line(label) + point,
                    log ? value - factors[vector] : flush(value * factors[vector]));
      });
    }
    return std::count_if(sums, sums + count, [](T total) { return total > 0; }) == count;
  }

 private:
  using Values = simd::Native<T>;
  using Line = Values[kChunk / simd::kLanes<Values>];

  // A class's whole line at a time, whose vectors do not wait for each other.
  template <class Visit>
  TORCHOPS_INLINE static void for_each_vector(Visit visit) {
#pragma GCC unroll 8
    for (int vector = 0; vector < kChunk / simd::kLanes<Values>; ++vector) {
      visit(vector, vector * simd::kLanes<Values>);
    }
  }

  // memcpy would take narrower vectors.
  static void copy_line(const T* source, T* target) {
    for_each_vector(
        [&](int, int point) { simd::store(target + point, simd::load<Values>(source + point)); });
  }

  // Splatting a smaller probability would make subnormals, which some CPUs handle very slowly.
  static Values flush(Values probability) {
    constexpr T kNegligible = sizeof(T) == 4 ? 1e-24 : 1e-280;
    return probability < kNegligible ? Values{} : probability;
  }

  void find_peaks(Line& peaks) const {
    for_each_vector([&](int vector, int point) { peaks[vector] = at(0, point); });
    for (int label = 1; label < classes_; ++label) {
      for_each_vector([&](int vector, int point) {
        peaks[vector] = at(label, point) > peaks[vector] ? at(label, point) : peaks[vector];
      });
    }
  }

  T* line(int64_t label) const { return values_.data() + label * kChunk; }
  Values at(int label, int point) const { return simd::load<Values>(line(label) + point); }

  int classes_;
  Buffer<T> values_;
};

}  // namespace torchops::crf
