// The statistics that a norm takes of its input.
#pragma once

#include "core/conv_problem.h"

namespace dilconv {

// The mean and variance of each group of neighbouring channels, in each sample or over all of them.
// A plan's buffers are the input and the result, which is float32 as [2][sample or 1][group].
struct MomentsProblem {
  DType dtype;
  Index batch, channels;
  Index size[kAxes];
  Strides strides;
  Index groups = channels;
  bool per_sample = false;
};

}  // namespace dilconv
