// Cuts a convolution's outputs into blocks whose inputs fit in cache, whatever the dilation.
//
// Outputs one `period` apart (the dilation, at stride 1) lie on one sub-grid and share inputs.
// Along each axis a block takes some neighbouring sub-grids (residues) and a run of cells of each
// (steps), so its halo is taps - 1 steps, however far apart the taps are.
#pragma once

#include <algorithm>

#include "cpu/conv/problem.h"

namespace dilconv::cpu {

// The positions origin + j * outer_step + i * inner_step, in slots numbered j * inner_count + i.
struct Lattice {
  Index origin, inner_count, inner_step, outer_count, outer_step;

  Index size() const { return inner_count * outer_count; }
  Index at(Index slot) const {
    return origin + slot / inner_count * outer_step + slot % inner_count * inner_step;
  }
  // For outputs, whose positions rise with the slot and whose inner step is 1.
  Index slots_below(Index position) const {
    const Index ahead = std::max<Index>(position - origin, 0);
    return std::min(size(),
                    ahead / outer_step * inner_count + std::min(ahead % outer_step, inner_count));
  }
};

// Positions may lie outside the tensor. Cells are numbered in row-major order.
struct Box {
  Range batch;
  Lattice axes[kAxes];
  Index row;  // the cells from one row to the next: at least axes[2].size()

  Index stride(int axis) const { return axis == 2 ? 1 : axis == 1 ? row : row * axes[1].size(); }
  Index cell(Index n, Index z, Index y, Index x) const {
    return ((n * axes[0].size() + z) * axes[1].size() + y) * row + x;
  }
  Index cells() const { return cell(batch.size(), 0, 0, 0); }
};

struct Block {
  Box input, output;
  Index jumps[kAxes];    // input steps per output step
  Index outputs[kAxes];  // the leading output slots that lie inside the tensor

  bool empty() const { return outputs[0] == 0 || outputs[1] == 0 || outputs[2] == 0; }
  // The input slot of an output slot's first tap, and the slots from each tap to the next.
  Index input_slot(int axis, Index slot) const {
    return jumps[axis] == 1 ? slot : slot + (jumps[axis] - 1) * (slot - slot % tap_slots(axis));
  }
  Index tap_slots(int axis) const { return input.axes[axis].inner_count; }
  Index tap_cells(int axis) const { return tap_slots(axis) * input.stride(axis); }
  // The output slots whose `tap` misses the padding.
  Range live_slots(int axis, const Axis& geometry, Index tap) const {
    const Range live = geometry.live_outputs(tap);
    return {output.axes[axis].slots_below(live.begin), output.axes[axis].slots_below(live.end)};
  }
};

// A block of conv.windows(), with each window's place taken by the outputs that share it.
Block upsampled(const Conv& conv, Block windows);

struct BlockLimits {
  // In cells. The smallest block is taken even if it exceeds them.
  double inputs, outputs;
  // Steps come in multiples of these.
  Index tile[kAxes] = {1, 1, 1};
  // Neighbouring outputs of a row read slots at most this far apart.
  Index row_jump = 1 << 30;
  Index row_alignment = 1;
  // What starting a contiguous run costs, in cells.
  double run_overhead = 8;
  // A row without taps is cut at multiples of this, where that leaves a choice.
  Index row_multiple = 1;
  // The sub-grids of a row that a block takes: at least, and at most.
  Index fewest_residues = 1, most_residues = Index{1} << 48;
  Index longest_row = Index{1} << 48;  // of outputs
};

// What the copies of one tensor add up to over all blocks.
struct Traffic {
  double cells;
  double run;  // the typical contiguous length
  Index step;  // between a run's positions
};

class Blocking {
 public:
  Blocking() = default;
  Blocking(const Conv& conv, const BlockLimits& limits);

  Index count() const;
  Block block(Index index) const;
  // No block has more cells than the first.
  Index input_cells() const { return block(0).input.cells(); }
  Index output_cells() const { return block(0).output.cells(); }
  // The input slots between neighbouring outputs of a row.
  Index row_jump() const { return jumps_[2]; }
  Traffic input_traffic() const;
  Traffic output_traffic() const;

 private:
  // `total` things in parts of `size`.
  struct Cut {
    Index total = 1, size = 1;
    Index parts() const { return ceil_div(total, size); }
  };
  // Innermost first: each axis's residues and tiles of steps, from the last axis back; the batch.
  static constexpr int kCuts = 2 * kAxes + 1;
  const Cut& residues(int axis) const { return cuts_[2 * (kAxes - 1 - axis)]; }
  const Cut& tiles(int axis) const { return cuts_[2 * (kAxes - 1 - axis) + 1]; }
  Index input_steps(int axis, Index steps) const {
    return (steps - 1) * jumps_[axis] + axes_[axis].taps;
  }
  bool fits() const;
  bool grow(Cut& cut, double factor);
  double copy_cost() const;

  Axis axes_[kAxes];
  Index jumps_[kAxes] = {};
  Cut cuts_[kCuts];
  BlockLimits limits_{};
};

// Cuts channels into even chunks of at most `most`, each but the last a multiple of `multiple`.
struct Chunks {
  Index total = 0, width = 0, count = 0;

  Chunks() = default;
  Chunks(Index channels, Index most, Index multiple)
      : total(channels),
        width(round_up(ceil_div(channels, ceil_div(channels, most)), multiple)),
        count(ceil_div(channels, width)) {}
  Range operator[](Index i) const { return part(i, width, total); }
  static Range part(Index i, Index width, Index total) {
    return {i * width, std::min(total, (i + 1) * width)};
  }
};

inline Range shifted(Range range, Index by) { return {range.begin + by, range.end + by}; }

}  // namespace dilconv::cpu
