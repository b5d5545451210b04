// Chooses between the direct algorithm and the one that takes every problem.
#include "cpu/window/backend.h"

#include "cpu/window/direct/pool.h"
#include "cpu/window/scatter.h"
#include "cpu/window/schedule.h"

namespace dilconv::cpu {
namespace {

template <class Problem>
std::vector<Plan> choose(std::vector<Plan> (*plan_general)(const Problem&, const Settings&),
                         const Problem& problem, Settings settings) {
  const std::optional<window::Pool> pool = window::as_pool(problem);
  const auto offers = [&] {
    std::vector<Plan> plans = plan_general(problem, settings);
    if (pool) std::ranges::move(window::plan_direct(*pool, settings), std::back_inserter(plans));
    return plans;
  };
  std::vector<Plan> plans = offers();
  if (settings.every_variant || plans.size() == 1) return plans;
  // The algorithms round differently, so the choice must not depend on the number of threads.
  const std::vector<Plan> alone = std::exchange(settings.threads, 1) == 1 ? plans : offers();
  return {std::move(plans[std::ranges::min_element(alone, {}, &Plan::cost) - alone.begin()])};
}

}  // namespace

std::vector<Plan> plan_window(const WindowProblem& problem, const Settings& settings) {
  return choose(window::plan_separable, problem, settings);
}

std::vector<Plan> plan_scatter(const ScatterProblem& problem, const Settings& settings) {
  return choose(window::plan_slabs, problem, settings);
}

}  // namespace dilconv::cpu
