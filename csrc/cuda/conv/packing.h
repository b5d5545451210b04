// Steps that copy an operand into the workspace, in the layout that a kernel reads best.
// The problem must have no compact_refusal for the multiple given.
#pragma once

#include "core/conv_problem.h"
#include "cuda/conv/pipeline.h"

namespace dilconv::cuda {

// "In" and "out" are those of as_forward_passes. The last index is padded with zeros.
enum class WeightOrder {
  group_out_tap_in,  // in the problem's dtype
  tap_in_group_out,  // in its Accumulator
};

// Points kWeight at the copy.
void pack_weight(Pipeline& pipeline, const ConvProblem& problem, WeightOrder order, int multiple);

enum class ActivationOrder { channels_first, channels_last };

// For float types. Pads the channels of each group with zeros to a multiple, points `buffer` at
// the copy and sets its strides in `problem`.
void pack_activations(Pipeline& pipeline, ConvProblem& problem, ConvBuffer buffer,
                      ActivationOrder order, int multiple);

}  // namespace dilconv::cuda
