// Validation of the convolution ops.
#pragma once

#include "core/validation/call.h"

namespace dilconv {

// conv and conv_transpose.
Description describe_conv(const Arguments&);
Description describe_conv_input_grad(const Arguments&);
Description describe_conv_weight_grad(const Arguments&);
Description describe_conv_bias_activation(const Arguments&);
// With or without `out`.
Description describe_conv_chain(const Arguments&);
Description describe_epilogue_grad(const Arguments&);

}  // namespace dilconv
