// A product of two matrices whose reductions both run along memory, as inner products.
//
// Nothing is packed and no size has to fill a vector, but each sum's lanes must be added up, so it
// suits long reductions. Only a row's own values are read.
#pragma once

#include "cpu/conv/matrix/arguments.h"
#include "cpu/conv/product/inner_product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr int kDotRows = dot_rows(kProductVectors), kDotColumns = dot_columns(kProductVectors);

template <int Rows, int Columns, class Real>
void dot_tile(const InnerProducts<Real>& product, Index row, Index column) {
  constexpr int kCount = kLanes<Real>;
  const Index a_row = product.a_row, b_row = product.b_row;
  const Real *a = product.a + row * a_row, *b = product.b + column * b_row;
  Lookahead::Due due = product.lookahead->due(Rows * Columns * product.depth / kCount);
  Vec<Real> sums[Rows][Columns] = {};
  Index left = product.depth;
  for (; left >= 2 * kCount; left -= 2 * kCount, a += 2 * kCount, b += 2 * kCount) {
    if (due.next != due.end) Lookahead::fetch(*due.next++);
    add_row_products(sums, a, a_row, b, b_row);
    add_row_products(sums, a + kCount, a_row, b + kCount, b_row);
  }
  for (; left > 0; left -= kCount, a += kCount, b += kCount) {
    add_row_products(sums, a, a_row, b, b_row, static_cast<int>(std::min<Index>(left, kCount)));
  }
  Lookahead::fetch(due);
  Real* c = product.c + row * product.c_row + column;
  const bool adds = product.accumulate;
  DILCONV_UNROLL
  for (int i = 0; i < Rows; ++i, c += product.c_row) {
    DILCONV_UNROLL
    for (int j = 0; j < Columns; ++j) c[j] = sum_lanes(sums[i][j]) + (adds ? c[j] : 0);
  }
}

template <class Real, int... Tile>
DILCONV_INLINE void dot_tiles(const InnerProducts<Real>& product,
                              std::integer_sequence<int, Tile...>) {
  static constexpr std::array kTiles = {
      dot_tile<Tile / kDotColumns + 1, Tile % kDotColumns + 1, Real>...};
  const EvenTiles rows(product.rows, kDotRows), columns(product.columns, kDotColumns);
  for (Index i = 0; i < product.rows; i += rows.size_at(i)) {
    for (Index j = 0; j < product.columns; j += columns.size_at(j)) {
      kTiles[(rows.size_at(i) - 1) * kDotColumns + columns.size_at(j) - 1](product, i, j);
    }
  }
}

template <class Real>
void dot_matrices(const InnerProducts<Real>& product) {
  dot_tiles(product, std::make_integer_sequence<int, kDotRows * kDotColumns>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
