// An op that runs a window op at the least cost per call, for eager mode.
#pragma once

#include "torch/signature.h"

namespace dilconv::ops {

// `call` is the op's name, and then a word for each argument after its tensors: an integer, True,
// False, None, or integers that each end in a comma. A result that the op lacks is undefined.
std::vector<Tensor> window_call(Values arguments);

}  // namespace dilconv::ops
