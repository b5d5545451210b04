#include "cuda/conv/pipeline.h"

#include <cmath>

namespace dilconv::cuda {
namespace {

// Round figures for a data-centre GPU. They only have to rank our own plans.
constexpr double kCyclesPerSecond = 1.7e9;
constexpr double kMemoryBytesPerCycle = 12;  // for each multiprocessor
constexpr double kLaunchSeconds = 3e-6;

}  // namespace

double Pipeline::seconds(const Load& load) const {
  const double compute = std::ceil(load.blocks / multiprocessors_) * load.cycles;
  const double memory = load.bytes / (kMemoryBytesPerCycle * multiprocessors_);
  // The two overlap imperfectly, which also breaks ties among memory-bound plans.
  const double cycles = std::max(compute, memory) + 0.2 * std::min(compute, memory);
  return kLaunchSeconds + cycles / kCyclesPerSecond;
}

void Pipeline::add(const Load& load, Step step) {
  cost_ += seconds(load);
  steps_.push_back(std::move(step));
}

Plan Pipeline::finish(std::string algorithm, std::string variant) const {
  const auto run = [steps = steps_](Buffers buffers, const Launch& launch) {
    for (const Step& step : steps) step(buffers, launch);
  };
  return {std::move(algorithm), std::move(variant), "", cost_, workspace_, run};
}

}  // namespace dilconv::cuda
