// exp, log and tanh of float and double vectors, to about two units in the last place
// unless noted.
#pragma once

#include <array>
#include <limits>
#include <numbers>

#include "common/cpu/simd.h"

#ifdef __AVX512DQ__
#include <immintrin.h>
#endif

namespace torchops::simd {

// The integer vector that a comparison of two V gives.
template <class V>
using Integers = decltype(V{} < V{});

namespace math_detail {

template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;

template <class T>
constexpr int kExponentBias = std::numeric_limits<T>::max_exponent - 1;

template <class T, int N, class Coefficient>
constexpr std::array<T, N> series(Coefficient coefficient) {
  std::array<T, N> result{};
  for (int i = 0; i < N; ++i) {
    result[i] = static_cast<T>(coefficient(i));
  }
  return result;
}

// (exp(r) - 1) / r for |r| <= ln(2) / 2.
template <class T>
constexpr auto kExpSeries = series<T, sizeof(T) == 4 ? 7 : 13>([](int i) {
  double factorial = 1;
  for (int factor = 2; factor <= i + 1; ++factor) {
    factorial *= factor;
  }
  return 1 / factorial;
});

// The same, fitted for the least relative error of exp(r), which is 9e-8.
constexpr std::array<float, 5> kExpFit = {0.999999705f, 0.49999146f, 0.166676401f, 0.0418984113f,
                                          0.00829023452f};

// log((1 + s) / (1 - s)) / s, in powers of s^2, for |s| <= 0.172.
template <class T>
constexpr auto kLogSeries =
    series<T, sizeof(T) == 4 ? 5 : 11>([](int i) { return 2.0 / (2 * i + 1); });

template <class V, size_t N>
TORCHOPS_INLINE V polynomial(V x, const std::array<Element<V>, N>& coefficients) {
  V sum = broadcast<V>(coefficients[N - 1]);
#pragma GCC unroll 16
  for (size_t i = 2; i <= N; ++i) {
    sum = sum * x + coefficients[N - i];
  }
  return sum;
}

// x = n ln(2) + remainder for a whole number n, and power = 2^n.
template <class V>
struct Reduced {
  V remainder;
  V power;
};

// Adding this rounds to a whole number, and leaves its biased value in the lowest bits.
template <class T>
constexpr T kRounder = T(3) * (int64_t{1} << (kMantissaBits<T> - 1)) + kExponentBias<T>;

template <class V>
TORCHOPS_INLINE Reduced<V> reduce_by_ln2(V x) {
  using T = Element<V>;
  const V shifted = x * std::numbers::log2e_v<T> + kRounder<T>;
  const V n = shifted - kRounder<T>;
  using Bits = Vec<std::make_unsigned_t<Element<Integers<V>>>, kLanes<V>>;
  const V power = bit_cast<V>(bit_cast<Bits>(shifted) << kMantissaBits<T>);
#ifdef __FMA__
  if constexpr (sizeof(T) == 4) return {x - n * std::numbers::ln2_v<T>, power};
#endif
  // The first part of ln(2) has so few bits that its product with n is exact.
  constexpr T kLn2High = 0.693145751953125;
  constexpr T kLn2Low = 1.42860682030941723212e-6;
  return {(x - n * kLn2High) - n * kLn2Low, power};
}

// 2^f for |f| <= 1/2, fitted for the least relative error, which is 3e-6 and 9e-8.
constexpr std::array<float, 5> kQuarticExp2 = {1, 0.693124193f, 0.240240986f, 0.0559064268f,
                                               0.00958285342f};
constexpr std::array<float, 6> kQuinticExp2 = {
    1, 0.693146978f, 0.240222421f, 0.0555073375f, 0.00967151288f, 0.00132647274f};

#ifdef __AVX512DQ__
// 2^f for 0 <= f <= 1, fitted for the least relative error, which is 9e-8.
constexpr std::array<float, 6> kExp2Fit = {
    1, 0.693151312f, 0.240164444f, 0.055799935f, 0.00901699972f, 0.00186714452f};

// One instruction takes the fraction of the exponent, and another applies its whole part. Rounding
// the exponent costs as much as rounding x did: up to |x| units in the last place.
TORCHOPS_INLINE Vec<float, 16> exp_avx512(Vec<float, 16> x) {
  const Vec<float, 16> exponent = x * std::numbers::log2e_v<float>;
  const Vec<float, 16> fraction =
      _mm512_reduce_ps(exponent, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  const __mmask16 is_normal = _mm512_cmp_ps_mask(exponent, _mm512_set1_ps(-126), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(is_normal, polynomial(fraction, kExp2Fit), exponent);
}
#endif

}  // namespace math_detail

struct Math {
  // For x up to the logarithm of the largest number. Results below the normal range are 0, which
  // also spares later arithmetic the cost of subnormals.
  template <class V>
  static TORCHOPS_INLINE V exp(V x) {
    using namespace math_detail;
    using T = Element<V>;
#ifdef __AVX512DQ__
    if constexpr (std::is_same_v<V, Vec<float, 16>>) return exp_avx512(x);
#endif
    constexpr T kSmallest = (1 - kExponentBias<T>)*std::numbers::ln2_v<T>;
    const auto [remainder, power] = reduce_by_ln2(x);
    V ratio;
    if constexpr (sizeof(T) == 4) {
      ratio = polynomial(remainder, kExpFit);
    } else {
      ratio = polynomial(remainder, kExpSeries<T>);
    }
    return x < kSmallest ? V{} : (ratio * remainder + 1) * power;
  }

  // 2^(x * factor) for floats, where that is a normal number, and elsewhere any value. `Degree` is
  // 5, or 4 for a relative error of 3e-6.
  template <int Degree, class V>
  static TORCHOPS_INLINE V exp2_of_product(V x, float factor) {
    using namespace math_detail;
    using Bits = Vec<uint32_t, kLanes<V>>;
    constexpr float kUnbiased = kRounder<float> - kExponentBias<float>;
    const V shifted = x * factor + kUnbiased;
    const V fraction = x * factor - (shifted - kUnbiased);
    const V power =
        Degree == 4 ? polynomial(fraction, kQuarticExp2) : polynomial(fraction, kQuinticExp2);
    return bit_cast<V>(bit_cast<Bits>(power) + (bit_cast<Bits>(shifted) << kMantissaBits<float>));
  }

  // For normal positive numbers, 0 and NaN.
  template <class V>
  static TORCHOPS_INLINE V log(V x) {
    using namespace math_detail;
    using T = Element<V>;
    using Bits = Integers<V>;
    // x = mantissa * 2^exponent, with the mantissa between 1 / sqrt(2) and sqrt(2).
    const Bits least = bit_cast<Bits>(broadcast<V>(std::numbers::sqrt2_v<T> / 2));
    const Bits exponent = (bit_cast<Bits>(x) - least) >> kMantissaBits<T>;
    const V mantissa = bit_cast<V>(bit_cast<Bits>(x) - (exponent << kMantissaBits<T>));
    const V s = (mantissa - 1) / (mantissa + 1);
    const V result =
        convert<T>(exponent) * std::numbers::ln2_v<T> + s * polynomial(s * s, kLogSeries<T>);
    return x > 0 ? result : x == 0 ? broadcast<V>(-std::numeric_limits<T>::infinity()) : x;
  }

  // tanh|x| = -m / (m + 2) with m = exp(-2|x|) - 1, which is formed without cancellation.
  template <class V>
  static TORCHOPS_INLINE V tanh(V x) {
    using namespace math_detail;
    using T = Element<V>;
    using Bits = Integers<V>;
    constexpr T kSaturated = -40;
    const Bits sign = bit_cast<Bits>(broadcast<V>(T(-0.0)));
    const V exponent = bit_cast<V>(bit_cast<Bits>(x + x) | sign);
    const auto [remainder, power] =
        reduce_by_ln2(exponent < kSaturated ? broadcast<V>(kSaturated) : exponent);
    const V m = polynomial(remainder, kExpSeries<T>) * remainder * power + (power - 1);
    return bit_cast<V>((bit_cast<Bits>(m / (m + 2)) & ~sign) | (bit_cast<Bits>(x) & sign));
  }
};

}  // namespace torchops::simd
