// Two ops that run the convolution ops at the least cost per call, for eager mode.
//
// The dispatcher takes longer over a list than a tiny kernel runs, so `geometry` is text: the
// padding rule, groups and rank, then stride, padding, dilation and, only if the convolution is
// transposed, output padding. One space comes before each number.
#pragma once

#include "torch/signature.h"

namespace dilconv::ops {

// conv or conv_transpose.
std::vector<Tensor> conv_forward(Values arguments);

// The gradients of the input, the weight, the bias and the activation's argument. Bit i of `wanted`
// asks for result i, and the others are undefined. `saved` is epilogue_grad's.
//
// A gradient is laid out like its operand. The operand itself is read only for the other's
// gradient, so one may be None: `absent_layout` then lists its shape and then its dim order.
std::vector<Tensor> conv_backward(Values arguments);

}  // namespace dilconv::ops
