// The CPU back end's entry points for windows and scans. Each accepts every problem.
#pragma once

#include "core/plan.h"
#include "core/window_problem.h"

namespace dilconv::cpu {

std::vector<Plan> plan_window(const WindowProblem& problem, const Settings& settings);

std::vector<Plan> plan_scatter(const ScatterProblem& problem, const Settings& settings);

std::vector<Plan> plan_scan(const ScanProblem& problem, const Settings& settings);

}  // namespace dilconv::cpu
