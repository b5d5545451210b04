// Elementary functions on vectors. float is good to a few parts in 10^7; double goes lane by lane
// through the C library. NaN passes through all of them.
#pragma once

#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <class V>
DILCONV_INLINE V clamp(V x, LaneOf<V> lowest, LaneOf<V> highest) {
  const V low = splat(lowest), high = splat(highest);
  x = low > x ? low : x;
  return high < x ? high : x;
}

// The highest power's coefficient comes first.
template <class... Rest>
DILCONV_INLINE Floats polynomial(Floats x, float leading, Rest... rest) {
  Floats sum = splat(leading);
  ((sum = multiply_add(sum, x, splat<float>(rest))), ...);
  return sum;
}

// e^x - offset, as 2^n * (e^r - 1) + (2^n - offset), which keeps the digits of a small e^x - 1.
DILCONV_INLINE Floats exp_less(Floats x, float offset) {
  constexpr float kRounder = 0x1.8p23f;
  const Floats bounded = clamp(x, -87.0f, 88.0f);
  const Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(kRounder));
  const Floats n = shifted - kRounder;
  // ln 2 in two parts, the first short enough that its product with n is exact.
  const Floats r =
      multiply_add(n, splat(-0x1.7f7d1cp-20f), multiply_add(n, splat(-0x1.62e4p-1f), bounded));
  const Floats series =
      polynomial(r, 1 / 5040.0f, 1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1.0f) * r;
  const auto power = (Floats)(((Words)shifted + 127) << 23);
  const Floats value = multiply_add(power, series, power - offset);
  const Floats capped = x > 88.0f ? splat(std::numeric_limits<float>::infinity()) : value;
  return x < -87.0f ? splat(0.0f - offset) : capped;
}

DILCONV_INLINE Floats exp(Floats x) { return exp_less(x, 0); }
DILCONV_INLINE Floats expm1(Floats x) { return exp_less(x, 1); }

// The standard normal distribution function, by Abramowitz and Stegun's formula 7.1.26.
DILCONV_INLINE Floats normal_cdf(Floats x) {
  const Floats z = (x < 0 ? -x : x) * 0.70710678f;
  const Floats t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1.0f));
  const Floats tail =
      polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f) * t *
      exp(-z * z) * 0.5f;
  return x < 0 ? tail : 1.0f - tail;
}

enum class Libm { exp, expm1, erf, erfc, log, log1p, sin, cos, sqrt, tanh, pow, atan2 };

template <Libm F, class V>
[[gnu::noinline]] V lane_by_lane(V a, [[maybe_unused]] V b = V{}) {
  for (int i = 0; i < kLanes<LaneOf<V>>; ++i) {
    if constexpr (F == Libm::exp) a[i] = std::exp(a[i]);
    if constexpr (F == Libm::expm1) a[i] = std::expm1(a[i]);
    if constexpr (F == Libm::erf) a[i] = std::erf(a[i]);
    if constexpr (F == Libm::erfc) a[i] = std::erfc(a[i]);
    if constexpr (F == Libm::log) a[i] = std::log(a[i]);
    if constexpr (F == Libm::log1p) a[i] = std::log1p(a[i]);
    if constexpr (F == Libm::sin) a[i] = std::sin(a[i]);
    if constexpr (F == Libm::cos) a[i] = std::cos(a[i]);
    if constexpr (F == Libm::sqrt) a[i] = std::sqrt(a[i]);
    if constexpr (F == Libm::tanh) a[i] = std::tanh(a[i]);
    if constexpr (F == Libm::pow) a[i] = std::pow(a[i], b[i]);
    if constexpr (F == Libm::atan2) a[i] = std::atan2(a[i], b[i]);
  }
  return a;
}

// Whether it holds in every lane.
DILCONV_INLINE bool all_of(Ints holds) {
#if defined(DILCONV_AVX512)
  return _mm512_movepi32_mask((__m512i)holds) == 0xffff;
#elif defined(DILCONV_AVX2)
  return _mm256_movemask_ps((__m256)holds) == 0xff;
#else
  return sum_lanes(holds) == -kLanes<float>;
#endif
}

// Whether every lane is within `bound` of 0, and so none is NaN.
DILCONV_INLINE bool all_within(Floats x, float bound) {
  return all_of((Floats)((Words)x & 0x7fffffff) < bound);
}

// Takes away the nearest multiple n of pi, or for a cosine of pi plus a quarter turn, and sums the
// sine's Taylor series on what is left.
template <Libm F>
DILCONV_INLINE Floats sine(Floats x) {
  if (!all_within(x, 8192)) return lane_by_lane<F>(x);
  constexpr float kRounder = 0x1.8p23f, kPhase = F == Libm::cos ? 0.5f : 0.0f;
  const Floats shifted = multiply_add(x, splat(0.318309886f), splat(kPhase)) + kRounder;
  const Floats n = shifted - kRounder - kPhase;
  // Pi in three parts, the first two short enough that their products with n are exact.
  Floats r = multiply_add(n, splat(-3.140625f), x);
  r = multiply_add(n, splat(-0x1.fb4p-11f), r);
  r = multiply_add(n, splat(-1.509957990978376e-7f), r);
  const Floats square = r * r;
  const Floats series = polynomial(square, 1 / 6227020800.0f, -1 / 39916800.0f, 1 / 362880.0f,
                                   -1 / 5040.0f, 1 / 120.0f, -1 / 6.0f);
  return (Floats)((Words)multiply_add(series, square * r, r) ^ (Words)shifted << 31);
}

