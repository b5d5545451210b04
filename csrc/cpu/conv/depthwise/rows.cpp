#include "cpu/conv/depthwise/rows.h"

#include "cpu/conv/live_taps.h"

namespace dilconv::cpu {

std::vector<DepthwiseTile> depthwise_tiles(const Conv& conv, const Block& block, DepthwiseForm form,
                                           const Placement& input, const Placement& output) {
  std::vector<DepthwiseTile> tiles;
  if (form == kNeighbours) {
    for (const auto& [slots, taps] : row_tiles(conv, block, kDepthwiseCells, 1)) {
      tiles.push_back({input.offset(2, slots.begin * block.jumps[2]), output.offset(2, slots.begin),
                       slots, taps});
    }
    return tiles;
  }
  const Axis& axis = conv.axes[2];
  const Lattice& inputs = block.input.axes[2];
  const Index residues = block.tap_slots(2);
  // Neighbouring sub-grids are mostly cut alike, so a change alone makes for new divisions.
  const Index next_input = input.step(2, 1), next_output = output.step(2, 1);
  Index alike_until = 0, count = 0;
  for (Index residue = 0; residue < std::min(residues, block.outputs[2]); ++residue) {
    if (residue < alike_until) {
      for (Index t = 0; t < count; ++t) {
        DepthwiseTile tile = tiles[tiles.size() - count];
        tile.input += next_input, tile.output += next_output;
        tiles.push_back(tile);
      }
      continue;
    }
    const Index outputs = ceil_div(block.outputs[2] - residue, residues);
    const Chunks steps(outputs, kDepthwiseCells, 1);
    const Index origin = inputs.at(residue);
    const Range inside = steps_inside(origin, axis.dilation, inputs.outer_count, axis.input);
    // The positions until an input comes in at the start, or leaves at the end.
    const auto until = [&](Index edge) {
      const Index ahead = edge - origin;
      return ahead - (ceil_div(ahead, axis.dilation) - 1) * axis.dilation;
    };
    alike_until = std::min(block.outputs[2] - (outputs - 1) * residues,
                           residue + ceil_div(std::min(until(0), until(axis.input)), axis.stride));
    count = steps.count;
    for (Index t = 0; t < count; ++t) {
      const Range some = steps[t];
      const Index slot = residue + some.begin * residues, loads = some.size() + axis.taps - 1;
      const Index first = std::clamp<Index>(inside.begin - some.begin, 0, loads);
      tiles.push_back({input.offset(2, slot),
                       output.offset(2, slot),
                       some,
                       {first, std::clamp(inside.end - some.begin, first, loads)}});
    }
  }
  return tiles;
}

std::vector<DepthwiseLine> depthwise_lines(const Conv& conv, const Block& block, int axis,
                                           Index weight_step, const Placement& input,
                                           const Placement& output) {
  const std::vector<Span> spans = live_spans(conv, block, axis);
  const Index residues = block.tap_slots(axis);
  std::vector<DepthwiseLine> lines;
  lines.reserve(block.outputs[axis]);
  for (Index residue = 0; residue < residues; ++residue) {
    auto span = spans.begin();
    for (Index slot = residue; slot < block.outputs[axis]; slot += residues) {
      while (span->slots.end <= slot) ++span;
      const Index first = span->taps.empty() ? 0 : span->taps.begin;
      lines.push_back({input.offset(axis, block.input_slot(axis, slot) + first * residues),
                       output.offset(axis, slot), first * weight_step, span->taps.size()});
    }
  }
  return lines;
}

}  // namespace dilconv::cpu
