// The rules that pick what runs for one problem.
#pragma once

#include "torch/backend.h"
#include "torch/host.h"
#include "torch/options.h"

namespace dilconv::ops {

// What runs for one problem, and why. `explain` shows it.
struct Choice {
  std::string op, problem, algorithm, variant{};
  std::map<std::string, std::string> refusals{};
  std::map<std::string, double> timings{};  // the autotuner's seconds
  std::vector<std::string> copied{};        // the arguments that the plan cannot read in place
  std::vector<Plan> offers{};               // in a dry run
  std::optional<Plan> plan{};               // none for `vendor`, and when there is nothing to do
};

// Everything besides the arguments that a choice depends on.
struct Conditions {
  std::shared_ptr<const CurrentOptions> options;
  Device device;
  int threads = 1;
  bool tf32 = false;
  bool autotune = false;

  // As they are now, on this thread.
  explicit Conditions(Device device);
};

// Whether every op that PyTorch has goes to it, in every pass and with no race. Eager calls then
// skip the executor. `benchmark` is cudnn.benchmark on CUDA, and false elsewhere.
bool leaves_to_vendor(const Options& options, bool is_cpu, bool is_convolution, bool benchmark);

// Computes fresh results with a plan, or with `vendor` for null.
using Trial = std::function<std::vector<Tensor>(const Plan*)>;

// The forced algorithm, else the autotuner's winner, else `vendor` where it comes first, else the
// cheapest plan. `backend` may be null. With `packing_budget`, the weight is a constant.
Choice choose(const Work& work, const Conditions& conditions, const Backend* backend,
              std::optional<std::size_t> packing_budget, const Trial& trial);

}  // namespace dilconv::ops
