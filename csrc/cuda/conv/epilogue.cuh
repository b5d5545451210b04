// The fused epilogue, through which every algorithm stores a forward pass or an input gradient.
#pragma once

#include "core/plan.h"
#include "cuda/conv/activations.cuh"
#include "cuda/conv/geometry.h"

namespace dilconv::cuda {

// Where a sum goes. `channel` is valid even when the site is not `live`.
template <class Position>
struct Site {
  bool live;
  Position channel, result, side;
};

template <class T>
class FusedStore {
 public:
  using Scalar = std::conditional_t<std::is_same_v<T, double>, double, float>;

  FusedStore(const ConvProblem& problem, const Buffers& buffers)
      : result_(static_cast<T*>(buffers[result_buffer(problem.pass)])),
        preactivation_(static_cast<T*>(buffers[kPreactivation])),
        side_(static_cast<const T*>(buffers[kSide])),
        bias_(static_cast<const Scalar*>(buffers[kBias])),
        conv_scales_(static_cast<const Scalar*>(buffers[kConvScale])),
        side_scales_(static_cast<const Scalar*>(buffers[kSideScale])),
        conv_scale_(static_cast<Scalar>(problem.epilogue.conv_scale)),
        side_scale_(static_cast<Scalar>(problem.epilogue.side_scale)),
        negative_slope_(static_cast<Scalar>(problem.epilogue.negative_slope)),
        activation_(problem.epilogue.activation) {}

  // Stores sums[i] at site(i). Each option is tested once for all N, and every load is issued
  // before the first store, which the compiler must otherwise assume to overwrite it.
  template <int N, class Locate>
  DILCONV_DEVICE void operator()(const Accumulator<T> (&sums)[N], Locate site) const {
    Scalar values[N];
    const auto each = [&](auto body) {
      DILCONV_UNROLL
      for (int i = 0; i < N; ++i) body(values[i], site(i));
    };
    DILCONV_UNROLL
    for (int i = 0; i < N; ++i) values[i] = static_cast<Scalar>(sums[i]);
    if (conv_scales_) {
      each([&](Scalar& x, auto at) { x = rounded_product(x, conv_scales_[at.channel]); });
    } else {
      each([&](Scalar& x, auto) { x = rounded_product(x, conv_scale_); });
    }
    if (side_) {
      const Scalar scale = side_scales_ ? *side_scales_ : side_scale_;
      each([&](Scalar& x, auto at) {
        x = std::fma(static_cast<Scalar>(widen(at.live ? side_[at.side] : T{})), scale, x);
      });
    }
    if (bias_) each([&](Scalar& x, auto at) { x += bias_[at.channel]; });
    if (!kQuantized && preactivation_) {
      each([&](Scalar x, auto at) {
        if (at.live) preactivation_[at.result] = narrow<T>(x);
      });
    }
    if (activation_ == Activation::relu) {
      each([&](Scalar& x, auto) { x = x < 0 ? 0 : x; });
    } else if (!kQuantized && activation_ != Activation::none) {
      each([&](Scalar& x, auto) { x = activate(activation_, negative_slope_, x); });
    }
    each([&](Scalar x, auto at) {
      if constexpr (kQuantized) x = std::rint(std::fmin(std::fmax(x, -128.0f), 127.0f));
      if (at.live) result_[at.result] = narrow<T>(x);
    });
  }

 private:
  static constexpr bool kQuantized = std::is_same_v<T, std::int8_t>;

  T *result_, *preactivation_;
  const T* side_;
  const Scalar *bias_, *conv_scales_, *side_scales_;
  Scalar conv_scale_, side_scale_, negative_slope_;
  Activation activation_;
};

}  // namespace dilconv::cuda
