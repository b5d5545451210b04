#include "cuda/conv/backend.h"

#include <algorithm>

#include "cuda/conv/algorithms.h"

namespace dilconv::cuda {

std::vector<Plan> plan_conv(const ConvProblem& problem, const Settings& settings) {
  std::vector<Plan> plans;
  if (problem.prologue.any()) {
    for (const char* algorithm : {"direct", "depthwise", "narrow", "implicit_gemm"}) {
      plans.push_back(declined(algorithm, "no CUDA kernel scales or activates its input"));
    }
    return plans;
  }
  plans.push_back(plan_direct(problem, settings));
  for (const auto algorithm : {plan_depthwise, plan_narrow, plan_implicit_gemm}) {
    std::vector<Plan> variants = algorithm(problem, settings);
    std::ranges::stable_sort(variants, {}, &Plan::cost);
    plans.insert(plans.end(), variants.begin(),
                 settings.every_variant ? variants.end() : variants.begin() + 1);
  }
  return plans;
}

}  // namespace dilconv::cuda
