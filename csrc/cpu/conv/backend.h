// The CPU back end's entry points.
#pragma once

#include "core/conv_problem.h"
#include "core/plan.h"

namespace dilconv::cpu {

// Every algorithm's answer, refusals included. "direct" accepts every problem.
std::vector<Plan> plan_conv(const ConvProblem& problem, const Settings& settings);

std::vector<Plan> plan_epilogue_grad(const EpilogueGradProblem& problem, const Settings& settings);

// Copies the floats at kGrad, which have the strides `grad`, to kResult.
Plan plan_copy(const EpilogueGradProblem& problem, const Settings& settings);

// Measured operations per second, on all threads, of the arithmetic that `dtype` is multiplied in.
double peak_rate(const Settings& settings, DType dtype, ParallelFor parallel);

}  // namespace dilconv::cpu
