// Cuts a Product into runs of the register tiles of product_kernel.h, and orders them.
#pragma once

#include "cpu/conv/product/product_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <class Arithmetic, class Real, int... Tile>
constexpr auto tile_kernels(std::integer_sequence<int, Tile...>) {
  return std::array{
      product_tiles<Arithmetic, std::min(Tile % kTallRows + 1, tile_rows(Tile / kTallRows + 1)),
                    Tile / kTallRows + 1, Real>...};
}

template <class Arithmetic, class Real>
class Tiling {
 public:
  // Other arithmetics need a register more.
  static constexpr int kWidest =
      std::is_same_v<Arithmetic, PlainArithmetic<Real>> ? kWidestTile : kProductVectors;

  DILCONV_INLINE explicit Tiling(const Product<Real>& product) : product_(product) {
    for (Index s = 0; s < product.segment_count; ++s) {
      depth_ += product.segments[s].depth;
      slots_ += std::max<Index>(product.segments[s].depth / kUnrolledSteps, 1);
    }
  }

  // `count` tiles side by side, of so many `vectors` each, from vector `first` on.
  void multiply(Range rows, Index first, Index vectors, Index count) const {
    static constexpr auto kTiles =
        tile_kernels<Arithmetic, Real>(std::make_integer_sequence<int, kTallRows * kWidest>{});
    const EvenTiles even(rows.size(), tile_rows(vectors));
    const Index across = count * product_.repeats, tiles = even.count * across;
    Lookahead::Paced paced(product_.lookahead, rows.size() * vectors * across * depth_, tiles,
                           tiles * slots_);
    const Index column = first * kLanes<Real>, b_panel = product_.b_panel;
    const Index middle = rows.begin + even.larger,
                shape = (vectors - 1) * kTallRows + even.size - 1;
    TileRun run{{rows.begin, middle},
                column,
                b_panel != 0 ? first / kProductVectors * b_panel : column,
                count,
                b_panel != 0 ? b_panel : kProductVectors * kLanes<Real>};
    if (!run.rows.empty()) kTiles[shape + 1](product_, run, paced);
    run.rows = {middle, rows.end};
    if (!run.rows.empty()) kTiles[shape](product_, run, paced);
  }

 private:
  const Product<Real>& product_;
  Index depth_ = 0, slots_ = 0;
};

template <class Arithmetic, class Real>
void multiply(const Product<Real>& product) {
  if (product.rows <= 0) return;
  constexpr int kWidest = Tiling<Arithmetic, Real>::kWidest;
  const Tiling<Arithmetic, Real> tiling(product);
  const Range all{0, product.rows};
  if (kProductVectors > 2 && product.b_panel == 0 && !product.by_strips) {
    const EvenTiles even(product.vectors, kProductVectors);
    for (Index v = 0; v < product.vectors; v += even.size_at(v)) {
      tiling.multiply(all, v, even.size_at(v), 1);
    }
    return;
  }
  const bool widens = product.rows <= kShortRows;
  const Index width = widens ? kWidest : kProductVectors;
  Index whole = widens ? product.vectors / kWidest : product.vectors / kProductVectors;
  if (product.vectors == whole * width + 1 && whole > 0 && width < kWidest) --whole;
  const Index rest = product.vectors - whole * width;
  if (!product.by_strips) {
    for (Index tile = 0; tile < whole; ++tile) tiling.multiply(all, tile * width, width, 1);
    if (rest > 0) tiling.multiply(all, whole * width, rest, 1);
    return;
  }
  // A narrower last tile takes the rows while they are still in the nearest cache.
  const Index most = whole > 0 && rest > 0 ? 4 * kProductRows : product.rows;
  for (Range rows{}; rows.end < product.rows;) {
    rows = {rows.end,
            product.rows - rows.end < most + kProductRows ? product.rows : rows.end + most};
    if (whole > 0) tiling.multiply(rows, 0, width, whole);
    if (rest > 0) tiling.multiply(rows, whole * width, rest, 1);
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
