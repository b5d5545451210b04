// A function of each element, over rows of any width.
#pragma once

#include "cpu/simd/functions.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <Function F, class Real, class... Count>
DILCONV_INLINE void map_vector(const Real* x, const Real* b, const Real* c, Real* result, Index at,
                               Count... count) {
  using V = Vec<Real>;
  // Lanes past the end hold zeros, which would send a logarithm down its slow path.
  V first = load(x + at, count...);
  if constexpr (F == Function::log)
    ((first = first_lanes<Real>(count) ? first : splat<Real>(1)), ...);
  store(result + at,
        apply<F>(first, operand_count(F) > 1 ? load(b + at, count...) : V{},
                 operand_count(F) > 2 ? load(c + at, count...) : V{}),
        count...);
}

template <Function F, class Real>
void map(const Map& arguments) {
  const auto [x_rows, b_rows, c_rows, result_rows, rows, width] = arguments;
  const Index whole = width / kLanes<Real> * kLanes<Real>;
  for (Index r = 0; r < rows; ++r) {
    const auto row = [r](Rows all) { return static_cast<Real*>(all.data) + r * all.step; };
    const Real *x = row(x_rows), *b = row(b_rows), *c = row(c_rows);
    Real* const result = row(result_rows);
    Index at = 0;
    if constexpr (F == Function::tanh && std::is_same_v<Real, float>) {
      constexpr int kTogether = 3;
      for (; at + kTogether * kLanes<Real> <= whole; at += kTogether * kLanes<Real>) {
        Floats some[kTogether];
        DILCONV_UNROLL
        for (int i = 0; i < kTogether; ++i) some[i] = load(x + at + i * kLanes<Real>);
        rational_tanh(some);
        DILCONV_UNROLL
        for (int i = 0; i < kTogether; ++i) store(result + at + i * kLanes<Real>, some[i]);
      }
    }
    for (; at < whole; at += kLanes<Real>) map_vector<F>(x, b, c, result, at);
    if (whole < width) map_vector<F>(x, b, c, result, whole, static_cast<int>(width - whole));
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
