// The matrix algorithm's three passes, and what they share.
#pragma once

#include "cpu/conv/matrix/multiplication.h"

namespace dilconv::cpu {

// One way to run a pass.
struct MatrixSchedule {
  TermOrder order;
  ProductForm form;
  bool packs_ahead = false;  // or else each task reads the weight itself
  Index splits = 1;          // at least so many sets of channels, for threads to share
  bool in_place = false;     // a weight gradient is summed in the weight itself
  bool multiplied = false;   // a fold's input is the output of multiplying_positions()
};

Plan plan_matrix_forward(const Conv& conv, const Settings& settings,
                         const MatrixSchedule& schedule);
Plan plan_matrix_weight_grad(const Conv& conv, const Settings& settings,
                             const MatrixSchedule& schedule);
// For the result of to_upsampling().
Plan plan_matrix_fold(const Conv& conv, const Settings& settings, const MatrixSchedule& schedule);

// The pointwise layer that gives each position of such a problem a product for each output channel
// and tap, in the weight's order. Its output is dense and channels-last.
Conv multiplying_positions(const Conv& conv, TermOrder order);

// The cells of `width` values that a block may stage. They are read from the copy in good order, so
// that need not stay in the core's cache.
template <class Real>
double staged_cells(Index width) {
  return kMiB / (width * sizeof(Real));
}

// What a Blocking's outputs move, given that a block's whole rows are one stretch of most tensors.
inline Traffic joined_outputs(const Conv& conv, const Blocking& blocking) {
  Traffic traffic = blocking.output_traffic();
  if (traffic.run == conv.axes[2].output) traffic.run *= blocking.block(0).outputs[1];
  return traffic;
}

// The cycles that it adds to read a weight of so many bytes through once, while `lines` of the
// other operand are multiplied by it. With many of them, prefetching hides most of the wait.
inline double weight_reading_cycles(const Conv& conv, double bytes, double lines) {
  return bytes * cycles_per_byte(conv.caches, bytes) * std::clamp(8 / lines, 0.2, 1.0);
}

}  // namespace dilconv::cpu
