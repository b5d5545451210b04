// A convolution's geometry: its rules and its size arithmetic.
#pragma once

#include "core/validation/call.h"

namespace dilconv {

struct ConvGeometry {
  Sizes strides, padding, dilations;  // padding: lo and hi of each axis in turn
  Size groups;
  std::string rule;  // "explicit", or "same" or "causal" with zeros for padding
  bool transposed = false;
  Sizes output_padding;
  // The rule "applied" pads nothing: its `padding` is what the input already holds, and goes here.
  Sizes applied;
  Sizes causal;  // for each axis, where a graph pass has decided it

  // From the arguments stride, padding, dilation, groups and padding_rule and, where the op has
  // them, output_padding, transposed and causal. Raises on bad values.
  explicit ConvGeometry(const Arguments& arguments);

  std::size_t rank() const { return strides.size(); }
  // As `padding`, with the rule applied to these known spatial sizes.
  Sizes pads(const Sizes& input, const Sizes& kernel) const;
  // Whether results along this axis must not depend on later cells. `pads` is from pads().
  bool is_causal(std::size_t axis, const Sizes& pads, const Size& taps) const;
  Sizes output_size(const Sizes& input, const Sizes& kernel) const;
  // With batch and channels. Raises unless the two shapes suit each other.
  Sizes output_shape(const Sizes& input, const Sizes& weight) const;
};

}  // namespace dilconv
