// One step of a register tile of inner products: a vector, or `count` values, of each row of `a`
// against the same of each row of `b`.
#pragma once

#include "cpu/conv/product/product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <int ARows, int BRows, class Real, class... Count>
DILCONV_INLINE void add_row_products(Vec<Real> (&sums)[ARows][BRows], const Real* a, Index a_row,
                                     const Real* b, Index b_row, Count... count) {
  Vec<Real> right[BRows];
  DILCONV_UNROLL
  for (int j = 0; j < BRows; ++j) right[j] = in_register(load(b + j * b_row, count...));
  DILCONV_UNROLL
  for (int i = 0; i < ARows; ++i) {
    const Vec<Real> left = in_register(load(a + i * a_row, count...));
    DILCONV_UNROLL
    for (int j = 0; j < BRows; ++j) accumulate(sums[i][j], left, right[j]);
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
