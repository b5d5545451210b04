#include "cpu/conv/backend.h"

#include "cpu/conv/driver.h"

namespace dilconv::cpu {
namespace {

using Algorithm = std::vector<Plan> (*)(const Conv&, const Settings&);
constexpr Algorithm kAlgorithms[] = {plan_depthwise, plan_narrow, plan_winograd, plan_direct};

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

std::vector<Plan> plan_input_grad(Algorithm algorithm, const Phases& phases,
                                  const Settings& settings) {
  if (!phases.leaves_gaps && phases.phases.size() == 1) {
    std::vector<Plan> plans = algorithm(phases.phases[0].conv, settings);
    for (Plan& plan : plans) {
      if (plan.refusal.empty()) plan = as_input_grad(std::move(plan), phases.phases[0]);
    }
    return plans;
  }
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
    Plan step = algorithm(phase.conv, settings).front();
    if (!step.refusal.empty()) return {step};
    steps.push_back(as_input_grad(std::move(step), phase));
  }
  return {in_sequence(std::move(steps))};
}

}  // namespace

std::vector<Plan> plan_conv(const ConvProblem& problem, const Settings& settings) {
  const bool input_grad = problem.pass == Pass::input_grad;
  const Phases phases = input_grad ? to_phases(problem) : Phases{};
  std::vector<Plan> plans;
  for (const Algorithm algorithm : kAlgorithms) {
    for (Plan& plan : input_grad ? plan_input_grad(algorithm, phases, settings)
                                 : algorithm(to_conv(problem), settings)) {
      plans.push_back(std::move(plan));
    }
  }
  return plans;
}

}  // namespace dilconv::cpu
