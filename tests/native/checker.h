// Runs seeded cases, compares results and reports failures.
#pragma once

#include "tensor.h"

namespace dilconv::test {

// Calls run_case for each seed, and returns the exit status. The command line is
// `[count [first seed [algorithm]]]`, so that `1 SEED` repeats one case.
int run_cases(int argc, char** argv, int default_count, void (*run_case)(unsigned seed));

// Names what runs next, in failures and on a crash.
void describe_case(std::string description);
void fail(const std::string& fault);

// Calls `check` for each plan that accepts. A "direct" that declines fails, and so in the end does
// an algorithm that never accepted in this `category`.
void for_each_accepting(const std::string& category, const std::string& description,
                        const std::vector<Plan>& plans,
                        const std::function<void(const Plan&)>& check);

// Such a plan rounds even sums of small numbers, unless they are all integers.
bool transforms_tiles(const Plan& plan);

// The documented relative L2 error.
double error_limit(DType dtype, const Plan& plan);

// With a `limit` of 0, `actual` must equal `expected` rounded to `dtype`. Otherwise the L2 error
// may be `limit` times the norm of `expected`, or times `least_norm` where terms have cancelled.
// Either way NaN and infinities must lie just where they are expected, and nothing be written
// between elements.
void compare(const char* name, const Tensor& actual, const Values& expected, DType dtype,
             double limit, double least_norm = 0);

}  // namespace dilconv::test
