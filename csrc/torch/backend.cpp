#include "torch/backend.h"

#include <chrono>

#include "engine/state_lock.h"

namespace dilconv::ops {
namespace {

std::map<std::int32_t, const Backend*>& backends() {
  static auto* const registered = new std::map<std::int32_t, const Backend*>;
  return *registered;
}

}  // namespace

std::vector<Plan> Backend::plan(const Work::Problem& problem, Settings settings,
                                Device device) const {
  describe(device, settings);
  if (auto* p = std::get_if<ConvProblem>(&problem)) return planners_.conv(*p, settings);
  if (auto* p = std::get_if<WindowProblem>(&problem)) return planners_.window(*p, settings);
  if (auto* p = std::get_if<ScatterProblem>(&problem)) return planners_.scatter(*p, settings);
  if (auto* p = std::get_if<ScanProblem>(&problem)) return planners_.scan(*p, settings);
  if (auto* p = std::get_if<EpilogueGradProblem>(&problem)) {
    return planners_.epilogue_grad(*p, settings);
  }
  if (auto* p = std::get_if<MomentsProblem>(&problem); p && planners_.moments)
    return planners_.moments(*p, settings);
  return {};
}

double Backend::seconds(const std::function<void()>& work, Device) const {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void register_backend(std::int32_t device_type, const Backend* backend) {
  const auto lock = engine::lock_state();
  backends()[device_type] = backend;
}

const Backend* backend_for(Device device) {
  const auto lock = engine::lock_state();
  return backends()[device.type];
}

}  // namespace dilconv::ops
