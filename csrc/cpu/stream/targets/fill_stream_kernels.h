// The current target's table of stream kernels.
#pragma once

#include "cpu/stream/map_kernel.h"
#include "cpu/stream/move_kernel.h"
#include "cpu/stream/product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {
namespace streaming {

template <class Real, int... F>
stream::StreamKernels fill_table(std::integer_sequence<int, F...>) {
  return {
      .lanes = kLanes<Real>,
      .panel = kPanelVectors * kLanes<Real>,
      .multiply = multiply<Real>,
      .multiply_depthwise = multiply_depthwise<Real>,
      .gather = gather<Real>,
      .map = {map<Real, static_cast<Function>(F)>...},
      .accumulate = accumulate<Real>,
      .ramp = ramp<Real>,
      .read = transfer<Real, true>,
      .write = transfer<Real, false>,
  };
}

}  // namespace streaming

stream::StreamKernels stream_kernels(DType dtype) {
  constexpr auto kEach = std::make_integer_sequence<int, stream::kFunctions>{};
  return dtype == DType::float64 ? streaming::fill_table<double>(kEach)
                                 : streaming::fill_table<float>(kEach);
}

}  // namespace dilconv::cpu::DILCONV_TARGET
