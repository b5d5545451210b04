// What "depthwise" and "narrow" accept, and how their strips cover a problem.
#include <numeric>

#include "cuda/conv/algorithms.h"
#include "cuda/conv/packing.h"
#include "cuda/conv/strips/strips.cuh"

namespace dilconv::cuda {
namespace {

constexpr Index kMostNarrowChannels = 32;
// A forward pass keeps one running sum, which past this would round too much for float32.
constexpr Index kMostTerms = 16384;
constexpr int kMostOutputsPerStrip = 8;

Geometry with_axes(const Geometry& geometry, const std::array<int, kAxes>& order) {
  Geometry result = geometry;
  for (int a = 0; a < kAxes; ++a) {
    result.axes[a] = geometry.axes[order[a]];
    for (auto layout : {&Geometry::input, &Geometry::output, &Geometry::side}) {
      (result.*layout).spatial[a] = (geometry.*layout).spatial[order[a]];
    }
  }
  return result;
}

// Lanes go to groups when those lie closer than cells, as many as leave few of them idle.
int choose_group_bits(const Geometry& g) {
  const double group_step = g.input.channel_step() * g.in_channels;
  for (int a = 0; a < kAxes; ++a) {
    if (g.axes[a].input > 1 && g.input.spatial[a] <= group_step) return 0;
  }
  int bits = shift_to_hold(g.groups, kWarp);
  while (bits > 3 && round_up(g.groups, 1 << bits) > 1.2 * g.groups) --bits;
  return bits;
}

StripGrid make_grid(const Geometry& g, int group_bits, int outputs, int cells) {
  const CompactAxis& axis = g.axes[1];
  const int common = std::gcd(axis.stride, axis.dilation);
  StripGrid grid;
  grid.g = g;
  // A single tap shares nothing, so its strips may as well have no gaps.
  grid.spacing = axis.taps > 1 ? axis.dilation / common : 1;
  grid.tap_step = axis.stride / common;
  grid.group_bits = group_bits;
  grid.inner = Divisor(g.axes[2].output);
  grid.remainders = Divisor(std::min(grid.spacing, axis.output));
  grid.runs = Divisor(ceil_div(axis.output, grid.spacing * cells));
  grid.outer = Divisor(g.axes[0].output);
  grid.count = g.batch * grid.outer.value() * grid.runs.value() * grid.remainders.value() *
               grid.inner.value();
  grid.output_blocks = Divisor(ceil_div(g.out_channels, outputs));
  grid.group_blocks = Divisor(ceil_div(g.groups, 1 << group_bits));
  return grid;
}

std::string common_refusal(const ConvProblem& p, int channel_multiple) {
  if (p.pass != Pass::weight_grad &&
      activations(p, source_buffer(p.pass)).channels * p.taps() > kMostTerms) {
    return "over 16384 terms in each sum";
  }
  return compact_refusal(p, channel_multiple);
}

void add_plans(std::vector<Plan>& plans, const StripRequest& request) {
  (request.problem.pass == Pass::weight_grad ? add_weight_grad_plans : add_forward_plans)(plans,
                                                                                          request);
}

}  // namespace

bool StripRequest::suits(Across across, int outputs) const {
  if (across == Across::outputs) return depthwise == (outputs == 1);
  const ConvProblem& p = problem;
  if (!depthwise || p.out_channels > 1) return false;
  if (across == Across::packed_cells) {
    const Axis& last = p.axes[kAxes - 1];
    const Index steps = last.input | last.output | last.pad | (last.taps > 1 ? last.dilation : 0);
    return last.stride == 1 && steps % outputs == 0 && packing(across, outputs).is_possible();
  }
  if (p.groups % outputs != 0) return false;
  return packing(Across::packed_groups, outputs).is_possible() == (across == Across::packed_groups);
}

RunCondition StripRequest::packing(Across across, int width) const {
  return {problem, {kInput, kOutput}, {width, across == Across::packed_groups}};
}

Plan StripRequest::finish(const Pipeline& completed, Across across, int outputs, int cells,
                          int taps) const {
  using std::to_string;
  const char* kinds[] = {"", " groups", " packed groups", " packed cells"};
  return completed.finish(depthwise ? "depthwise" : "narrow",
                          to_string(outputs) + "x" + to_string(cells) + "x" + to_string(taps) +
                              kinds[static_cast<int>(across)] + note);
}

Geometry merged(Geometry g, Across across, int count) {
  if (across == Across::packed_cells) {
    CompactAxis& last = g.axes[kAxes - 1];
    last.input /= count;
    last.output /= count;
    last.pad /= count;
    last.dilation = last.taps > 1 ? last.dilation / count : 1;
    for (Layout* layout : {&g.input, &g.output, &g.side}) layout->spatial[kAxes - 1] *= count;
  } else if (across != Across::outputs) {
    g.groups /= count;
    g.out_channels = count;
    g.input.channel *= count;
  }
  return g;
}

std::vector<StripGrid> strip_grids(const Geometry& g, int outputs, int cells) {
  const int group_bits = choose_group_bits(g);
  std::vector<StripGrid> grids;
  for (const auto& order : {std::array{0, 1, 2}, std::array{1, 0, 2}, std::array{1, 2, 0}}) {
    grids.push_back(make_grid(with_axes(g, order), group_bits, outputs, cells));
  }
  return grids;
}

double lines_per_load(const StripGrid& grid, const Layout& layout, int channels, int stride,
                      int cells, int element_bytes) {
  const double group_lanes = 1 << grid.group_bits, strip_lanes = kWarp / group_lanes;
  const auto lines = [&](double lanes, double step) {
    return std::clamp(lanes * step * element_bytes / 128, 1.0, lanes);
  };
  const double strip_step =
      grid.inner.value() > 1 ? 1.0 * layout.spatial[2] * stride
                             : 1.0 * layout.spatial[1] * (grid.spacing < strip_lanes ? cells : 1);
  const double group_step = layout.channel_step() * channels;
  // Half of all loads straddle one more line.
  return 0.5 + lines(group_lanes, group_step) * lines(strip_lanes, strip_step);
}

std::vector<Plan> plan_depthwise(const ConvProblem& p, const Settings& settings) {
  const std::string refusal =
      p.in_channels > 1 ? "more than one input channel per group" : common_refusal(p, 1);
  if (!refusal.empty()) return {declined("depthwise", refusal)};
  std::vector<Plan> plans;
  add_plans(plans, {true, p, Pipeline(settings), ""});
  return plans;
}

std::vector<Plan> plan_narrow(const ConvProblem& p, const Settings& settings) {
  const auto [fewer, more] = std::minmax(p.in_channels, p.out_channels);
  const std::string refusal = more == 1 ? "one channel per group"
                              : fewer > kMostNarrowChannels
                                  ? "over 32 channels per group on both sides"
                                  : common_refusal(p, kMostOutputsPerStrip);
  if (!refusal.empty()) return {declined("narrow", refusal)};
  std::vector<Plan> plans;
  StripRequest request{false, p, Pipeline(settings), ""};
  add_plans(plans, request);
  // Each element is loaded many times, so a channels-first copy can repay its making.
  for (ConvBuffer buffer : {kInput, kOutput}) {
    if (!reads(p.pass, buffer) || p.dtype == DType::int8 || !channels_are_innermost(p, buffer))
      continue;
    pack_activations(request.pipeline, request.problem, buffer, ActivationOrder::channels_first, 1);
    request.note = " transposed";
  }
  if (!request.note.empty()) add_plans(plans, request);
  return plans;
}

}  // namespace dilconv::cuda
