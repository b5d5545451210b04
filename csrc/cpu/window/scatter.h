// The gradient of max and min, for any window: each value is added to the cell that its index
// names.
#pragma once

#include "core/plan.h"
#include "core/window_problem.h"

namespace dilconv::cpu::window {

std::vector<Plan> plan_slabs(const ScatterProblem& problem, const Settings& settings);

}  // namespace dilconv::cpu::window
