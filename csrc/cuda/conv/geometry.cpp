#include "cuda/conv/geometry.h"

#include <algorithm>
#include <numeric>

namespace dilconv::cuda {
namespace {

// Leaves room to round counts up to whole tiles.
constexpr double kMostElements = 0x1p31 - 0x1p20;
// Leaves room for sums of coordinates, and for tiles that overhang by this many taps.
constexpr double kMostReach = 0x1p29;
constexpr double kOverhang = 16;
// Each is a launch.
constexpr double kMostRemainders = 64;

double last_offset(const Strides& strides, Index batch, Index channels,
                   const Index (&size)[kAxes]) {
  double offset =
      (batch - 1.0) * strides.batch + (channels - 1.0) * strides.channel / (strides.quads ? 4 : 1);
  for (int a = 0; a < kAxes; ++a) offset += (size[a] - 1.0) * strides.spatial[a];
  return offset;
}

// Narrows one axis of `pass`, whose input and output are already exchanged, to a remainder.
void take_remainder(Geometry& pass, int a, int remainder) {
  const CompactAxis whole = pass.axes[a];
  const int common = std::gcd(whole.stride, whole.dilation), tap_step = whole.stride / common;
  const auto reached = [&](int tap) { return remainder + whole.pad - tap * whole.dilation; };
  int last_tap = whole.taps - 1;
  while (last_tap >= 0 && reached(last_tap) % whole.stride != 0) --last_tap;
  pass.axes[a] = {.input = whole.output,
                  .output = static_cast<int>(ceil_div(whole.input - remainder, whole.stride)),
                  .taps = static_cast<int>(ceil_div(last_tap + 1, tap_step)),
                  .stride = 1,
                  .dilation = whole.dilation / common,
                  .pad = -reached(last_tap) / whole.stride,
                  .tap_pitch = -std::min(tap_step, whole.taps) * whole.tap_pitch};
  pass.first_tap += last_tap * whole.tap_pitch;
  pass.first_output += remainder * pass.output.spatial[a];
  pass.first_side += remainder * pass.side.spatial[a];
  pass.output.spatial[a] *= whole.stride;
  pass.side.spatial[a] *= whole.stride;
}

}  // namespace

double Geometry::elements() const {
  const double inputs = 1.0 * in_channels * axes[0].input * axes[1].input * axes[2].input;
  return 1.0 * batch * groups * (inputs + 1.0 * out_channels * output_cells());
}

Activations activations(const ConvProblem& p, ConvBuffer buffer) {
  if (buffer == kSide) {
    const Activations result = activations(p, result_buffer(p.pass));
    return {result.channels, {result.size[0], result.size[1], result.size[2]}, p.side};
  }
  const auto& [d, h, w] = p.axes;
  if (buffer == kInput) return {p.in_channels, {d.input, h.input, w.input}, p.input};
  return {p.out_channels, {d.output, h.output, w.output}, p.output};
}

std::string compact_refusal(const ConvProblem& p, int channel_multiple) {
  double elements = 1.0 * p.groups * round_up(p.in_channels, channel_multiple) *
                    round_up(p.out_channels, channel_multiple) * p.taps();
  for (ConvBuffer buffer : {kInput, kOutput, kSide}) {
    const Activations a = activations(p, buffer);
    const double dense =
        1.0 * p.batch * p.groups * round_up(a.channels, channel_multiple) * a.cells();
    elements =
        std::max({elements, dense, last_offset(a.strides, p.batch, p.groups * a.channels, a.size)});
  }
  if (elements > kMostElements) return "a tensor needs 64-bit offsets";
  double remainders = 1;
  for (const Axis& a : p.axes) {
    const double reach =
        a.input + a.pad + (a.output + (a.taps + kOverhang) * a.dilation) * a.stride;
    if (reach > kMostReach) return "an axis needs 64-bit coordinates";
    remainders *= std::min(a.stride, a.input);
  }
  if (p.pass == Pass::input_grad && remainders > kMostRemainders) {
    return "the product of the strides is over 64";
  }
  return "";
}

Layout compact(const Strides& s) {
  const auto wrap = [](Index stride) { return static_cast<Offset>(stride); };
  return {wrap(s.batch),
          wrap(s.channel),
          {wrap(s.spatial[0]), wrap(s.spatial[1]), wrap(s.spatial[2])},
          s.quads};
}

Geometry compact(const ConvProblem& p) {
  const auto fit = [](Index value) { return static_cast<int>(value); };
  Geometry geometry{fit(p.batch),
                    fit(p.groups),
                    fit(p.in_channels),
                    fit(p.out_channels),
                    {},
                    compact(p.input),
                    compact(p.output),
                    compact(p.side),
                    1,
                    0,
                    0,
                    0};
  for (int a = kAxes - 1; a >= 0; --a) {
    const Axis& axis = p.axes[a];
    geometry.axes[a] = {fit(axis.input),    fit(axis.output), fit(axis.taps),      fit(axis.stride),
                        fit(axis.dilation), fit(axis.pad),    geometry.weight_taps};
    geometry.weight_taps *= fit(axis.taps);
  }
  return geometry;
}

std::vector<Geometry> as_forward_passes(const ConvProblem& problem) {
  std::vector<Geometry> passes = {compact(problem)};
  if (problem.pass == Pass::forward) return passes;
  std::swap(passes[0].input, passes[0].output);
  std::swap(passes[0].in_channels, passes[0].out_channels);
  for (int a = 0; a < kAxes; ++a) {
    std::vector<Geometry> finer;
    for (const Geometry& pass : passes) {
      for (int r = 0; r < std::min(pass.axes[a].stride, pass.axes[a].input); ++r) {
        take_remainder(finer.emplace_back(pass), a, r);
      }
    }
    passes = std::move(finer);
  }
  return passes;
}

bool channels_are_innermost(const Strides& strides, Index channels, const Index (&size)[kAxes]) {
  for (int a = 0; a < kAxes; ++a) {
    if (size[a] > 1 && strides.spatial[a] <= strides.channel) return false;
  }
  return channels > 1;
}

bool channels_are_innermost(const ConvProblem& problem, ConvBuffer buffer) {
  const Activations a = activations(problem, buffer);
  return channels_are_innermost(a.strides, problem.groups * a.channels, a.size);
}

bool lies_in_runs(const ConvProblem& p, ConvBuffer buffer, Runs runs) {
  const Activations a = activations(p, buffer);
  const Index channels = p.groups * a.channels;
  Index adjacent = 1, steps = p.batch > 1 ? a.strides.batch : 0;
  if (a.strides.quads) {
    if (!runs.across_channels) return false;
    adjacent = 4;
    steps |= a.strides.channel;
  } else if (runs.across_channels) {
    if (a.strides.channel == 1) adjacent = channels;
  } else if (channels > 1) {
    steps |= a.strides.channel;
  }
  bool growing = !runs.across_channels;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (a.size[axis] == 1) continue;
    growing = growing && a.strides.spatial[axis] == adjacent;
    if (growing) {
      adjacent *= a.size[axis];
    } else {
      steps |= a.strides.spatial[axis];
    }
  }
  return (adjacent | steps) % runs.width == 0;
}

