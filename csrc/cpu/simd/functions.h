// The functions of core/functions.h on vectors. NaN passes through all but the comparisons.
#pragma once

#include "cpu/simd/math.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <class V>
DILCONV_INLINE V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}

template <class V>
DILCONV_INLINE V one_where(Mask<LaneOf<V>> holds) {
  return holds ? splat<LaneOf<V>>(1) : V{};
}

template <class V>
DILCONV_INLINE V softplus(V x) {
  return (x > 0 ? x : V{}) + log1p(exp(x < 0 ? x : -x));
}

// tanh(softplus(x)), from one exponential.
template <class V>
DILCONV_INLINE V mish_gate(V x) {
  const V grown = exp(clamp(x, -1000, 20)), above = grown * (grown + 2);
  return above / (above + 2);
}

// The argument of the sigmoid that GELU's tanh form multiplies by.
template <class V>
DILCONV_INLINE V gelu_tanh_argument(V x) {
  return x * (x * x * LaneOf<V>(0.07135481627260025) + LaneOf<V>(1.5957691216057308));
}

template <class V>
DILCONV_INLINE V normal_density(V x) {
  return LaneOf<V>(0.39894228040143268) * exp(x * x / -2);
}

// The derivative of x * sigmoid(u), given x times u's derivative, and the sigmoid.
template <class V>
DILCONV_INLINE V gated_slope(V growth, V gate) {
  return gate * (1 + growth * (1 - gate));
}

template <class V>
DILCONV_INLINE V gelu_tanh_slope(V x) {
  const V growth = x * (x * x * LaneOf<V>(0.21406444881780075) + LaneOf<V>(1.5957691216057308));
  return gated_slope(growth, sigmoid(gelu_tanh_argument(x)));
}

template <class V>
DILCONV_INLINE V mish_slope(V x) {
  const V gate = mish_gate(x);
  return gate + x * sigmoid(x) * (1 - gate * gate);
}

template <Function F, class V>
DILCONV_INLINE V apply(V x, [[maybe_unused]] V b = V{}, [[maybe_unused]] V c = V{}) {
  using enum Function;
  namespace math = DILCONV_TARGET;  // whose names the enumerators hide
  using Real = LaneOf<V>;
  // clang-format off
  if constexpr (F == none) return x;
  if constexpr (F == relu) return x < 0 ? V{} : x;
  if constexpr (F == relu6) return clamp(x, 0, 6);
  if constexpr (F == leaky_relu) return x < 0 ? x * b : x;
  if constexpr (F == elu) return x < 0 ? math::expm1(x) : x;
  if constexpr (F == gelu) return x * normal_cdf(x);
  if constexpr (F == silu) return x / (1 + math::exp(-x));
  if constexpr (F == hardswish) return x * clamp(x + 3, 0, 6) * (Real{1} / 6);
  if constexpr (F == sigmoid) return math::sigmoid(x);
  if constexpr (F == tanh) return math::tanh(x);
  if constexpr (F == gelu_tanh) return x / (1 + math::exp(-gelu_tanh_argument(x)));
  if constexpr (F == hardsigmoid) return clamp(x + 3, 0, 6) / 6;
  if constexpr (F == mish) return x * mish_gate(x);
  if constexpr (F == softplus) return math::softplus(x);
  if constexpr (F == snake) return math::multiply_add(apply<square>(math::sin(b * x)), c, x);
  if constexpr (F == abs) return x <= 0 ? 0 - x : x;
  if constexpr (F == square) return x * x;
  if constexpr (F == sqrt) return math::sqrt(x);
  if constexpr (F == rsqrt) return 1 / math::sqrt(x);
  if constexpr (F == exp) return math::exp(x);
  if constexpr (F == expm1) return math::expm1(x);
  if constexpr (F == log) return math::log(x);
  if constexpr (F == log1p) return math::log1p(x);
  if constexpr (F == sin) return math::sin(x);
  if constexpr (F == cos) return math::cos(x);
  if constexpr (F == erf) return lane_by_lane<Libm::erf>(x);
  if constexpr (F == floor) return math::round(x) - one_where<V>(math::round(x) > x);
  if constexpr (F == round) return math::round(x);
  if constexpr (F == sign) return one_where<V>(x > 0) - one_where<V>(x < 0);
  if constexpr (F == add) return x + b;
  if constexpr (F == subtract) return x - b;
  if constexpr (F == multiply) return x * b;
  if constexpr (F == divide) return x / b;
  if constexpr (F == maximum) return b == b ? (b > x ? b : x) : b;
  if constexpr (F == minimum) return b == b ? (b < x ? b : x) : b;
  if constexpr (F == power) return lane_by_lane<Libm::pow>(x, b);
  if constexpr (F == atan2) return lane_by_lane<Libm::atan2>(x, b);
  if constexpr (F == greater) return one_where<V>(x > b);
  if constexpr (F == at_least) return one_where<V>(x >= b);
  if constexpr (F == equal) return one_where<V>(x == b);
  if constexpr (F == select) return x != 0 ? b : c;
  if constexpr (F == multiply_add) return math::multiply_add(x, b, c);
  if constexpr (F == relu_grad) return x <= 0 ? V{} : b;
  if constexpr (F == relu6_grad) return x <= 0 ? V{} : x >= 6 ? V{} : b;
  if constexpr (F == leaky_relu_grad) return x > 0 ? b : b * c;
  if constexpr (F == elu_grad) return x > 0 ? b : b * (x + 1);
  if constexpr (F == gelu_grad) return b * (normal_cdf(x) + x * normal_density(x));
  if constexpr (F == silu_grad) return b * gated_slope(x, math::sigmoid(x));
  if constexpr (F == hardswish_grad) return x <= -3 ? V{} : x >= 3 ? b : b * ((2 * x + 3) / 6);
  if constexpr (F == sigmoid_grad) return b * x * (1 - x);
  if constexpr (F == tanh_grad) return b * (1 - x * x);
  if constexpr (F == gelu_tanh_grad) return b * gelu_tanh_slope(x);
  if constexpr (F == hardsigmoid_grad) return x > -3 ? x < 3 ? b / 6 : V{} : V{};
  if constexpr (F == mish_grad) return b * mish_slope(x);
  if constexpr (F == softplus_grad) return b * math::sigmoid(x);
  // clang-format on
}

}  // namespace dilconv::cpu::DILCONV_TARGET
