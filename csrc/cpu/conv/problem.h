// The problems that CPU algorithms solve: forward passes and weight gradients, in simplest form.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "core/conv_problem.h"
#include "core/plan.h"

namespace dilconv::cpu {

// Whether positions along a row are closer together than channels.
inline bool is_planar(const Strides& strides) {
  return !strides.quads && strides.spatial[2] != 0 && strides.spatial[2] < strides.channel;
}

// Whether `channels` of each cell stay in cache as well as a copy would. Cells a large power of two
// apart compete for a small share of the sets.
inline bool spreads(const Strides& strides, Index channels) {
  return (strides.spatial[2] & -strides.spatial[2]) <= 2 * channels;
}

// Unlike a ConvProblem's, its padding and weight strides may be negative, and `weight.batch` steps
// within a group only.
struct Conv : ConvProblem {
  Index weight_group = 0;
  bool strided = false;       // as posed, though its phases are not
  Caches caches{};            // that it is planned for; set by Driver
  bool fetches_ahead = true;  // of staging, where a tensor is too large for the core's cache
  // Only in the result of to_upsampling(): the axes of the convolution that it transposes.
  std::optional<std::array<Axis, kAxes>> transposes{};

  // How many neighbouring outputs read the same window of inputs, along one axis and along all.
  Index upsampling(int axis) const { return transposes ? (*transposes)[axis].stride : 1; }
  Index upsampling() const { return upsampling(0) * upsampling(1) * upsampling(2); }
  // The problem with one output for each such window.
  Conv windows() const;
  bool dilated() const;

  // The share of (output, tap) pairs that miss the padding along one axis, and along all.
  double live_share(int axis) const;
  double live_share() const { return live_share(0) * live_share(1) * live_share(2); }
  double outputs() const { return static_cast<double>(batch) * output_cells(); }

  // Whether tensors are stored in the type that sums are kept in.
  bool holds_reals() const { return dtype == DType::float32 || dtype == DType::float64; }
  // Whether kernels can take vectors of channels from a tensor as it is.
  bool holds_vectors(const Strides& strides) const { return holds_reals() && strides.channel == 1; }
  // Whether that holds for the input, there is no prologue, and even the padding's offsets would
  // fit in an Index.
  bool addresses_in_place() const;
  bool side_lies_as_output() const;
};

// `conv` with an input or a weight read as 32-bit words of `channels` adjacent input channels each,
// if that tensor's strides allow it. The other tensors' strides no longer apply.
std::optional<Conv> as_words(const Conv& conv, Strides Conv::* tensor, int channels);

// With very few channels and no dilation along a row, the row's taps read adjacent values of an
// unpadded [cell][channel] buffer, and make a deeper reduction if they are taken for channels.
// Returns the problem seen that way, in which they are all live, or else `conv` as it is.
Conv with_row_taps_as_channels(const Conv& conv);

// For a forward pass or a weight gradient.
Conv to_conv(const ConvProblem& problem);

// An input gradient as forward passes from the output gradient through the transposed weight:
// one for each residue of the input position modulo the stride. Offsets are in elements.
struct Phase {
  Conv conv;
  Index weight_offset = 0;
  Index result_offset = 0, side_offset = 0;
};

struct Phases {
  std::vector<Phase> phases;
  // Some residue has no tap. `whole` is then a pointwise problem over the entire result.
  bool leaves_gaps = false;
  Conv whole;

  bool is_one_pass() const { return phases.size() == 1 && !leaves_gaps; }
};

Phases to_phases(const ConvProblem& input_grad);

// An input gradient as one forward pass over all its residues, with the taps in the weight's own
// order. Its `axes` give only the sizes of the tensors and of the kernel. There is none if a
// dilation takes a kernel across many strides, or if the strides multiply to more than a few
// thousand.
std::optional<Conv> to_upsampling(const ConvProblem& input_grad);

}  // namespace dilconv::cpu
