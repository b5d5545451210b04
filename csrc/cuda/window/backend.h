// The CUDA back end's entry points for windows and scans. Planning never touches a device.
#pragma once

#include "core/plan.h"
#include "core/window_problem.h"

namespace dilconv::cuda {

std::vector<Plan> plan_window(const WindowProblem& problem, const Settings& settings);

std::vector<Plan> plan_scatter(const ScatterProblem& problem, const Settings& settings);

std::vector<Plan> plan_scan(const ScanProblem& problem, const Settings& settings);

}  // namespace dilconv::cuda
