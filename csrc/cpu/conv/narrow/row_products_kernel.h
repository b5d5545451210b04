// Inner products of rows with rows: the narrow algorithm's weight gradient.
//
// Vectors run along the reduction, so any channel count fills them. A register tile is up to
// kRowTile rows of either operand. Rows may start anywhere; only a segment's own values are read.
#pragma once

#include "cpu/conv/product/inner_product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr int kRowTile = kVectorRegisters == 32 ? 5 : 3;

template <int ARows, int BRows, class Real>
void row_products_tile(const RowProducts<Real>& products, Index first_a, Index first_b,
                       Lookahead::Paced& shared) {
  Lookahead::Paced paced = shared;  // A copy can stay in registers.
  const Index a_row = products.a_row, b_row = products.b_row;
  Vec<Real> sums[ARows][BRows] = {};
  for (Index s = 0; s < products.segment_count; ++s) {
    const Segment segment = products.segments[s];
    const Real* a = products.a + first_a * a_row + segment.a;
    const Real* b = products.b + first_b * b_row + segment.b;
    Index left = segment.depth;
    paced.start_round();
    paced.fetch();
    for (; left >= kLanes<Real>; left -= kLanes<Real>, a += kLanes<Real>, b += kLanes<Real>) {
      add_row_products(sums, a, a_row, b, b_row);
    }
    if (left > 0) add_row_products(sums, a, a_row, b, b_row, static_cast<int>(left));
  }
  shared = paced;
  const Index sums_row = products.b_rows * kLanes<Real>;
  Real* const corner = products.sums + first_a * sums_row + first_b * kLanes<Real>;
  DILCONV_UNROLL
  for (int i = 0; i < ARows; ++i) {
    DILCONV_UNROLL
    for (int j = 0; j < BRows; ++j) {
      Real* target = corner + i * sums_row + j * kLanes<Real>;
      store(target, load(target) + sums[i][j]);
    }
  }
}

template <class Real, int... Tile>
DILCONV_INLINE void row_products_tiles(const RowProducts<Real>& products,
                                       std::integer_sequence<int, Tile...>) {
  static constexpr std::array kTiles = {
      row_products_tile<Tile / kRowTile + 1, Tile % kRowTile + 1, Real>...};
  const EvenTiles a(products.a_rows, kRowTile), b(products.b_rows, kRowTile);
  Index depth = 0;
  for (Index s = 0; s < products.segment_count; ++s) depth += products.segments[s].depth;
  const Index rounds = a.count * b.count * products.segment_count;
  Lookahead::Paced paced(products.lookahead,
                         products.a_rows * products.b_rows * depth / kLanes<Real>, rounds, rounds);
  for (Index i = 0; i < products.a_rows; i += a.size_at(i)) {
    for (Index j = 0; j < products.b_rows; j += b.size_at(j)) {
      kTiles[(a.size_at(i) - 1) * kRowTile + b.size_at(j) - 1](products, i, j, paced);
    }
  }
}

template <class Real>
void row_products(const RowProducts<Real>& products) {
  row_products_tiles(products, std::make_integer_sequence<int, kRowTile * kRowTile>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
