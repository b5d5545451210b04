// The activations and their derivatives. NaN passes through every activation.
#pragma once

#include "core/conv_problem.h"
#include "cuda/device.cuh"

namespace dilconv::cuda {

template <class F>
DILCONV_DEVICE F clamped(F x, F low, F high) {
  return x < low ? low : x > high ? high : x;
}

template <class F>
DILCONV_DEVICE F sigmoid(F x) {
  return 1 / (1 + std::exp(-x));
}

template <class F>
DILCONV_DEVICE F normal_cdf(F x) {
  return (1 + std::erf(x * F(0.70710678118654752440))) / 2;
}

// Out of line: the unrolled stores of a tile would otherwise each hold a copy.
template <class F>
DILCONV_DEVICE_CALL F activate(Activation activation, F negative_slope, F x) {
  switch (activation) {
    case Activation::relu:
      return x < 0 ? 0 : x;
    case Activation::relu6:
      return clamped<F>(x, 0, 6);
    case Activation::leaky_relu:
      return x > 0 ? x : x * negative_slope;
    case Activation::elu:
      return x > 0 ? x : std::expm1(x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::hardswish:
      return x * clamped<F>(x + 3, 0, 6) / 6;
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::tanh:
      return std::tanh(x);
    default:
      return x;
  }
}

// grad * activation', from what EpilogueGradProblem saves. Flat parts give 0 whatever the gradient.
template <class F>
DILCONV_DEVICE F backpropagate(Activation activation, F negative_slope, F saved, F grad) {
  switch (activation) {
    case Activation::relu:
      return saved <= 0 ? 0 : grad;
    case Activation::relu6:
      return saved <= 0 || saved >= 6 ? 0 : grad;
    case Activation::leaky_relu:
      return saved > 0 ? grad : grad * negative_slope;
    case Activation::elu:
      return saved > 0 ? grad : grad * (saved + 1);
    case Activation::gelu: {
      const F density = std::exp(-saved * saved / 2) * F(0.39894228040143267794);
      return grad * (normal_cdf(saved) + saved * density);
    }
    case Activation::silu: {
      const F gate = sigmoid(saved);
      return grad * gate * (1 + saved * (1 - gate));
    }
    case Activation::hardswish:
      return saved <= -3 ? 0 : saved >= 3 ? grad : grad * (saved / 3 + F(0.5));
    case Activation::sigmoid:
      return grad * saved * (1 - saved);
    case Activation::tanh:
      return grad * (1 - saved * saved);
    default:
      return grad;
  }
}

}  // namespace dilconv::cuda
