// What a convolution pass computes, for host and device.
//
// Problems arrive validated: no size is zero, and every size, span, padded size and stride is
// below 2^48. Tensors that are read have any non-negative strides. Tensors that are written do
// not overlap themselves or anything else, and start out uninitialised.
#pragma once

#include "core/functions.h"
#include "core/types.h"

namespace dilconv {

// Ranks 1 and 2 lead with axes of size 1.
constexpr int kAxes = 3;

// Each pass writes one of `output`, `input` and `weight`, and reads the other two.
enum class Pass { forward, input_grad, weight_grad };

// Output o and tap t read input o * stride + t * dilation - pad.
struct Axis {
  Index input = 1;
  Index output = 1;
  Index taps = 1;
  Index stride = 1;
  Index dilation = 1;
  Index pad = 0;

  DILCONV_HOST_DEVICE constexpr Index source(Index o, Index tap) const {
    return o * stride + tap * dilation - pad;
  }
  // The taps of output `o`, and the outputs of `tap`, that miss the padding.
  DILCONV_HOST_DEVICE constexpr Range live_taps(Index o) const {
    return steps_inside(source(o, 0), dilation, taps, input);
  }
  DILCONV_HOST_DEVICE constexpr Range live_outputs(Index tap) const {
    return steps_inside(source(0, tap), stride, output, input);
  }
};

// In elements. For a weight, `batch` steps over output channels (all groups), `channel` over the
// input channels of one group and `spatial` over taps.
struct Strides {
  Index batch = 0;
  Index channel = 0;
  Index spatial[kAxes] = {};
  // NCHW_VECT_C, int8 activations only: four adjacent channels, `channel` stepping over quads.
  bool quads = false;

  DILCONV_HOST_DEVICE constexpr Index channel_offset(Index c) const {
    return quads ? (c >> 2) * channel + (c & 3) : c * channel;
  }
};

// What a pass applies to the activations that it reads, but never to an output gradient:
// activation(input_scale * (value - input_centre) + input_shift). The padding stays zero. CPU and
// floats only.
struct Prologue {
  bool scaled = false;  // whether kInputScale and kInputShift are given, and perhaps kInputCentre
  Activation activation = Activation::none;
  double negative_slope = 0;  // without kInputSlopes
  bool per_sample = false;    // those three have a row for each sample

  DILCONV_HOST_DEVICE constexpr bool any() const {
    return scaled || activation != Activation::none;
  }
};

// result = activation(conv_scale * sum + side_scale * side + bias). The forward pass takes all of
// it, and so does a transposed convolution (the input gradient), whose side input then has the
// input's shape. The weight gradient takes none.
struct Epilogue {
  Activation activation = Activation::none;
  double negative_slope = 0;
  // Each is used when its buffer is null.
  double conv_scale = 1;
  double side_scale = 1;
  // The side input is added to the activation's value instead of its argument.
  bool side_after_activation = false;
  // Whether kMoments is to get the statistics of the result: see Plan::gives_moments.
  bool moments = false;
};

struct ConvProblem {
  Pass pass = Pass::forward;
  // A float type, or int8 for a forward pass whose sums fit int32.
  DType dtype = DType::float32;
  int rank = kAxes;
  Index batch = 1;
  Index groups = 1;
  Index in_channels = 1;   // per group
  Index out_channels = 1;  // per group
  Axis axes[kAxes];
  // Along these axes no result may depend on a cell later than its own window, even by rounding.
  bool causal[kAxes] = {};
  Strides input, weight, output, side;
  Epilogue epilogue;
  Prologue prologue;

  DILCONV_HOST_DEVICE constexpr Index taps() const {
    return axes[0].taps * axes[1].taps * axes[2].taps;
  }
  DILCONV_HOST_DEVICE constexpr Index input_cells() const {
    return axes[0].input * axes[1].input * axes[2].input;
  }
  DILCONV_HOST_DEVICE constexpr Index output_cells() const {
    return axes[0].output * axes[1].output * axes[2].output;
  }
};

// The order of a convolution plan's buffers. All but the first three may be null. The bias and
// scales are contiguous, in float64 for a float64 problem and otherwise in float32.
enum ConvBuffer {
  kInput,
  kWeight,
  kOutput,
  kBias,           // one per channel of the result
  kSide,           // the output's shape and dtype
  kConvScale,      // one per output channel
  kSideScale,      // one value
  kPreactivation,  // written, with the output's strides: the activation's argument
  kInputScale,     // one per channel of the activations that are read
  kInputShift,     // likewise
  kInputCentre,    // likewise
  kInputSlopes,    // likewise: the activation's second operand
  kInputGains,     // likewise: its third
  kSlope,          // one value, in place of Epilogue::negative_slope
  kMoments,        // a cpu::Moments
  kPackedWeight,   // WeightPacking::bytes, aligned as a workspace is
  kConvBuffers,
};

// One pass over an output gradient: result = grad * activation', and its sum per channel.
// `saved` is the activation's argument for gelu, silu and hardswish and its value for the others;
// leaky_relu reads only its sign. With no activation there is only the sum.
struct EpilogueGradProblem {
  DType dtype = DType::float32;
  Index batch = 1;
  Index channels = 1;
  Index size[kAxes] = {1, 1, 1};
  Strides grad, saved, result;
  Activation activation = Activation::none;
  double negative_slope = 0;
};

// The bias gradient may be null, and has the bias's type.
enum EpilogueGradBuffer { kGrad, kSaved, kResult, kBiasGrad };

}  // namespace dilconv
