#include "cpu/conv/output_classes.h"

#include <numeric>

#include "cpu/conv/live_taps.h"

namespace dilconv::cpu {
namespace {

// Neighbouring windows of one axis, whose outputs of one residue have the same live taps.
struct ResidueSpan {
  Range slots, taps;
  Index residue;
  Index kernel_origin;
  Index first_tap = 0;  // of the window, from which `taps` count in steps of tap_period()
};

// With both a stride and a dilation, an output takes only one in so many of its window's taps.
Index tap_period(const Conv& conv, int axis) {
  if (conv.upsampling(axis) == 1) return 1;
  const Axis& posed = (*conv.transposes)[axis];
  return posed.dilation / std::gcd(posed.stride, posed.dilation);
}

// How far back in the kernel each such step goes.
Index kernel_period(const Conv& conv, int axis) {
  const Axis& posed = (*conv.transposes)[axis];
  return posed.stride / std::gcd(posed.stride, posed.dilation);
}

std::vector<ResidueSpan> residue_spans(const Conv& conv, const Conv& windows, const Block& block,
                                       int axis) {
  const std::vector<Span> spans = live_spans(windows, block, axis);
  std::vector<ResidueSpan> result;
  result.reserve(spans.size() * conv.upsampling(axis));
  if (!conv.transposes) {
    for (const Span& span : spans) result.push_back({span.slots, span.taps, 0, 0});
    return result;
  }
  const Axis& posed = (*conv.transposes)[axis];
  const Index period = tap_period(conv, axis), back = kernel_period(conv, axis);
  for (Index residue = 0; residue < posed.stride; ++residue) {
    // Tap t of a window lies `position - t * stride` into the dilated kernel, which may have a tap
    // there.
    const Index position = windows.axes[axis].pad * posed.stride + posed.pad + residue;
    Index first = 0, origin = posed.taps - 1;
    if (posed.stride > 1) {
      while (first < period && (position - first * posed.stride) % posed.dilation != 0) ++first;
      origin = (position - first * posed.stride) / posed.dilation;
    }
    const Range own = first == period ? Range{}
                                      : Range{floor_div(origin - posed.taps, back) + 1,
                                              floor_div(origin, back) + 1};
    const Index end =
        block.output.axes[axis].slots_below(ceil_div(posed.input - residue, posed.stride));
    for (const Span& span : spans) {
      const Range slots{span.slots.begin, std::min(span.slots.end, end)};
      if (slots.empty()) break;
      Range taps{std::max(ceil_div(span.taps.begin - first, period), own.begin),
                 std::min(ceil_div(span.taps.end - first, period), own.end)};
      if (taps.empty()) taps = {};
      ResidueSpan* const last = slots.begin > 0 ? &result.back() : nullptr;
      if (last && last->taps.begin == taps.begin && last->taps.end == taps.end) {
        last->slots.end = slots.end;
      } else {
        result.push_back({slots, taps, residue, origin, first});
      }
    }
  }
  return result;
}

}  // namespace

CellOffsets CellOffsets::staged(const Box& box, const Box& part, Index pitch) {
  CellOffsets offsets{.sample = part.cell(1, 0, 0, 0) * pitch};
  for (int a = 0; a < kAxes; ++a) {
    offsets.slot[a] = part.stride(a) * pitch;
    offsets.tap[a] = box.axes[a].inner_count * offsets.slot[a];
    offsets.origin += (box.axes[a].origin - part.axes[a].origin) * offsets.slot[a];
  }
  return offsets;
}

CellOffsets CellOffsets::in_tensor(const Box& box, const Strides& strides) {
  CellOffsets offsets{box.batch.begin * strides.batch, strides.batch};
  for (int a = 0; a < kAxes; ++a) {
    const Lattice& lattice = box.axes[a];
    offsets.origin += lattice.origin * strides.spatial[a];
    offsets.tap[a] = lattice.outer_step * strides.spatial[a];
    offsets.slot[a] =
        lattice.inner_count > 1 ? lattice.inner_step * strides.spatial[a] : offsets.tap[a];
  }
  return offsets;
}

Block without_padding(const Conv& conv, Block block) {
  for (int a = 0; a < kAxes; ++a) {
    Lattice& lattice = block.input.axes[a];
    if (lattice.inner_count > 1 || lattice.outer_step > 1) continue;
    const Range inside = steps_inside(lattice.origin, 1, lattice.outer_count, conv.axes[a].input);
    if (inside.empty()) continue;
    lattice.origin += inside.begin;
    lattice.outer_count = inside.size();
  }
  block.input.row = block.input.axes[2].size();
  return block;
}

Traffic unpadded_traffic(const Conv& conv, const Blocking& blocking) {
  Traffic traffic = blocking.input_traffic();
  const Block whole = blocking.block(0), block = without_padding(conv, whole);
  // Along an axis that one block spans, every block leaves the same padding out.
  bool touching = traffic.step == 1;
  for (int a = kAxes - 1; a >= 0; --a) {
    const double size = block.input.axes[a].size();
    if (block.outputs[a] == conv.axes[a].output) traffic.cells *= size / whole.input.axes[a].size();
    if (touching && !conv.dilated()) traffic.run = a == 2 ? size : traffic.run * size;
    touching &= size == conv.axes[a].input;
  }
  return traffic;
}

OutputClasses::OutputClasses(const Conv& conv, const Conv& windows, const Block& block,
                             const CellOffsets& inputs, const CellOffsets& outputs) {
  std::vector<ResidueSpan> spans[kAxes];
  Index kernel_pitches[kAxes], window_steps[kAxes];
  for (Index a = kAxes - 1, pitch = 1; a >= 0; pitch *= conv.axes[a--].taps) {
    spans[a] = residue_spans(conv, windows, block, a);
    kernel_pitches[a] = pitch;
    kernel_steps_[a] = conv.transposes ? -kernel_period(conv, a) * pitch : pitch;
    input_steps_[a] = tap_period(conv, a) * inputs.tap[a];
    window_steps[a] = conv.upsampling(a) * outputs.slot[a];
  }
  classes.reserve(spans[0].size() * spans[1].size() * spans[2].size());
  rows = std::make_unique_for_overwrite<RowPair[]>(block.output.cells() * conv.upsampling());
  const RowPair step{block.jumps[2] * inputs.slot[2], window_steps[2]};
  RowPair* next = rows.get();
  const auto add_class = [&](const ResidueSpan& zs, const ResidueSpan& ys, const ResidueSpan& xs) {
    const Index first = next - rows.get();
    const RowPair corner{inputs.origin + xs.slots.begin * step.a + zs.first_tap * inputs.tap[0] +
                             ys.first_tap * inputs.tap[1] + xs.first_tap * inputs.tap[2],
                         outputs.origin + xs.slots.begin * step.c + zs.residue * outputs.slot[0] +
                             ys.residue * outputs.slot[1] + xs.residue * outputs.slot[2]};
    for (Index n = 0; n < block.output.batch.size(); ++n) {
      for (Index z = zs.slots.begin; z < zs.slots.end; ++z) {
        const RowPair plane{corner.a + n * inputs.sample + block.input_slot(0, z) * inputs.slot[0],
                            corner.c + n * outputs.sample + z * window_steps[0]};
        for (Index y = ys.slots.begin; y < ys.slots.end; ++y) {
          RowPair row{plane.a + block.input_slot(1, y) * inputs.slot[1],
                      plane.c + y * window_steps[1]};
          for (Index x = xs.slots.size(); x > 0; --x, row.a += step.a, row.c += step.c)
            *next++ = row;
        }
      }
    }
    const Index kernel_origin = zs.kernel_origin * kernel_pitches[0] +
                                ys.kernel_origin * kernel_pitches[1] + xs.kernel_origin;
    classes.push_back({{zs.taps, ys.taps, xs.taps}, kernel_origin, {first, next - rows.get()}});
    live_taps += classes.back().rows.size() * classes.back().tap_count();
  };
  for (const ResidueSpan& zs : spans[0]) {
    for (const ResidueSpan& ys : spans[1]) {
      for (const ResidueSpan& xs : spans[2]) add_class(zs, ys, xs);
    }
  }
}

double class_count(const Conv& conv, const Blocking& blocking) {
  const Conv windows = conv.windows();
  const Block block = blocking.block(0);
  double count = conv.upsampling();
  for (int a = 0; a < kAxes; ++a) {
    // Each tap that comes in or leaves at an end of the axis starts a class.
    const Axis& axis = windows.axes[a];
    const Index changes =
        axis.taps - axis.live_taps(0).size() + axis.taps - axis.live_taps(axis.output - 1).size();
    const double share = static_cast<double>(block.outputs[a]) / axis.output;
    count *= std::clamp<double>(1 + share * changes / std::max(axis.stride, conv.upsampling(a)), 1,
                                std::max<Index>(block.outputs[a], 1));
  }
  return count;
}

}  // namespace dilconv::cpu
