// The problems that CPU algorithms solve: forward passes and weight gradients, in simplest form.
#pragma once

#include <vector>

#include "core/conv_problem.h"

namespace dilconv::cpu {

// The side of an output's own position that its result must not depend on, even by rounding.
enum class Unseen { neither, later, earlier };

// Unlike a ConvProblem's, its padding and weight strides may be negative, and `weight.batch` steps
// within a group only.
struct Conv : ConvProblem {
  Index weight_group = 0;
  Unseen unseen[kAxes] = {};
  bool strided = false;  // as posed, though its phases are not

  // The share of (output, tap) pairs that miss the padding along one axis, and along all.
  double live_share(int axis) const;
  double live_share() const { return live_share(0) * live_share(1) * live_share(2); }
  double outputs() const { return static_cast<double>(batch) * output_cells(); }
};

// For a forward pass or a weight gradient.
Conv to_conv(const ConvProblem& problem);

// An input gradient as forward passes from the output gradient through the transposed weight:
// one for each residue of the input position modulo the stride. Offsets are in elements.
struct Phase {
  Conv conv;
  Index weight_offset = 0;
  Index result_offset = 0;
};

struct Phases {
  std::vector<Phase> phases;
  // Some residue has no tap. `whole` is then a pointwise problem over the entire result.
  bool leaves_gaps = false;
  Conv whole;
};

Phases to_phases(const ConvProblem& input_grad);

}  // namespace dilconv::cpu
