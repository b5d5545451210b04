// Windows and pools: their rules and their size arithmetic.
#pragma once

#include "core/validation/call.h"

namespace dilconv {

// A WindowAxis whose sizes may be symbolic.
struct WindowSizes {
  Size input, output, taps = 1, stride = 1, dilation = 1, base = 1, pad = 0;

  Size span() const { return (taps - 1) * dilation + 1; }
  // Its windows list the outputs of this axis that read each input.
  WindowSizes transposed() const {
    return {output, input, taps, base, dilation, stride, span() - 1 - pad};
  }
  WindowAxis known() const {
    return WindowAxis::make(input.value(), output.value(), taps.value(), stride.value(),
                            dilation.value(), base.value(), pad.value());
  }
};

// A tensor's last axes. Any before them are a batch.
using Window = std::vector<WindowSizes>;

// From window_dimensions, window_strides, base_dilations, window_dilations, padding and, where the
// op has it, same.
Window window_of(const Sizes& shape, const Arguments& arguments);
// From kernel_size, stride, padding, dilation and ceil_mode, by torch's rules.
Window pool_of(const Sizes& shape, const Arguments& arguments);

Sizes result_shape(const Sizes& shape, const Window& window);

}  // namespace dilconv
