// The CUDA back end's entry points. Planning never touches a device.
#pragma once

#include "core/conv_problem.h"
#include "core/plan.h"

namespace dilconv::cuda {

// Every algorithm's answer, refusals included. "direct" accepts every problem that has no prologue.
// With Settings::every_variant, an algorithm's variants are adjacent and the cheapest comes first.
std::vector<Plan> plan_conv(const ConvProblem& problem, const Settings& settings);

std::vector<Plan> plan_epilogue_grad(const EpilogueGradProblem& problem, const Settings& settings);

}  // namespace dilconv::cuda
