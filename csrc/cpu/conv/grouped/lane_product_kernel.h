// The grouped algorithm's product. Both operands are whole vectors, so nothing is broadcast.
//
// A register tile is up to 8 rows by 1 column, 6 by 2, 4 by 3 or 3 by 4. It runs over all sets
// before the next tile starts, so a channels-last tensor is walked along its memory.
#pragma once

#include "cpu/conv/grouped/arguments.h"
#include "cpu/conv/product/product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr int kLaneColumns = 4, kLaneRows = 8;
constexpr int lane_rows(int columns) { return std::min(kLaneRows, 12 / columns); }

// The shorter side of the tile is held in registers while the other passes by.
template <int Rows, int Columns, class Real>
DILCONV_INLINE void lane_step(Vec<Real> (&sums)[Rows][Columns], const Real* const (&a)[Rows],
                              Index a_at, const Real* b) {
  if constexpr (Columns <= Rows) {
    Vec<Real> right[Columns];
    DILCONV_UNROLL
    for (int j = 0; j < Columns; ++j) right[j] = in_register(load(b + j * kLanes<Real>));
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<Real> left = Columns == 1 ? load(a[r] + a_at) : in_register(load(a[r] + a_at));
      DILCONV_UNROLL
      for (int j = 0; j < Columns; ++j) accumulate(sums[r][j], left, right[j]);
    }
  } else {
    Vec<Real> left[Rows];
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) left[r] = in_register(load(a[r] + a_at));
    DILCONV_UNROLL
    for (int j = 0; j < Columns; ++j) {
      const Vec<Real> right = in_register(load(b + j * kLanes<Real>));
      DILCONV_UNROLL
      for (int r = 0; r < Rows; ++r) accumulate(sums[r][j], left[r], right);
    }
  }
}

template <int Rows, int Columns, class Real>
void lane_tiles(const LaneProduct<Real>& product, Range rows, Index column) {
  const RowPair *const steps = product.steps, *const end = steps + product.step_count;
  const Index set_pitch = product.columns * kLanes<Real>;
  for (const RowPair* row = product.rows + rows.begin; row != product.rows + rows.end;
       row += Rows) {
    Lookahead::Due due = product.lookahead->due(Rows * Columns * product.sets * (end - steps));
    const Index fetches = product.sets == 1 ? due.end - due.next : Rows;
    for (Index set = 0, at = column * kLanes<Real>; set < product.sets; ++set, at += set_pitch) {
      for (Index i = std::min<Index>(fetches, due.end - due.next); i > 0; --i) {
        Lookahead::fetch(*due.next++);
      }
      const Real* a[Rows];
      DILCONV_UNROLL
      for (int r = 0; r < Rows; ++r) a[r] = product.a + set * product.a_set + row[r].a;
      const Real* const b = product.b + at;
      Vec<Real> sums[Rows][Columns] = {};
      for (const RowPair* step = steps; step != end; ++step)
        lane_step(sums, a, step->a, b + step->c);
      Real* c[Rows];
      DILCONV_UNROLL
      for (int r = 0; r < Rows; ++r) c[r] = product.c + at + row[r].c;
      if (product.accumulate) add_tile(sums, c);
      if constexpr (Columns == 1) {
        if (product.scaling) scale_tile(sums, c, *product.scaling, 0, at);
      }
      store_tile(sums, c);
    }
    Lookahead::fetch(due);
  }
}

template <class Real, int... Tile>
DILCONV_INLINE void multiply_lane_tiles(const LaneProduct<Real>& product,
                                        std::integer_sequence<int, Tile...>) {
  static constexpr std::array kTiles = {
      lane_tiles<std::min(Tile % kLaneRows + 1, lane_rows(Tile / kLaneRows + 1)),
                 Tile / kLaneRows + 1, Real>...};
  const EvenTiles columns(product.columns, kLaneColumns);
  for (Index j = 0; j < product.columns; j += columns.size_at(j)) {
    const EvenTiles rows(product.row_count, lane_rows(columns.size_at(j)));
    const Index tile = (columns.size_at(j) - 1) * kLaneRows + rows.size - 1;
    if (rows.larger > 0) kTiles[tile + 1](product, {0, rows.larger}, j);
    if (rows.larger < product.row_count) kTiles[tile](product, {rows.larger, product.row_count}, j);
  }
}

template <class Real>
void multiply_lanes(const LaneProduct<Real>& product) {
  multiply_lane_tiles(product, std::make_integer_sequence<int, kLaneRows * kLaneColumns>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
