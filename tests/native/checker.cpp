#include "checker.h"

#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>

// So that a sanitizer's report is followed by the name of the case.
extern "C" const char* __asan_default_options() { return "abort_on_error=1"; }
extern "C" const char* __ubsan_default_options() { return "abort_on_error=1"; }

namespace dilconv::test {
namespace {

constexpr int kMostFailures = 10;

unsigned current_seed = 0;
std::string current_case, only_algorithm;
std::map<std::string, int> runs;
int failures = 0;

void report_crash(int) {
  std::fprintf(stderr, "CRASHED seed %u: %s\n", current_seed, current_case.c_str());
  std::_Exit(2);
}

}  // namespace

int run_cases(int argc, char** argv, int default_count, void (*run_case)(unsigned seed)) {
  const int count = argc > 1 ? std::atoi(argv[1]) : default_count;
  const int first = argc > 2 ? std::atoi(argv[2]) : 0;
  if (argc > 3) only_algorithm = argv[3];
  std::signal(SIGABRT, report_crash);
  for (int i = 0; i < count && failures < kMostFailures; ++i) run_case(current_seed = first + i);
  for (const auto& [name, times] : runs) {
    std::printf("%6d runs: %s\n", times, name.c_str());
    describe_case(name);
    if (times == 0 && count >= default_count && !failures) fail("accepted no case");
  }
  std::printf("%s: %s\n", argv[0], failures ? "failed" : "passed");
  return failures > 0;
}

void describe_case(std::string description) { current_case = std::move(description); }

void fail(const std::string& fault) {
  std::fprintf(stderr, "FAILED seed %u: %s\n  %s\n", current_seed, fault.c_str(),
               current_case.c_str());
  ++failures;
}

void for_each_accepting(const std::string& category, const std::string& description,
                        const std::vector<Plan>& plans,
                        const std::function<void(const Plan&)>& check) {
  bool direct_accepts = false;
  for (const Plan& plan : plans) {
    direct_accepts |= plan.algorithm == "direct" && plan.refusal.empty();
    if (!only_algorithm.empty() && plan.algorithm != only_algorithm) continue;
    runs[plan.algorithm + " " + category] += plan.refusal.empty();
    if (!plan.refusal.empty()) continue;
    describe_case(plan.algorithm + " [" + plan.variant + "] " + description);
    if (!(plan.cost >= 0 && std::isfinite(plan.cost))) fail("the cost is not a time");
    check(plan);
  }
  describe_case(description);
  if (!direct_accepts) fail("direct declines");
}

bool transforms_tiles(const Plan& plan) {
  return plan.algorithm == "winograd" || plan.algorithm == "fft";
}

double error_limit(DType dtype, const Plan& plan) {
  if (dtype == DType::float64) return 1e-12;
  if (dtype == DType::bfloat16) return 8e-3;
  if (dtype == DType::float16 || plan.variant.starts_with("tf32")) return 1e-3;
  return transforms_tiles(plan) ? 1e-5 : 3e-6;
}

void compare(const char* name, const Tensor& actual, const Values& expected, DType dtype,
             double limit, double least_norm) {
  if (!actual.gaps_are_poisoned()) return fail(name + std::string(" is written between elements"));
  const Values values = actual.values();
  double error = 0, norm = 0;
  char fault[200];
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double wanted = limit > 0 ? expected[i] : round_to(dtype, expected[i]);
    if (std::isnan(wanted) && std::isnan(values[i])) continue;
    if (std::isinf(wanted) && wanted == values[i]) continue;
    if (limit > 0 ? !std::isfinite(wanted - values[i]) : wanted != values[i]) {
      std::snprintf(fault, sizeof fault, "%s[%zu] is %.9g, not %.9g", name, i, values[i], wanted);
      return fail(fault);
    }
    error += (values[i] - wanted) * (values[i] - wanted);
    norm += wanted * wanted;
  }
  const double scale = std::max(std::sqrt(norm), least_norm);
  if (std::sqrt(error) > limit * scale) {
    std::snprintf(fault, sizeof fault, "%s has error %.3g, over %.3g", name,
                  std::sqrt(error) / scale, limit);
    fail(fault);
  }
}

}  // namespace dilconv::test
