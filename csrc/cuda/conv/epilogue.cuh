// The fused epilogue, through which every algorithm stores a forward pass or an input gradient.
#pragma once

#include "core/plan.h"
#include "cuda/conv/activations.cuh"
#include "cuda/conv/geometry.h"

namespace dilconv::cuda {

// Where a run of sums starts. `channel` is valid even when the site is not `live`.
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
        activation_(problem.epilogue.activation),
        side_is_late_(problem.epilogue.side_after_activation) {}

  // Stores each run of kWidth sums at site(run), as one aligned access (see RunCondition). Along a
  // run the channel grows by `channel_step`, 0 or 1. Each option is tested once for all N.
  template <int kWidth, int N, class Locate>
  DILCONV_DEVICE void runs(const Accumulator<T> (&sums)[N], int channel_step, Locate site) const {
    using Run = Pack<T, kWidth>;
    Scalar values[N];
    const auto each = [&](auto body) {
      DILCONV_UNROLL
      for (int i = 0; i < N; ++i)
        body(values[i], site(i / kWidth).channel + i % kWidth * channel_step);
    };
    const auto add_side = [&] {
      const Scalar scale = side_scales_ ? *side_scales_ : side_scale_;
      DILCONV_UNROLL
      for (int first = 0; first < N; first += kWidth) {
        const auto at = site(first / kWidth);
        const Run side = at.live ? *reinterpret_cast<const Run*>(side_ + at.side) : Run{};
        DILCONV_UNROLL
        for (int i = 0; i < kWidth; ++i) {
          values[first + i] =
              std::fma(static_cast<Scalar>(widen(side.at[i])), scale, values[first + i]);
        }
      }
    };
    const auto write = [&](T* tensor) {
      DILCONV_UNROLL
      for (int first = 0; first < N; first += kWidth) {
        Run run;
        DILCONV_UNROLL
        for (int i = 0; i < kWidth; ++i) run.at[i] = narrow<T>(values[first + i]);
        const auto at = site(first / kWidth);
        if (at.live) *reinterpret_cast<Run*>(tensor + at.result) = run;
      }
    };
    DILCONV_UNROLL
    for (int i = 0; i < N; ++i) values[i] = static_cast<Scalar>(sums[i]);
    // Without a bias this reads a zero, which leaves the loads free to be shared.
    const Scalar* biases = bias_ ? bias_ : zero<Scalar>();
    const auto bias = [&](auto channel) { return biases[bias_ ? channel : 0]; };
    // int8 rounds each step, to agree with the CPU bit for bit.
    const auto scale_by = [&](auto factor) {
      each([&](Scalar& x, auto channel) {
        x = kQuantized ? rounded_product(x, factor(channel))
                       : std::fma(x, factor(channel), bias(channel));
      });
    };
    if (conv_scales_) {
      scale_by([&](auto channel) { return conv_scales_[channel]; });
    } else {
      scale_by([&](auto) { return conv_scale_; });
    }
    if (side_ && !side_is_late_) add_side();
    if (kQuantized) each([&](Scalar& x, auto channel) { x += bias(channel); });
    if (!kQuantized && preactivation_) write(preactivation_);
    if (activation_ == Activation::relu) {
      each([&](Scalar& x, auto) { x = x < 0 ? 0 : x; });
    } else if (!kQuantized && activation_ != Activation::none) {
      each([&](Scalar& x, auto) { x = activate(activation_, negative_slope_, x); });
    }
    if (side_ && side_is_late_) add_side();
    if constexpr (kQuantized) {
      each([&](Scalar& x, auto) { x = std::rint(std::fmin(std::fmax(x, -128.0f), 127.0f)); });
    }
    write(result_);
  }

  // Stores sums[i] at site(i).
  template <int N, class Locate>
  DILCONV_DEVICE void operator()(const Accumulator<T> (&sums)[N], Locate site) const {
    runs<1>(sums, 0, site);
  }

 private:
  static constexpr bool kQuantized = std::is_same_v<T, std::int8_t>;

  T *result_, *preactivation_;
  const T* side_;
  const Scalar *bias_, *conv_scales_, *side_scales_;
  Scalar conv_scale_, side_scale_, negative_slope_;
  Activation activation_;
  bool side_is_late_;
};

}  // namespace dilconv::cuda
