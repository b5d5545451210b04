// A block as the depthwise row kernels take it: tiles along a row, and lines along the other axes.
#pragma once

#include <vector>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu {

// Where a Box's cells lie: in a tensor with these strides or, with none, staged a vector apart.
struct Placement {
  const Box& box;
  const Box& staged;  // all of `box`, or the part that is not padding
  const Strides* strides;
  Index lanes;

  Index offset(int axis, Index slot) const {
    return strides ? box.axes[axis].at(slot) * strides->spatial[axis]
                   : (slot + box.axes[axis].origin - staged.axes[axis].origin) *
                         staged.stride(axis) * lanes;
  }
  Index step(int axis, Index slots) const { return offset(axis, slots) - offset(axis, 0); }
  Index sample(Index n) const {
    return strides ? (box.batch.begin + n) * strides->batch : staged.cell(n, 0, 0, 0) * lanes;
  }
};

std::vector<DepthwiseTile> depthwise_tiles(const Conv&, const Block&, DepthwiseForm,
                                           const Placement& input, const Placement& output);

// A sub-grid at a time, since its lines share inputs.
std::vector<DepthwiseLine> depthwise_lines(const Conv&, const Block&, int axis, Index weight_step,
                                           const Placement& input, const Placement& output);

}  // namespace dilconv::cpu
