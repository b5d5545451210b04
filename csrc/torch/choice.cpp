#include "torch/choice.h"

#include <cmath>
#include <numeric>
#include <set>

#include "core/validation/checks.h"
#include "torch/autotune.h"

namespace dilconv::ops {
namespace {

const std::string kVendor = "vendor";
// How many variants of one algorithm enter a race.
constexpr int kRacedVariants = 3;
// Of the elements of each candidate's result.
constexpr Index kMostCompared = 1 << 20;

// Null stands for `vendor`.
using Candidates = std::vector<const Plan*>;

const std::string& name_of(const Plan* plan) { return plan ? plan->algorithm : kVendor; }

// Our kernels have no measured win on a GPU.
bool is_vendors_device(const Options& options, bool is_cpu) {
  return !is_cpu || options.vendor_first;
}

// Whether the rules prefer PyTorch's kernel to ours.
bool vendor_comes_first(const Work& work, const Conditions& conditions) {
  const Options& options = *conditions.options;
  if (is_vendors_device(options, conditions.device.is_cpu())) return work.torch_has_op;
  const auto* conv = std::get_if<ConvProblem>(&work.problem);
  if (!conv || !host().has_ops() || options.isa != Isa::avx512 ||
      !contains(options.amx_dtypes, kDTypeNames[static_cast<int>(conv->dtype)])) {
    return false;
  }
  // oneDNN's dilated half-precision weight gradient can crash or be wrong.
  return conv->pass != Pass::weight_grad ||
         std::ranges::all_of(conv->axes, [](const Axis& axis) { return axis.dilation == 1; });
}

// The relative L2 distance between two results that rounding cannot explain.
double tolerance(const Tensor& result, bool tf32) {
  const std::int32_t dtype = result.dtype();
  if (dtype == aoti_torch_dtype_float64()) return 1e-9;
  if (dtype == aoti_torch_dtype_float32()) return tf32 ? 1e-2 : 1e-3;
  if (dtype == aoti_torch_dtype_float16()) return 1e-2;
  return dtype == aoti_torch_dtype_bfloat16() ? 4e-2 : 0;
}

// Evenly spaced elements of a dense result, as doubles on the host. Fetching all of a large one
// from a GPU would take far longer than the race.
Tensor sample_of(Tensor result) {
  const auto elements =
      static_cast<Index>(result.extent_bytes() / aoti_torch_dtype_element_size(result.dtype()));
  Index step = ceil_div(elements, kMostCompared);
  // So that it meets every channel and every column.
  while (std::gcd(step, elements) > 1) ++step;
  const Index count = ceil_div(elements, step);
  AtenTensorHandle whole = result.release(), view = nullptr;
  result = Tensor(whole);
  require_success(aoti_torch__reinterpret_tensor(whole, 1, &count, &step, 0, &view),
                  "view a result");
  return Tensor(view).copied({{count}, {1}, aoti_torch_dtype_float64(), Device::cpu()});
}

// Both come from sample_of.
bool agrees(const Tensor& result, const Tensor& expected, double tolerance) {
  const auto *got = static_cast<const double*>(result.data()),
             *wanted = static_cast<const double*>(expected.data());
  double error = 0, size = 0;
  for (std::size_t i = 0, count = result.extent_bytes() / sizeof(double); i < count; ++i) {
    // Algorithms may differ on non-finite cells: some skip the taps that fall in padding.
    if (!std::isfinite(wanted[i])) continue;
    error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
    size += wanted[i] * wanted[i];
  }
  return error <= tolerance * tolerance * size;
}

// Fills in the choice's timings, and the refusals of those that drop out.
const Plan* fastest(Candidates candidates, const Conditions& conditions, const Backend& backend,
                    const Trial& trial, Choice& choice) {
  const bool favours_vendor = candidates[0] == nullptr;
  // The reference comes first: the independent implementation, or else the simplest.
  std::ranges::stable_sort(candidates, {}, [](const Plan* plan) {
    return !plan ? 0 : plan->algorithm == "direct" ? 1 : 2;
  });
  std::vector<double> estimates;
  for (const Plan* plan : candidates) estimates.push_back(plan ? plan->cost : 0);

  Tensor expected;
  std::string reference;
  const auto judge = [&](int i) {
    const Tensor result = trial(candidates[i])[0];
    if (!expected.is_defined()) {
      expected = sample_of(result);
      reference = name_of(candidates[i]);
    } else if (!agrees(sample_of(result), expected, tolerance(result, conditions.tf32))) {
      host().warn(sentence("dilconv drops ", name_of(candidates[i]), " for ", choice.op, " on ",
                           choice.problem, ": its result disagrees with ", reference, "'s"));
      return Verdict::disagrees;
    }
    return Verdict::sound;
  };
  const auto check = [&](int i) {
    try {
      return judge(i);
    } catch (const OutOfMemory&) {
      return Verdict::out_of_memory;
    } catch (const std::bad_alloc&) {
      return Verdict::out_of_memory;
    }
  };
  const auto seconds = [&](int i, int calls) {
    const auto repeat = [&] {
      for (int call = 0; call < calls; ++call) trial(candidates[i]);
    };
    return backend.seconds(repeat, conditions.device) / calls;
  };

  const Standings standings = race(estimates, favours_vendor, {check, seconds});
  if (standings.winner < 0) {
    throw OutOfMemory(sentence("out of memory for ", choice.op, " on ", choice.problem));
  }
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    const Outcome& outcome = standings.outcomes[i];
    const std::string& name = name_of(candidates[i]);
    if (outcome.seconds) {
      double& best = choice.timings.try_emplace(name, HUGE_VAL).first->second;
      best = std::min(best, *outcome.seconds);
    } else {
      choice.refusals[name] = outcome.dropped;
    }
  }
  for (const auto& timed : choice.timings) choice.refusals.erase(timed.first);
  return candidates[standings.winner];
}

const Plan* find_forced(const std::string& name, const Candidates& candidates,
                        const Choice& choice) {
  const auto found = std::ranges::find(candidates, name, name_of);
  if (found != candidates.end()) return *found;
  std::set<std::string> known{kVendor};
  for (const Plan* plan : candidates) known.insert(name_of(plan));
  for (const auto& refused : choice.refusals) known.insert(refused.first);
  throw std::runtime_error(sentence("options.algorithm is ", quoted(name), ", which cannot run ",
                                    choice.op, " on ", choice.problem, ": ",
                                    choice.refusals.contains(name)
                                        ? choice.refusals.at(name)
                                        : "the algorithms for this dtype and device are " +
                                              joined(Names(known.begin(), known.end()), ", ")));
}

[[noreturn]] void refuse_all(const Choice& choice, Device device) {
  Names reasons;
  for (const auto& [name, reason] : choice.refusals) reasons.push_back(name + ": " + reason);
  throw std::runtime_error(sentence("no native kernel runs ", choice.op, " on ", choice.problem,
                                    " on ", device.name(), " (", joined(reasons, "; "), ")"));
}

}  // namespace

