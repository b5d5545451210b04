#include "cpu/conv/problem.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

namespace dilconv::cpu {
namespace {

// Keeps the product of a step and a count from overflowing where the step is never taken.
void drop_unused_steps(Axis& axis) {
  if (axis.taps == 1) axis.dilation = 1;
  if (axis.output == 1) axis.stride = 1;
}

bool pointwise(const Axis& axis) {
  return axis.taps == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
}

// Whether the last axis, a pointwise one, can be taken for the low digits of the one before it.
bool last_axes_merge(const Conv& conv) {
  const Axis &outer = conv.axes[1], &inner = conv.axes[2];
  if (!pointwise(inner)) return false;
  if (inner.input == 1) return true;
  const auto continues = [&](const Strides& strides, Index outer_size) {
    return outer_size == 1 || strides.spatial[1] == strides.spatial[2] * inner.input;
  };
  const double reach = static_cast<double>(outer.taps) * outer.dilation + std::abs(outer.pad);
  return outer.stride == 1 && reach * inner.input < 0x1p48 && continues(conv.input, outer.input) &&
         continues(conv.output, outer.output) && continues(conv.side, outer.output);
}

// Long rows fill vectors, so a 1x1 or a 3x1 kernel runs as one axis.
void simplify(Conv& conv) {
  for (Axis& axis : conv.axes) drop_unused_steps(axis);
  for (int round = 1; round < kAxes && last_axes_merge(conv); ++round) {
    const Index digits = conv.axes[2].input;
    Axis merged = conv.axes[1];
    merged.input *= digits;
    merged.output *= digits;
    merged.dilation *= digits;
    merged.pad *= digits;
    drop_unused_steps(merged);
    conv.axes[2] = merged;
    conv.axes[1] = std::exchange(conv.axes[0], Axis{});
    conv.causal[2] = std::exchange(conv.causal[1], std::exchange(conv.causal[0], false));
    for (Strides* strides : {&conv.input, &conv.output, &conv.side, &conv.weight}) {
      if (digits == 1 || strides == &conv.weight) strides->spatial[2] = strides->spatial[1];
      strides->spatial[1] = std::exchange(strides->spatial[0], 0);
    }
  }
}

Conv as_posed(const ConvProblem& problem) {
  Conv conv{problem, problem.weight.batch * problem.out_channels};
  for (const Axis& axis : problem.axes) conv.strided |= axis.stride > 1;
  return conv;
}

// An input gradient reads the output, writes the input and sums over the weight's other channels.
Conv with_roles_swapped(const ConvProblem& input_grad) {
  Conv conv = as_posed(input_grad);
  conv.pass = Pass::forward;
  std::swap(conv.input, conv.output);
  std::swap(conv.in_channels, conv.out_channels);
  std::swap(conv.weight.batch, conv.weight.channel);
  return conv;
}

// One residue of an input gradient along one axis.
struct AxisPhase {
  Axis axis;
  Index residue, last_tap;
};

// Input i = residue + stride * j takes tap t from output j + (residue + pad - t * dilation) /
// stride where that divides. Such taps are `period` apart, and read in order from the last to the
// first.
std::vector<AxisPhase> axis_phases(const Axis& axis, Index period) {
  std::vector<AxisPhase> phases;
  for (Index first = 0; first < std::min(period, axis.taps); ++first) {
    const Index start = axis.source(0, first);
    const Index residue = start - floor_div(start, axis.stride) * axis.stride;
    if (residue >= axis.input) continue;
    const Index taps = ceil_div(axis.taps - first, period);
    const Index last = first + (taps - 1) * period;
    const Index dilation = axis.dilation / (axis.stride / period);
    const Index pad = (axis.source(0, last) - residue) / axis.stride;
    const Index size = ceil_div(axis.input - residue, axis.stride);
    phases.push_back({{axis.output, size, taps, 1, dilation, pad}, residue, last});
  }
  return phases;
}

}  // namespace

double Conv::live_share(int a) const {
  // A sample of taps will do for an estimate.
  const Axis& axis = transposes ? (*transposes)[a] : axes[a];
  const Index step = ceil_div(axis.taps, 32);
  double live = 0;
  for (Index tap = 0; tap < axis.taps; tap += step) live += axis.live_outputs(tap).size();
  return live / ceil_div(axis.taps, step) / axes[a].output;
}

// Window j holds the outputs from j * stride on. Its last tap reads the last input that reaches
// any of them, and its first tap the first. With both a stride and a dilation, each output takes
// only some of those between.
Conv Conv::windows() const {
  Conv coarse = *this;
  coarse.transposes.reset();
  for (int a = 0; transposes && a < kAxes; ++a) {
    const Axis& axis = (*transposes)[a];
    const Index pad = floor_div((axis.taps - 1) * axis.dilation - axis.pad, axis.stride);
    const Index taps = axis.stride == 1 ? axis.taps : pad + ceil_div(axis.pad, axis.stride) + 1;
    const Index dilation = axis.stride == 1 ? axis.dilation : 1;
    coarse.axes[a] = {axis.output, ceil_div(axis.input, axis.stride), taps, 1, dilation, pad};
  }
  return coarse;
}

bool Conv::dilated() const {
  for (int a = 0; a < kAxes; ++a) {
    if ((transposes ? (*transposes)[a] : axes[a]).dilation > 1) return true;
  }
  return false;
}

bool Conv::addresses_in_place() const {
  double reach = 0;
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = axes[a];
    const double cells = (axis.taps + 1.0) * axis.dilation + std::abs(axis.pad) +
                         (2.0 * axis.output + axis.dilation) * axis.stride;
    reach += cells * std::max(input.spatial[a], output.spatial[a]);
  }
  return holds_vectors(input) && !prologue.any() && reach < 0x1p40;
}

