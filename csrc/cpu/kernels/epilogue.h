// The fused epilogue and its gradient, on staged values that are still in cache.
// Every row is padded to whole vectors.
#pragma once

#include "cpu/simd/math.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <class Real>
DILCONV_INLINE void affine_vector(const Affine<Real>& step, Index at, Vec<Real> scale,
                                  Vec<Real> bias) {
  Vec<Real> value = load(step.values + at);
  if (step.integer_values) value = __builtin_convertvector((Mask<Real>)value, Vec<Real>);
  value *= scale;
  if (step.side) value = fused_multiply_add(load(step.side + at), splat(step.side_scale), value);
  store(step.values + at, clamp(value + bias, step.lowest, step.highest));
}

template <class Real>
void affine(const Affine<Real>& arguments) {
  const Affine<Real> step = arguments;  // A copy cannot alias the values.
  if (step.channel_per_row) {
    for (Index r = 0; r < step.rows; ++r) {
      const Vec<Real> scale = splat(step.scales ? step.scales[r] : step.scale);
      const Vec<Real> bias = splat(step.bias ? step.bias[r] : Real{});
      for (Index c = 0; c < step.columns; c += kLanes<Real>) {
        affine_vector(step, r * step.pitch + c, scale, bias);
      }
    }
    return;
  }
  for (Index c = 0; c < step.columns; c += kLanes<Real>) {
    const int count = std::min<Index>(kLanes<Real>, step.columns - c);
    const Vec<Real> scale = step.scales ? load(step.scales + c, count) : splat(step.scale);
    const Vec<Real> bias = step.bias ? load(step.bias + c, count) : Vec<Real>{};
    for (Index r = 0; r < step.rows; ++r) affine_vector(step, r * step.pitch + c, scale, bias);
  }
}

template <class V>
DILCONV_INLINE V sigmoid(V x) {
  return 1 / (1 + exp(-x));
}

template <class V>
DILCONV_INLINE V activated(Activation activation, LaneOf<V> slope, V x) {
  switch (activation) {
    case Activation::none:
      return x;
    case Activation::relu:
      return x < 0 ? V{} : x;
    case Activation::relu6:
      return clamp(x, 0, 6);
    case Activation::leaky_relu:
      return x < 0 ? x * slope : x;
    case Activation::elu:
      return x < 0 ? expm1(x) : x;
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::silu:
      return x / (1 + exp(-x));
    case Activation::hardswish:
      return x * clamp(x + 3, 0, 6) / 6;
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::tanh:
      break;
  }
  const V grown = expm1(2 * clamp(x, -20, 20));
  return grown / (grown + 2);
}

// `saved` is as EpilogueGradProblem says.
template <class V>
DILCONV_INLINE V through_activation(Activation activation, LaneOf<V> slope, V grad, V saved) {
  constexpr LaneOf<V> kDensityAtZero = 0.39894228040143268;
  switch (activation) {
    case Activation::none:
      return grad;
    case Activation::relu:
      return saved <= 0 ? V{} : grad;
    case Activation::relu6:
      return saved <= 0 ? V{} : saved >= 6 ? V{} : grad;
    case Activation::leaky_relu:
      return saved > 0 ? grad : grad * slope;
    case Activation::elu:
      return saved > 0 ? grad : grad * (saved + 1);
    case Activation::gelu:
      return grad * (normal_cdf(saved) + saved * kDensityAtZero * exp(saved * saved / -2));
    case Activation::silu: {
      const V gate = sigmoid(saved);
      return grad * gate * (1 + saved * (1 - gate));
    }
    case Activation::hardswish:
      return saved <= -3 ? V{} : saved >= 3 ? grad : grad * ((2 * saved + 3) / 6);
    case Activation::sigmoid:
      return grad * saved * (1 - saved);
    case Activation::tanh:
      break;
  }
  return grad * (1 - saved * saved);
}

template <class Real>
void activate(Activation activation, Real slope, Real* values, Index count) {
  for (Index i = 0; i < count; i += kLanes<Real>) {
    store(values + i, activated(activation, slope, load(values + i)));
  }
}

template <class Real>
void activation_grad(Activation activation, Real slope, Real* grad, const Real* saved,
                     Index count) {
  for (Index i = 0; i < count; i += kLanes<Real>) {
    store(grad + i, through_activation(activation, slope, load(grad + i), load(saved + i)));
  }
}

template <class Real>
void add_rows(Real* sums, const Real* values, Index rows, Index pitch, Index count) {
  for (Index c = 0; c < count; c += kLanes<Real>) {
    Vec<Real> even{}, odd{};
    Index r = 0;
    for (; r + 2 <= rows; r += 2) {
      even += load(values + r * pitch + c);
      odd += load(values + (r + 1) * pitch + c);
    }
    if (r < rows) even += load(values + r * pitch + c);
    store(sums + c, load(sums + c) + (even + odd));
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
