#include "cpu/conv/live_taps.h"

namespace dilconv::cpu {

std::vector<Span> live_spans(const Conv& conv, const Block& block, int axis) {
  const Axis& geometry = conv.axes[axis];
  const Lattice& outputs = block.output.axes[axis];
  std::vector<Span> spans;
  for (Index slot = 0; slot < block.outputs[axis]; slot = spans.back().slots.end) {
    // Moving on, the tap before the live ones comes in, or the last live one leaves.
    const Range taps = geometry.live_taps(outputs.at(slot));
    Index change = geometry.output;
    if (taps.begin > 0) change = std::min(change, geometry.live_outputs(taps.begin - 1).begin);
    if (taps.end > 0) change = std::min(change, geometry.live_outputs(taps.end - 1).end);
    spans.push_back({{slot, outputs.slots_below(change)}, taps});
  }
  return spans;
}

std::vector<Span> row_tiles(const Conv& conv, const Block& block, Index most, Index multiple) {
  const std::vector<Span> spans = live_spans(conv, block, 2);
  const Index outputs = block.outputs[2], units = ceil_div(outputs, multiple);
  const Index count = ceil_div(outputs, most), size = units / count, larger = units % count;
  std::vector<Span> tiles(count);
  auto span = spans.begin();
  for (Index t = 0, slot = 0; t < count; slot = tiles[t++].slots.end) {
    tiles[t].slots = {slot, std::min(outputs, slot + (size + (t < larger)) * multiple)};
    while (span->slots.end <= slot) ++span;
    tiles[t].taps.end = span->taps.end;
    while (span->slots.end < tiles[t].slots.end) ++span;
    tiles[t].taps.begin = span->taps.begin;
  }
  return tiles;
}

void for_each_live_stretch(const Conv& conv, const Block& block, Index depth,
                           const std::function<void(Index, std::vector<Segment>&)>& visit) {
  struct Stretch {
    Index z, y;
    Range slots;
    Index input_row, output_row;
  };
  std::vector<Range> live[kAxes];
  for (int a = 0; a < kAxes; ++a) {
    for (Index t = 0; t < conv.axes[a].taps; ++t) {
      live[a].push_back(block.live_slots(a, conv.axes[a], t));
    }
  }
  std::vector<Stretch> stretches;
  std::vector<Segment> segments;
  const auto visit_taps = [&] {
    Index tap = 0;
    for (Index z = 0; z < conv.axes[0].taps; ++z) {
      for (Index y = 0; y < conv.axes[1].taps; ++y) {
        for (Index x = 0; x < conv.axes[2].taps; ++x, ++tap) {
          const Index shift =
              z * block.tap_cells(0) + y * block.tap_cells(1) + x * block.tap_cells(2);
          segments.clear();
          for (const Stretch& stretch : stretches) {
            const Index begin = std::max(stretch.slots.begin, live[2][x].begin);
            const Index end = std::min(stretch.slots.end, live[2][x].end);
            if (begin >= end || !live[0][z].contains(stretch.z) ||
                !live[1][y].contains(stretch.y)) {
              continue;
            }
            segments.push_back({stretch.input_row + shift + begin * block.jumps[2],
                                stretch.output_row + begin, end - begin});
          }
          if (!segments.empty()) visit(tap, segments);
        }
      }
    }
    stretches.clear();
  };

  const Chunks pieces(block.outputs[2], depth, 16);
  Index gathered = 0;
  for (Index n = 0; n < block.output.batch.size(); ++n) {
    for (Index z = 0; z < block.outputs[0]; ++z) {
      for (Index y = 0; y < block.outputs[1]; ++y) {
        const Index input = block.input.cell(n, block.input_slot(0, z), block.input_slot(1, y), 0);
        for (Index p = 0; p < pieces.count; ++p) {
          if (4 * (gathered + pieces[p].size()) > 5 * depth) {
            visit_taps();
            gathered = 0;
          }
          stretches.push_back({z, y, pieces[p], input, block.output.cell(n, z, y, 0)});
          gathered += pieces[p].size();
        }
      }
    }
  }
  visit_taps();
}

}  // namespace dilconv::cpu