bool Conv::side_lies_as_output() const {
  bool same = side.channel == output.channel && side.quads == output.quads &&
              (batch == 1 || side.batch == output.batch);
  for (int a = 0; a < kAxes; ++a) {
    same &= axes[a].output == 1 || side.spatial[a] == output.spatial[a];
  }
  return same;
}

std::optional<Conv> as_words(const Conv& conv, Strides Conv::* tensor, int channels) {
  Conv words = conv;
  Strides& strides = words.*tensor;
  bool whole = channels > 1 && channels * element_size(conv.dtype) == 4;
  const auto divide = [&](Index& count) {
    whole &= count % channels == 0;
    count /= channels;
  };
  divide(words.in_channels);
  divide(strides.batch);
  for (Index& stride : strides.spatial) divide(stride);
  if (tensor == &Conv::weight) divide(words.weight_group);
  if (std::exchange(strides.quads, false)) {
    divide(strides.channel);
  } else if (strides.channel != 1) {
    return {};
  }
  words.dtype = DType::float32;
  return whole ? std::optional(words) : std::nullopt;
}

Conv with_row_taps_as_channels(const Conv& conv) {
  const Axis& row = conv.axes[2];
  const bool adjacent = row.dilation == 1 && row.stride <= row.taps && row.output > 1;
  if (conv.transposes || !adjacent) return conv;
  if (conv.in_channels > 8 || row.taps == 1 || row.taps > 16) return conv;
  Conv folded = conv;
  folded.in_channels *= row.taps;
  folded.axes[2] = {row.output, row.output};
  return folded;
}

Conv to_conv(const ConvProblem& problem) {
  Conv conv = as_posed(problem);
  simplify(conv);
  return conv;
}

Phases to_phases(const ConvProblem& problem) {
  Conv base = with_roles_swapped(problem);

  Phases result;
  result.whole = base;
  result.whole.input = base.output;
  result.phases = {{base}};
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = problem.axes[a];
    const Index period = axis.stride / std::gcd(axis.stride, axis.dilation);
    const std::vector<AxisPhase> along = axis_phases(axis, period);
    result.leaves_gaps |= static_cast<Index>(along.size()) < std::min(axis.stride, axis.input);
    result.whole.axes[a] = {axis.input, axis.input};
    std::vector<Phase> extended;
    for (const Phase& outer : result.phases) {
      for (const AxisPhase& inner : along) {
        Phase& phase = extended.emplace_back(outer);
        phase.conv.axes[a] = inner.axis;
        phase.weight_offset += inner.last_tap * base.weight.spatial[a];
        phase.result_offset += inner.residue * base.output.spatial[a];
        phase.side_offset += inner.residue * base.side.spatial[a];
        phase.conv.side.spatial[a] *= inner.axis.output > 1 ? axis.stride : 1;
        phase.conv.weight.spatial[a] *= inner.axis.taps > 1 ? -period : 0;
        phase.conv.output.spatial[a] *= inner.axis.output > 1 ? axis.stride : 1;
      }
    }
    result.phases = std::move(extended);
  }
  simplify(result.whole);
  for (Phase& phase : result.phases) simplify(phase.conv);
  return result;
}

std::optional<Conv> to_upsampling(const ConvProblem& problem) {
  constexpr double kMostResidues = 4096, kMostDilatedReach = 16;
  Conv conv = with_roles_swapped(problem);
  conv.transposes.emplace();
  double residues = 1;
  for (int a = 0; a < kAxes; ++a) {
    Axis& axis = (*conv.transposes)[a] = problem.axes[a];
    drop_unused_steps(axis);
    residues *= axis.stride;
    const double reach = (axis.taps - 1.0) * axis.dilation / axis.stride;
    const bool far_apart = axis.stride > 1 && axis.dilation > 1 && reach > kMostDilatedReach;
    if (residues > kMostResidues || far_apart) return {};
    conv.axes[a] = {axis.output, axis.input, axis.taps};
  }
  return conv;
}

}  // namespace dilconv::cpu
