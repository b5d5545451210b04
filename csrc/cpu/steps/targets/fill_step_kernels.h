// Builds the current target's tables of step kernels.
#pragma once

#include "cpu/steps/fold_kernel.h"
#include "cpu/steps/map_kernel.h"
#include "cpu/steps/weigh_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <class Real, int... F>
constexpr StepKernels make_step_kernels(std::integer_sequence<int, F...>) {
  using enum Folding;
  return {kLanes<Real>,
          {map<static_cast<Function>(F), Real>...},
          {fold_rows<sum>, fold_rows<max>, fold_rows<min>},
          {fold_columns<sum>, fold_columns<max>, fold_columns<min>},
          weigh,
          normalize};
}

const StepKernels& step_kernels(DType dtype) {
  static constexpr std::make_integer_sequence<int, kFunctions> kAll;
  static constexpr StepKernels kSingle = make_step_kernels<float>(kAll);
  static constexpr StepKernels kDouble = make_step_kernels<double>(kAll);
  return dtype == DType::float64 ? kDouble : kSingle;
}

}  // namespace dilconv::cpu::DILCONV_TARGET
