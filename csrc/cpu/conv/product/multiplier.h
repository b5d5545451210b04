// Picks the fastest exact multiplication for a stored type.
#pragma once

#include "cpu/conv/conv_kernels.h"
#include "cpu/runtime/isa.h"

namespace dilconv::cpu {

template <class Real>
const Multiplier<Real>& multiplier_for(const Kernels<Real>& kernels, const ConvProblem& problem,
                                       const Settings& settings) {
  if (problem.dtype == DType::int8) {
    return settings.dot_products && has_int8_dot(settings.isa) ? kernels.int8_dot
                                                               : kernels.int8_pairs;
  }
  // A prologue's results are not bfloat16 values.
  const bool dot =
      problem.dtype == DType::bfloat16 && settings.dot_products && !problem.prologue.any();
  return dot && has_bfloat16_dot(settings.isa) ? kernels.bfloat16_dot : kernels.plain;
}

}  // namespace dilconv::cpu