RunCondition::RunCondition(const ConvProblem& p, std::vector<ConvBuffer> tensors, Runs runs)
    : tensors_(std::move(tensors)), run_bytes_(runs.width * element_size(p.dtype)) {
  for (ConvBuffer buffer : tensors_) possible_ &= lies_in_runs(p, buffer, runs);
  if (p.pass == Pass::weight_grad || !std::ranges::count(tensors_, result_buffer(p.pass))) return;
  tensors_.insert(tensors_.end(), {kSide, kPreactivation});
  side_fits_ = lies_in_runs(p, kSide, runs);
  // The passes of a strided input gradient each write cells that lie a stride apart.
  if (p.pass == Pass::input_grad && !runs.across_channels) {
    for (const Axis& axis : p.axes) possible_ &= axis.stride == 1;
  }
}

bool RunCondition::holds(const Buffers& buffers) const {
  std::uintptr_t bits = 0;
  for (ConvBuffer buffer : tensors_) bits |= reinterpret_cast<std::uintptr_t>(buffers[buffer]);
  return possible_ && (side_fits_ || !buffers[kSide]) && bits % run_bytes_ == 0;
}

void RunCondition::guard(Plan& plan, const Plan& fallback) const {
  plan.workspace = std::max(plan.workspace, fallback.workspace);
  plan.run = [*this, usual = plan.run, other = fallback.run](const Buffers& buffers,
                                                             const Launch& on) {
    (holds(buffers) ? usual : other)(buffers, on);
  };
}

}  // namespace dilconv::cuda
