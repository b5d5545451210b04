// All the first-order gradients of a convolution in one call.
#pragma once

#include "torch/signature.h"

namespace dilconv::ops {

// The results are the gradients of the input, the weight, the bias and the activation's argument.
// Bit i of `wanted` asks for result i, and the others are undefined. `saved` is epilogue_grad's.
//
// A gradient is laid out like its operand. The operand itself is read only for the other's
// gradient, so one may be None: `absent_layout` then lists its shape and then its dim order.
std::vector<Tensor> conv_backward(Values arguments);

}  // namespace dilconv::ops
