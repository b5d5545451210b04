#include "cpu/conv/backend.h"

#include "cpu/conv/driver.h"

namespace dilconv::cpu {
namespace {

using Algorithm = std::vector<Plan> (*)(const Conv&, const Settings&);

struct Listing {
  Algorithm plan;
  // Whether it computes all residues of a strided input gradient together, as an upsampling.
  bool upsamples = false;
  bool gives_moments = true;  // of a forward pass
};
constexpr Listing kAlgorithms[] = {
    {plan_depthwise}, {plan_grouped, true, false}, {plan_narrow}, {plan_winograd}, {plan_fft},
    {plan_matrix},    {plan_direct, true}};
// With more residues, even the smallest block of such an algorithm would be too large.
constexpr Index kMostUpsampling = 512;

void* advanced(void* buffer, Index bytes) {
  return buffer ? static_cast<char*>(buffer) + bytes : nullptr;
}

// Makes a step of a phase's forward plan take an input gradient's buffers.
Step on_phase(Step step, const Phase& phase) {
  const Index bytes = element_size(phase.conv.dtype);
  return [step = std::move(step), weight = phase.weight_offset * bytes,
          result = phase.result_offset * bytes,
          side = phase.side_offset * bytes](const Buffers& buffers, const Launch& launch) {
    Buffers moved = buffers;
    moved.set(kInput, buffers[kOutput]);
    moved.set(kWeight, advanced(buffers[kWeight], weight));
    moved.set(kOutput, advanced(buffers[kInput], result));
    moved.set(kSide, advanced(buffers[kSide], side));
    moved.set(kPreactivation, advanced(buffers[kPreactivation], result));
    step(moved, launch);
  };
}

Plan as_input_grad(Plan plan, const Phase& phase) {
  plan.run = on_phase(std::move(plan.run), phase);
  if (plan.packing.bytes == 0) return plan;
  plan.packing.pack = on_phase(std::move(plan.packing.pack), phase);
  // Which of the weight's taps were packed.
  plan.packing.layout += " transposed from " + std::to_string(phase.weight_offset);
  for (int a = 0; a < kAxes; ++a) {
    if (phase.conv.axes[a].taps == 1) continue;
    plan.packing.layout += " " + std::to_string(phase.conv.axes[a].taps) + " by " +
                           std::to_string(phase.conv.weight.spatial[a]);
  }
  return plan;
}

// A step, and where its share of a sequence's packed weight starts.
struct PlacedStep {
  Step step;
  std::size_t packed_offset;
};

Step in_turn(std::vector<PlacedStep> steps) {
  return [steps = std::move(steps)](const Buffers& buffers, const Launch& launch) {
    Buffers own = buffers;
    for (const auto& [step, packed_offset] : steps) {
      own.set(kPackedWeight, advanced(buffers[kPackedWeight], packed_offset));
      step(own, launch);
    }
  };
}

// Runs `steps` in turn, under the name of the last.
Plan in_sequence(std::vector<Plan> steps) {
  Plan whole = steps.back();
  whole.cost = 0;
  whole.packing = {};
  std::vector<PlacedStep> runs, packs;
  for (Plan& step : steps) {
    whole.cost += step.cost;
    whole.workspace = std::max(whole.workspace, step.workspace);
    runs.push_back({std::move(step.run), whole.packing.bytes});
    if (step.packing.bytes == 0) continue;
    packs.push_back({std::move(step.packing.pack), whole.packing.bytes});
    whole.packing.bytes += round_up(step.packing.bytes, kWorkspaceAlignment);
    whole.packing.layout += step.packing.layout + "; ";
  }
  whole.run = in_turn(std::move(runs));
  if (!packs.empty()) whole.packing.pack = in_turn(std::move(packs));
  return whole;
}

std::vector<Plan> plan_phase(Algorithm algorithm, const Phase& phase, const Settings& settings) {
  std::vector<Plan> plans = algorithm(phase.conv, settings);
  for (Plan& plan : plans) {
    if (plan.refusal.empty()) plan = as_input_grad(std::move(plan), phase);
  }
  return plans;
}

std::vector<Plan> plan_phases(Algorithm algorithm, const Phases& phases, const Settings& settings) {
  if (phases.is_one_pass()) return plan_phase(algorithm, phases.phases[0], settings);
  std::vector<Plan> steps;
  if (phases.leaves_gaps) {
    steps.push_back(as_input_grad(plan_fill(phases.whole, settings), {phases.whole}));
  }
  if (phases.phases.empty()) {
    const Plan answer = algorithm(phases.whole, settings).front();
    if (!answer.refusal.empty()) return {answer};
    steps.back().algorithm = answer.algorithm;
  }
  for (const Phase& phase : phases.phases) {
    steps.push_back(plan_phase(algorithm, phase, settings).front());
    if (!steps.back().refusal.empty()) return {steps.back()};
  }
  Plan whole = in_sequence(std::move(steps));
  if (whole.packing.bytes <= settings.most_packed_bytes) return {whole};
  return plan_phases(algorithm, phases, without_freezing(settings));
}

std::vector<Plan> plan_input_grad(const Listing& algorithm, const Phases& phases,
                                  const std::optional<Conv>& upsampling, const Settings& settings) {
  if (algorithm.plan == plan_matrix) {
    // It folds its products into the result, unless each lands on a cell of its own anyway.
    const bool pointwise = phases.is_one_pass() && phases.phases[0].conv.taps() == 1;
    if (pointwise) return plan_phase(plan_matrix, phases.phases[0], settings);
    if (upsampling) return plan_phase(plan_matrix, {*upsampling}, settings);
    return {declined("matrix", "a stride with a large dilation, or over 4096 residues")};
  }
  if (algorithm.upsamples && upsampling && !phases.is_one_pass() &&
      upsampling->upsampling() <= kMostUpsampling) {
    return plan_phase(algorithm.plan, {*upsampling}, settings);
  }
  return plan_phases(algorithm.plan, phases, settings);
}

}  // namespace

std::vector<Plan> plan_conv(const ConvProblem& problem, const Settings& settings) {
  const bool input_grad = problem.pass == Pass::input_grad;
  const Phases phases = input_grad ? to_phases(problem) : Phases{};
  const std::optional<Conv> upsampling = input_grad ? to_upsampling(problem) : std::nullopt;
  std::vector<Plan> plans;
  for (const Listing& algorithm : kAlgorithms) {
    for (Plan& plan : input_grad ? plan_input_grad(algorithm, phases, upsampling, settings)
                                 : algorithm.plan(to_conv(problem), settings)) {
      plan.gives_moments = problem.epilogue.moments && problem.pass == Pass::forward &&
                           problem.dtype == DType::float32 && algorithm.gives_moments;
      plan.is_planar = plan.algorithm == "narrow" ||
                       plan.variant.find("along rows") != std::string::npos ||
                       plan.variant.find("along tiles") != std::string::npos;
      plans.push_back(std::move(plan));
    }
  }
  return plans;
}

}  // namespace dilconv::cpu