Conditions::Conditions(Device device) : options(current_options()), device(device) {
  if (device.is_cpu()) threads = torch_threads();
  if (device.is_cpu() && !options->autotune.value_or(false)) return;
  const TorchFlags flags = host().flags();
  tf32 = device.is_cuda() && flags.tf32;
  autotune =
      options->autotune.value_or(device.is_cuda() && flags.benchmark) && !flags.deterministic;
}

bool leaves_to_vendor(const Options& options, bool is_cpu, bool is_convolution, bool benchmark) {
  const bool contested = options.algorithm || options.autotune.value_or(benchmark);
  return options.vendor && is_vendors_device(options, is_cpu) && !(is_convolution && contested);
}

Choice choose(const Work& work, const Conditions& conditions, const Backend* backend,
              std::optional<std::size_t> packing_budget, const Trial& trial) {
  const Options& options = *conditions.options;
  const bool is_convolution = contains({"forward", "input_grad", "weight_grad"}, work.op);
  const bool forced = is_convolution && options.algorithm;
  const bool one_variant = forced && options.variant;
  const bool races = is_convolution && conditions.autotune && !forced && !options.dry_run &&
                     backend && !backend->is_capturing(conditions.device);

  Settings settings;
  settings.every_variant = one_variant || races || options.dry_run;
  settings.winograd = options.winograd;
  settings.frozen = packing_budget.has_value();
  settings.most_packed_bytes = packing_budget.value_or(0);
  settings.threads = conditions.threads;
  settings.isa = options.isa;
  settings.dot_products = options.dot_products;
  settings.caches = options.caches;
  settings.tf32 = conditions.tf32;
  std::vector<Plan> plans;
  if (backend) plans = backend->plan(work.problem, settings, conditions.device);

  Choice choice{work.op, work.summary, kVendor};
  if (options.dry_run) choice.offers = plans;
  std::ranges::stable_sort(plans, {}, &Plan::cost);
  Candidates candidates;  // best first
  for (const Plan& plan : plans) {
    if (!plan.refusal.empty()) {
      choice.refusals[plan.algorithm] = plan.refusal;
    } else if ((!one_variant || plan.variant == *options.variant) &&
               std::ranges::count(candidates, plan.algorithm, name_of) < kRacedVariants) {
      candidates.push_back(&plan);
    }
  }
  for (const Plan* plan : candidates) choice.refusals.erase(plan->algorithm);

  const bool vendor_first = vendor_comes_first(work, conditions);
  if (!options.vendor) {
    choice.refusals[kVendor] = "options.vendor is False";
  } else if (!host().has_ops()) {
    choice.refusals[kVendor] = "it needs Python; DILCONV_VENDOR=0 asks for dilconv's own kernels";
    if (vendor_first && !forced) refuse_all(choice, conditions.device);
  } else if (vendor_first) {
    candidates.insert(candidates.begin(), nullptr);
  } else if (candidates.empty() || forced || (races && work.torch_has_op)) {
    candidates.push_back(nullptr);
  }

  if (candidates.empty() && !forced) refuse_all(choice, conditions.device);
  const Plan* chosen = forced ? find_forced(*options.algorithm, candidates, choice)
                       : races && candidates.size() > 1
                           ? fastest(candidates, conditions, *backend, trial, choice)
                           : candidates[0];
  if (chosen) {
    choice.algorithm = chosen->algorithm;
    choice.variant = chosen->variant;
    choice.plan = *chosen;
  }
  return choice;
}

}  // namespace dilconv::ops
