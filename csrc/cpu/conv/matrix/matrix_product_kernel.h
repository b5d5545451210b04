// A product of two plain matrices, with the register tile of product_kernel.h.
//
// A strip of rows meets every panel of `b` before the next strip starts. So `a` is read once and
// `c` written once, both along their rows, and either may be a tensor in place. Only `b` has to
// stay in the core's cache.
#pragma once

#include "cpu/conv/matrix/arguments.h"
#include "cpu/conv/product/product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <int Rows, int Vectors, class Real>
void matrix_strip(const MatrixProduct<Real>& product, Index row, Range panels) {
  constexpr int kUnrolled = 4;
  const Index a_step = product.a_step, b_step = product.b_step;
  const TileScaling<Real>* const scaling = product.scaling;
  const Real* a[Rows];
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) a[r] = product.a + (row + r) * product.a_row;
  for (Index panel = panels.begin; panel < panels.end; ++panel) {
    const Index column = panel * kProductVectors * kLanes<Real>;
    Lookahead::Due due = product.lookahead->due(Rows * Vectors * product.depth);
    Vec<Real> sums[Rows][Vectors] = {};
    const Real* const b = product.b + panel * product.b_panel;
    Index a_at = 0, b_at = 0, k = product.depth;
    for (; k >= kUnrolled; k -= kUnrolled) {
      if (due.next != due.end) Lookahead::fetch(*due.next++);
      DILCONV_UNROLL
      for (int i = 0; i < kUnrolled; ++i, a_at += a_step, b_at += b_step) {
        asm("" : "+r"(a_at), "+r"(b_at));  // or each step's addresses would take registers
        product_step<PlainArithmetic<Real>>(sums, a, a_at, b + b_at);
      }
    }
    for (; k > 0; --k, a_at += a_step, b_at += b_step) {
      product_step<PlainArithmetic<Real>>(sums, a, a_at, b + b_at);
    }
    Lookahead::fetch(due);
    Real* c[Rows];
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) c[r] = product.c + (row + r) * product.c_row + column;
    if (product.accumulate) add_tile(sums, c);
    if (scaling && scaling->channel_per_row) scale_tile<true>(sums, c, *scaling, row);
    if (scaling && !scaling->channel_per_row) scale_tile<false>(sums, c, *scaling, column);
    store_tile(sums, c);
    // The tile below this one.
    const auto fetch_below = [&](std::uintptr_t distance) {
      distance += Rows * product.c_row * sizeof(Real);
      DILCONV_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto below = reinterpret_cast<std::uintptr_t>(c[r]) + distance;
        DILCONV_UNROLL
        for (int byte = 0; byte < Vectors * kVectorBytes; byte += kCacheLine) {
          __builtin_prefetch(reinterpret_cast<const void*>(below + byte), 0, 2);
        }
      }
    };
    fetch_below(0);
    if (scaling && scaling->adds_side) fetch_below(scaling->side_distance);
  }
}

template <class Real, int... Tile>
DILCONV_INLINE void multiply_strips(const MatrixProduct<Real>& product,
                                    std::integer_sequence<int, Tile...>) {
  static constexpr std::array kStrips = {
      matrix_strip<Tile / kProductVectors + 1, Tile % kProductVectors + 1, Real>...};
  const Index vectors = product.columns / kLanes<Real>;
  const Index whole = vectors / kProductVectors, rest = vectors % kProductVectors;
  const EvenTiles rows(product.rows, kProductRows);
  for (Index row = 0; row < product.rows; row += rows.size_at(row)) {
    const Index tiles = (rows.size_at(row) - 1) * kProductVectors;
    if (whole > 0) kStrips[tiles + kProductVectors - 1](product, row, {0, whole});
    if (rest > 0) kStrips[tiles + rest - 1](product, row, {whole, whole + 1});
  }
}

template <class Real>
void multiply_matrices(const MatrixProduct<Real>& product) {
  multiply_strips(product, std::make_integer_sequence<int, kProductRows * kProductVectors>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
