// A validated convolution call, and the Work that follows from it.
#pragma once

#include "core/validation/conv_geometry.h"

namespace dilconv {

// Named from the forward convolution's side: a transposed one is an input gradient.
struct ConvPass {
  Pass pass;
  ConvGeometry geometry;
  Sizes input, weight, output;
  Result result;
  // The argument that fills each buffer, where the call gives it.
  std::map<ConvBuffer, std::string> sources;
  Epilogue epilogue{};
  Prologue prologue{};
  bool vect_c = false, keeps_preactivation = false;

  Work work(const Arguments& arguments) const;
};

// The dtype in which a bias, a scale or a bias gradient meets the kernels.
std::string accumulator(const std::string& dtype);

// One stride too many for `rank` marks NCHW_VECT_C.
Strides to_strides(const Sizes& strides, std::size_t rank);

}  // namespace dilconv
