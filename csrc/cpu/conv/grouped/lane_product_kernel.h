// The grouped algorithm's product. Both operands are whole vectors, so nothing is broadcast.
//
// A register tile is up to 8 rows by 1 column, 6 by 2, 4 by 3 or 3 by 4. It runs over all sets
// before the next tile starts, so a channels-last tensor is walked along its memory. With one
// channel a group, a tile's columns are neighbouring sets.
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

// Each product has loads of its own.
template <int Rows, int Sets, class Real>
DILCONV_INLINE void set_step(Vec<Real> (&sums)[Rows][Sets], const Real* const (&a)[Rows],
                             Index a_at, const Real* b) {
  DILCONV_UNROLL
  for (int j = 0; j < Sets; ++j) {
    const Vec<Real> right = in_register(load(b + j * kLanes<Real>));
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      accumulate(sums[r][j], load(a[r] + a_at + j * kLanes<Real>), right);
    }
  }
}

// Some tiles of one shape: `count` of them side by side, from this vector of `b` and `c` on.
struct LaneRun {
  Range rows;
  Index vector, count;
};

template <bool OfSets, int Rows, int Columns, class Real>
void lane_tiles(const LaneProduct<Real>& product, const LaneRun& run) {
  const RowPair *const steps = product.steps, *const end = steps + product.step_count;
  const Index a_pitch = OfSets ? Columns * kLanes<Real> : product.a_set;
  const Index pitch = (OfSets ? Columns : product.columns) * kLanes<Real>;
  const bool fetches_ahead = product.fetches_ahead;
  const Index tiles = run.rows.size() / Rows * run.count;
  Lookahead::Paced paced(product.lookahead, tiles * Rows * Columns * product.step_count, tiles,
                         tiles);
  for (Index row = run.rows.begin; row < run.rows.end; row += Rows) {
    Index at = run.vector * kLanes<Real>;
    const Real* set = product.a + (OfSets ? at : 0);
    for (Index left = run.count; left > 0; --left, at += pitch, set += a_pitch) {
      paced.start_round();
      paced.fetch();
      const Real* a[Rows];
      locate_rows(a, set, row, 0, product.rows, &RowPair::a);
      const Real* const b = product.b + at;
      Vec<Real> sums[Rows][Columns] = {};
      for (const RowPair* step = steps; step != end; ++step) {
        if (OfSets && fetches_ahead)
          prefetch_tile<Columns>(a, step->a * sizeof(Real) + kAheadBytes);
        OfSets ? set_step(sums, a, step->a, b + step->c) : lane_step(sums, a, step->a, b + step->c);
      }
      Real* c[Rows];
      locate_rows(c, product.c + at, row, 0, product.rows, &RowPair::c);
      if (product.accumulate) add_tile(sums, c);
      if constexpr (OfSets || Columns == 1) {
        if (product.scaling) scale_tile(sums, c, *product.scaling, 0, at);
      }
      store_tile(sums, c);
    }
  }
}

template <bool OfSets, class Real, int... Tile>
DILCONV_INLINE void multiply_lane_tiles(const LaneProduct<Real>& product, Index vector,
                                        Index columns, Index count,
                                        std::integer_sequence<int, Tile...>) {
  static constexpr std::array kTiles = {
      lane_tiles<(OfSets && Tile >= kLaneRows),
                 std::min(Tile % kLaneRows + 1, lane_rows(Tile / kLaneRows + 1)),
                 Tile / kLaneRows + 1, Real>...};
  const EvenTiles rows(product.row_count, lane_rows(columns));
  const Index tile = (columns - 1) * kLaneRows + rows.size - 1;
  if (rows.larger > 0) kTiles[tile + 1](product, {{0, rows.larger}, vector, count});
  if (rows.larger < product.row_count)
    kTiles[tile](product, {{rows.larger, product.row_count}, vector, count});
}

template <class Real>
void multiply_lanes(const LaneProduct<Real>& product) {
  constexpr auto kShapes = std::make_integer_sequence<int, kLaneRows * kLaneColumns>{};
  if (product.columns == 1 && product.a_set == kLanes<Real>) {
    // The widest tile that divides the sets.
    Index width = kLaneColumns;
    while (product.sets % width != 0) --width;
    return multiply_lane_tiles<true>(product, 0, width, product.sets / width, kShapes);
  }
  const EvenTiles columns(product.columns, kLaneColumns);
  for (Index j = 0; j < product.columns; j += columns.size_at(j)) {
    multiply_lane_tiles<false>(product, j, columns.size_at(j), product.sets, kShapes);
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
