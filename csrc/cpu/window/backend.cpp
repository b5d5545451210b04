// Chooses between the direct algorithm and the one that takes every problem.
#include "cpu/window/backend.h"

#include "cpu/window/direct/pool.h"
#include "cpu/window/scatter.h"
#include "cpu/window/schedule.h"

namespace dilconv::cpu {
namespace {

std::vector<Plan> choose(std::vector<Plan> plans, const std::optional<window::Pool>& pool,
                         const Settings& settings) {
  if (pool) std::ranges::move(window::plan_direct(*pool, settings), std::back_inserter(plans));
  if (settings.every_variant) return plans;
  return {std::move(*std::ranges::min_element(plans, {}, &Plan::cost))};
}

}  // namespace

std::vector<Plan> plan_window(const WindowProblem& problem, const Settings& settings) {
  return choose(window::plan_separable(problem, settings), window::as_pool(problem), settings);
}

std::vector<Plan> plan_scatter(const ScatterProblem& problem, const Settings& settings) {
  return choose(window::plan_slabs(problem, settings), window::as_pool(problem), settings);
}

}  // namespace dilconv::cpu
