#include "cpu/conv/backend.h"

#include "cpu/conv/driver.h"

namespace dilconv::cpu {
namespace {

using Algorithm = std::vector<Plan> (*)(const Conv&, const Settings&);
constexpr Algorithm kAlgorithms[] = {plan_depthwise, plan_narrow, plan_winograd, plan_direct};

// Makes a forward plan for a phase take an input gradient's buffers.
Plan as_input_grad(Plan plan, const Phase& phase) {
  const Index bytes = element_size(phase.conv.dtype);
  plan.run = [run = std::move(plan.run), weight = phase.weight_offset * bytes,
              result = phase.result_offset * bytes](const Buffers& buffers, const Launch& launch) {
    run({buffers[kOutput], static_cast<char*>(buffers[kWeight]) + weight,
         static_cast<char*>(buffers[kInput]) + result, buffers[kBias]},
        launch);
  };
  return plan;
}

// Runs `steps` in turn, under the name of the last.
Plan in_sequence(std::vector<Plan> steps) {
  Plan whole = steps.back();
  whole.cost = 0;
  for (const Plan& step : steps) {
    whole.cost += step.cost;
    whole.workspace = std::max(whole.workspace, step.workspace);
  }
  whole.run = [steps = std::move(steps)](const Buffers& buffers, const Launch& launch) {
    for (const Plan& step : steps) step.run(buffers, launch);
  };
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
