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

inline Vec<double> exp(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::exp(x[i]);
  return x;
}

inline Vec<double> expm1(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::expm1(x[i]);
  return x;
}

inline Vec<double> normal_cdf(Vec<double> x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = std::erfc(-x[i] * M_SQRT1_2) / 2;
  return x;
}

}  // namespace dilconv::cpu::DILCONV_TARGET