// A minimax ratio of polynomials, good to 3.4 parts in 10^7, at a third of the cost of the route
// through exp. Past 9 the ratio is held, and the product with x runs into the limit of 1.
// Its chain of steps is long, so several vectors take each step together.
template <int Count>
DILCONV_INLINE void rational_tanh(Floats (&x)[Count]) {
  constexpr float kAbove[] = {1.33842866e-8f, 2.063582e-5f, 0.0034974576f, 0.133826867f, 1};
  constexpr float kBelow[] = {7.79024731e-7f, 3.28851718e-4f, 0.0258843601f, 0.467160076f, 1};
  // Bounds that the compiler cannot see through become minimums and maximums, not blends.
  const Floats limit = in_register(splat(81.36f));
  const Floats low = in_register(splat(-1.0f)), high = in_register(splat(1.0f));
  Floats z[Count], above[Count], below[Count];
  DILCONV_UNROLL
  for (int i = 0; i < Count; ++i) {
    z[i] = x[i] * x[i];
    z[i] = z[i] < limit ? z[i] : limit;
    above[i] = splat(kAbove[0]);
    below[i] = splat(kBelow[0]);
  }
  DILCONV_UNROLL
  for (int power = 1; power < 5; ++power) {
    DILCONV_UNROLL
    for (int i = 0; i < Count; ++i) {
      above[i] = in_register(multiply_add(above[i], z[i], splat(kAbove[power])));
      below[i] = in_register(multiply_add(below[i], z[i], splat(kBelow[power])));
    }
  }
  DILCONV_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = in_register(x[i] * above[i] / below[i]);
  DILCONV_UNROLL
  for (int i = 0; i < Count; ++i) {
    x[i] = low > x[i] ? low : x[i];
    x[i] = high < x[i] ? high : x[i];
  }
}

DILCONV_INLINE Floats tanh(Floats x) {
  Floats one[] = {x};
  rational_tanh(one);
  return one[0];
}
DILCONV_INLINE Floats sin(Floats x) { return sine<Libm::sin>(x); }
DILCONV_INLINE Floats cos(Floats x) { return sine<Libm::cos>(x); }

DILCONV_INLINE Floats sqrt(Floats x) {
#if defined(DILCONV_AVX512)
  return _mm512_sqrt_ps(x);
#elif defined(DILCONV_AVX2)
  return _mm256_sqrt_ps(x);
#elif defined(DILCONV_NEON)
  return vsqrtq_f32(x);
#else
  return lane_by_lane<Libm::sqrt>(x);
#endif
}

// With x = 2^n * m and m near 1, log(m) is twice the inverse hyperbolic tangent of (m - 1) / (m +
// 1).
DILCONV_INLINE Floats log(Floats x) {
  if (!all_of((x >= std::numeric_limits<float>::min()) &
              (x <= std::numeric_limits<float>::max()))) {
    return lane_by_lane<Libm::log>(x);
  }
  constexpr std::int32_t kRootOfHalf = 0x3f3504f3;
  const Ints n = ((Ints)x - kRootOfHalf) >> 23;
  const auto m = (Floats)((Words)x - ((Words)n << 23));
  const Floats s = (m - 1) / (m + 1), square = s * s;
  const Floats series = polynomial(square, 2 / 9.0f, 2 / 7.0f, 2 / 5.0f, 2 / 3.0f, 2.0f) * s;
  return multiply_add(__builtin_convertvector(n, Floats), splat(0.693147181f), series);
}

// The last term makes up for what 1 + x rounded away.
DILCONV_INLINE Floats log1p(Floats x) {
  const Floats sum = 1 + x, lost = x - (sum - 1);
  return log(sum) + ((sum > 0) & (sum < 4) ? lost / sum : Floats{});
}

// To the nearest integer, and a half to the even one.
template <class V>
DILCONV_INLINE V round(V x) {
  constexpr LaneOf<V> kWhole = sizeof(LaneOf<V>) == 4 ? 0x1p23 : 0x1p52;  // as all above it are
  const V size = x < 0 ? -x : x, rounded = size + kWhole - kWhole;
  return size < kWhole ? (x < 0 ? -rounded : rounded) : x;
}

using Doubles = Vec<double>;
DILCONV_INLINE Doubles exp(Doubles x) { return lane_by_lane<Libm::exp>(x); }
DILCONV_INLINE Doubles expm1(Doubles x) { return lane_by_lane<Libm::expm1>(x); }
DILCONV_INLINE Doubles log(Doubles x) { return lane_by_lane<Libm::log>(x); }
DILCONV_INLINE Doubles log1p(Doubles x) { return lane_by_lane<Libm::log1p>(x); }
DILCONV_INLINE Doubles sin(Doubles x) { return lane_by_lane<Libm::sin>(x); }
DILCONV_INLINE Doubles cos(Doubles x) { return lane_by_lane<Libm::cos>(x); }
DILCONV_INLINE Doubles sqrt(Doubles x) { return lane_by_lane<Libm::sqrt>(x); }
DILCONV_INLINE Doubles tanh(Doubles x) { return lane_by_lane<Libm::tanh>(x); }
DILCONV_INLINE Doubles normal_cdf(Doubles x) {
  return lane_by_lane<Libm::erfc>(-x * M_SQRT1_2) / 2;
}

}  // namespace dilconv::cpu::DILCONV_TARGET
