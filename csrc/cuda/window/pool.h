// The fast path for pools and their gradients: small windows over up to three adjacent axes of
// float32 or half tensors. Each function gives no plan for any other problem.
#pragma once

#include <optional>

#include "core/plan.h"
#include "core/window_problem.h"

namespace dilconv::cuda::window {

// The most elements of a window that one kernel reads in full.
constexpr Index kMostFusedReads = 32;

// With indices, it must not be given an initial value.
std::optional<Plan> plan_pool(const WindowProblem& problem);
std::optional<Plan> plan_pool_scatter(const ScatterProblem& problem);

}  // namespace dilconv::cuda::window
