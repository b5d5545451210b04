// The convolution algorithms. Each gives all its variants, or one refusal.
#pragma once

#include "cuda/conv/backend.h"

namespace dilconv::cuda {

Plan plan_direct(const ConvProblem& problem, const Settings& settings);
std::vector<Plan> plan_depthwise(const ConvProblem& problem, const Settings& settings);
std::vector<Plan> plan_narrow(const ConvProblem& problem, const Settings& settings);
std::vector<Plan> plan_implicit_gemm(const ConvProblem& problem, const Settings& settings);

}  // namespace dilconv::cuda
