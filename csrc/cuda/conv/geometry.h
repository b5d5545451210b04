// A convolution in 32 bits, as the tuned kernels take it.
#pragma once

#include <string>
#include <vector>

#include "core/conv_problem.h"
#include "core/plan.h"

namespace dilconv::cuda {

// In elements. It wraps, so a place in the padding may be named on the way to a real one.
using Offset = std::uint32_t;

struct Layout {
  Offset batch, channel, spatial[kAxes];
  bool quads;

  DILCONV_HOST_DEVICE Offset channel_offset(int c) const {
    return quads ? (c >> 2) * channel + (c & 3) : c * channel;
  }
  // From one channel to the next, on average.
  double channel_step() const { return quads ? channel / 4.0 : channel; }
  DILCONV_HOST_DEVICE Offset cell_offset(int n, const int (&at)[kAxes]) const {
    return n * batch + at[0] * spatial[0] + at[1] * spatial[1] + at[2] * spatial[2];
  }
};

// An Axis whose `taps` may be 0 and whose `pad` may be negative.
struct CompactAxis {
  int input, output, taps, stride, dilation, pad;
  int tap_pitch;  // from one tap to the next, among the weight's row-major taps

  DILCONV_HOST_DEVICE int source(int o, int tap) const { return o * stride + tap * dilation - pad; }
  DILCONV_HOST_DEVICE bool holds(int i) const {
    return static_cast<unsigned>(i) < static_cast<unsigned>(input);
  }
};

struct Geometry {
  int batch, groups, in_channels, out_channels;
  CompactAxis axes[kAxes];
  Layout input, output, side;
  int weight_taps;
  int first_tap;
  Offset first_output, first_side;

  DILCONV_HOST_DEVICE int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  DILCONV_HOST_DEVICE int output_cells() const {
    return axes[0].output * axes[1].output * axes[2].output;
  }
  // Of the input and the output together.
  double elements() const;
};

// Why the functions below cannot describe the problem, with the channels of a group rounded up to
// a multiple; empty when they can.
std::string compact_refusal(const ConvProblem& problem, int channel_multiple = 1);

Layout compact(const Strides& strides);
Geometry compact(const ConvProblem& problem);

// A forward pass as itself, or an input gradient as forward passes that read the output gradient:
// one at stride 1, with reversed taps, for the input cells of each remainder modulo the stride.
std::vector<Geometry> as_forward_passes(const ConvProblem& problem);

// What a forward pass or an input gradient reads beside the weight, and what it writes.
inline ConvBuffer source_buffer(Pass pass) { return pass == Pass::forward ? kInput : kOutput; }
inline ConvBuffer result_buffer(Pass pass) { return pass == Pass::forward ? kOutput : kInput; }
inline bool reads(Pass pass, ConvBuffer buffer) {
  return pass == Pass::weight_grad || buffer == source_buffer(pass);
}

// The input, the output or the side input of a problem, seen alone.
struct Activations {
  Index channels;  // per group
  Index size[kAxes];
  Strides strides;

  DILCONV_HOST_DEVICE Index cells() const { return size[0] * size[1] * size[2]; }
};
Activations activations(const ConvProblem& problem, ConvBuffer buffer);

// Whether neighbouring channels lie closer in memory than neighbouring cells.
bool channels_are_innermost(const Strides& strides, Index channels, const Index (&size)[kAxes]);
bool channels_are_innermost(const ConvProblem& problem, ConvBuffer buffer);

// `width` neighbouring channels, or cells in row-major order, that move in one aligned access.
struct Runs {
  int width;
  bool across_channels;
};

// Whether the strides cut a tensor into such runs. One across channels may span several groups.
bool lies_in_runs(const ConvProblem& problem, ConvBuffer buffer, Runs runs);

// What must hold for a kernel to access some tensors in runs. Plans see strides but not addresses,
// and a slice can start anywhere, so a launch settles the rest.
class RunCondition {
 public:
  // The result brings the side input and the preactivation with it.
  RunCondition(const ConvProblem& problem, std::vector<ConvBuffer> tensors, Runs runs);

  bool is_possible() const { return possible_; }
  bool holds(const Buffers& buffers) const;

  // Makes `plan` run `fallback` whenever the condition does not hold.
  void guard(Plan& plan, const Plan& fallback) const;

 private:
  std::vector<ConvBuffer> tensors_;
  std::size_t run_bytes_;
  bool possible_ = true, side_fits_ = true;
};

}  // namespace dilconv::cuda
