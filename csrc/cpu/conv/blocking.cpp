#include "cpu/conv/blocking.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace dilconv::cpu {

Blocking::Blocking(const Conv& conv, const BlockLimits& limits) : limits_(limits) {
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = axes_[a] = conv.axes[a];
    const Index common = std::gcd(axis.stride, axis.dilation);
    Index period = axis.dilation / common;
    jumps_[a] = axis.stride / common;
    // Rows must map outputs to inputs evenly. Where they would not, or taps share no input, every
    // output is a residue of its own and each tap gets its own copy of the inputs.
    const bool uneven = a == 2 && jumps_[a] > 1 && (period > 1 || jumps_[a] > limits.row_jump);
    if (uneven || axis.taps == 1 || jumps_[a] > axis.taps || period >= axis.output) {
      period = axis.output;
      jumps_[a] = 1;
    }
    cuts_[2 * (kAxes - 1 - a)].total = period;
    cuts_[2 * (kAxes - 1 - a) + 1].total = ceil_div(axis.output, period * limits.tile[a]);
  }
  cuts_[kCuts - 1].total = conv.batch;
  cuts_[0].size = std::min(limits.fewest_residues, cuts_[0].total);

  // Grow whichever cut saves most copying for the room it takes, the innermost on a tie.
  for (const double factor : {2.0, 1.2}) {
    for (;;) {
      const double cost = copy_cost();
      double best_gain = -1;
      int best = -1;
      for (int c = 0; c < kCuts; ++c) {
        const Cut before = cuts_[c];
        if (!grow(cuts_[c], factor)) continue;
        const double growth = std::log2(static_cast<double>(cuts_[c].size) / before.size);
        const double gain = (1 - copy_cost() / cost) / growth;
        cuts_[c] = before;
        if (gain > best_gain + 1e-3) best_gain = gain, best = c;
      }
      if (best < 0) break;
      grow(cuts_[best], factor);
    }
  }
}

// Leaves `cut` alone, and says so, if it is whole already or would no longer fit.
bool Blocking::grow(Cut& cut, double factor) {
  const Cut before = cut;
  const Index parts = cut.parts();
  if (parts == 1) return false;
  const auto fewer = static_cast<Index>(std::ceil(parts / factor));
  cut.size = ceil_div(cut.total, std::min(fewer, parts - 1));
  if (&cut == cuts_) cut.size = std::min(round_up(cut.size, limits_.row_multiple), cut.total);
  if (cut.size > before.size && fits()) return true;
  cut = before;
  return false;
}

bool Blocking::fits() const {
  if (residues(2).size > limits_.most_residues) return false;
  if (residues(2).size * tiles(2).size * limits_.tile[2] > limits_.longest_row) return false;
  double inputs = cuts_[kCuts - 1].size, outputs = inputs;
  for (int a = 0; a < kAxes; ++a) {
    const Index steps = tiles(a).size * limits_.tile[a];
    const Index alignment = a == 2 ? limits_.row_alignment : 1;
    inputs *= round_up(residues(a).size * input_steps(a, steps), alignment);
    outputs *= round_up(residues(a).size * steps, alignment);
  }
  // Filling a row's padding is free.
  const bool within_smallest = outputs <= limits_.row_alignment;
  return within_smallest || (inputs <= limits_.inputs && outputs <= limits_.outputs);
}

double Blocking::copy_cost() const {
  const Traffic input = input_traffic(), output = output_traffic();
  return input.cells * (1 + limits_.run_overhead / input.run) +
         output.cells * (1 + limits_.run_overhead / output.run);
}

Traffic Blocking::input_traffic() const {
  double cells = cuts_[kCuts - 1].total;
  for (int a = 0; a < kAxes; ++a) {
    const double steps = tiles(a).total * limits_.tile[a];
    const double halo = static_cast<double>(tiles(a).parts()) * (axes_[a].taps - jumps_[a]);
    cells *= residues(a).total * (steps * jumps_[a] + halo);
  }
  const Axis& row = axes_[2];
  const Index inner = residues(2).size;
  const double outer = input_steps(2, tiles(2).size * limits_.tile[2]);
  if (inner == 1) return {cells, row.dilation == 1 ? outer : 1, row.dilation};
  const double run = inner * row.stride == row.dilation ? inner * outer : inner;
  return {cells, std::min<double>(run, row.input), row.stride};
}

Traffic Blocking::output_traffic() const {
  double cells = cuts_[kCuts - 1].total;
  for (const Axis& axis : axes_) cells *= axis.output;
  const Index steps = residues(2).parts() == 1 ? tiles(2).size * limits_.tile[2] : 1;
  return {cells, static_cast<double>(std::min(residues(2).size * steps, axes_[2].output)), 1};
}

Index Blocking::count() const {
  Index count = 1;
  for (const Cut& cut : cuts_) count *= cut.parts();
  return count;
}

Block Blocking::block(Index index) const {
  const auto next_part = [&index](const Cut& cut) {
    const Index parts = cut.parts();
    return Chunks::part(std::exchange(index, index / parts) % parts, cut.size, cut.total);
  };
  Block block;
  for (int a = kAxes - 1; a >= 0; --a) {
    const Axis& axis = axes_[a];
    const Index period = residues(a).total;
    const Range inner = next_part(residues(a)), outer = next_part(tiles(a));
    const Index steps = outer.size() * limits_.tile[a];
    const Index origin = inner.begin + outer.begin * limits_.tile[a] * period;
    block.output.axes[a] = {origin, inner.size(), 1, steps, period};
    block.input.axes[a] = {axis.source(origin, 0), inner.size(), axis.stride, input_steps(a, steps),
                           axis.dilation};
    block.jumps[a] = jumps_[a];
    block.outputs[a] = block.output.axes[a].slots_below(axis.output);
  }
  block.input.batch = block.output.batch = next_part(cuts_[kCuts - 1]);
  for (Box* box : {&block.input, &block.output}) {
    box->row = round_up(box->axes[2].size(), limits_.row_alignment);
  }
  return block;
}

Block upsampled(const Conv& conv, Block block) {
  for (int a = 0; a < kAxes; ++a) {
    const Index factor = conv.upsampling(a);
    if (factor == 1) continue;
    // A strided axis is not dilated, so its slots are neighbouring positions.
    Lattice& outputs = block.output.axes[a];
    outputs = {outputs.origin * factor, 1, 1, outputs.size() * factor, 1};
    block.outputs[a] = outputs.slots_below(conv.axes[a].output);
  }
  block.output.row = block.output.axes[2].size();
  return block;
}

}  // namespace dilconv::cpu
