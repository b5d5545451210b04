// The product under the direct, matrix and Winograd algorithms, whose reduction is in segments.
//
// A register tile is up to kProductRows rows by kProductVectors vectors: values of `a` are
// broadcast against vectors of `b`. Rows of `b` and `c` are padded to whole vectors. A tile sums
// from zero and meets `c` once, so splitting a reduction into calls also shortens its rounding.
#pragma once

#include "cpu/conv/product/tile_scaling_kernel.h"
#include "cpu/simd/step_on.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr int kProductVectors = kVectorRegisters / 8;
constexpr int kCacheLine = 64;
// A tile of one vector is taller, or its sums would wait for each other.
constexpr int kTallRows = 8;
constexpr int tile_rows(int vectors) { return vectors == 1 ? kTallRows : kProductRows; }

// An arithmetic names the Word that operands are read as, and the Sum that step() adds them to.
template <class Real>
struct PlainArithmetic {
  using Word = Real;
  using Sum = Vec<Real>;
  DILCONV_INLINE static Sum step(Sum sum, Sum a, Sum b) {
    accumulate(sum, a, b);
    return sum;
  }
};

template <class Arithmetic, int Rows, int Vectors, class Real>
DILCONV_INLINE void product_step(typename Arithmetic::Sum (&sums)[Rows][Vectors],
                                 const Real* const (&a)[Rows], Index a_at, const Real* b) {
  using Word = typename Arithmetic::Word;
  Vec<Word> right[Vectors];
  DILCONV_UNROLL
  for (int v = 0; v < Vectors; ++v)
    right[v] = in_register(load_raw<Vec<Word>>(b + v * kLanes<Real>));
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const Vec<Word> left = splat(load_raw<Word>(a[r] + a_at));
    DILCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Arithmetic::step(sums[r][v], left, right[v]);
  }
}

template <int Rows, int Vectors, class Sum, class Real>
DILCONV_INLINE void add_tile(Sum (&sums)[Rows][Vectors], Real* const (&c)[Rows]) {
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) {
    DILCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] += load_raw<Sum>(c[r] + v * kLanes<Real>);
  }
}

template <int Rows, int Vectors, class Sum, class Real>
DILCONV_INLINE void store_tile(Sum (&sums)[Rows][Vectors], Real* const (&c)[Rows]) {
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) {
    DILCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) store_raw(c[r] + v * kLanes<Real>, sums[r][v]);
  }
}

constexpr int kUnrolledSteps = 4;

// Some tiles of one shape.
struct TileRun {
  Range rows;
  Index column, b_offset;
  Index panels;  // side by side, each as wide as the tile
};

// Hiding `first` has each use locate the rows anew, which is quicker than keeping them on the
// stack.
template <int Rows, class Value>
DILCONV_INLINE void locate_rows(Value* (&rows)[Rows], Value* origin, Index first, Index pitch,
                                const RowPair* pairs, Index RowPair::* offset) {
  asm volatile("" : "+r"(first));
  if (pairs) {
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) rows[r] = origin + pairs[first + r].*offset;
  } else {
    origin += first * pitch;
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) rows[r] = step_on(origin, pitch);
  }
}

// The addresses need not be valid.
template <int Vectors, int Rows, class Real>
DILCONV_INLINE void prefetch_tile(Real* const (&c)[Rows], std::uintptr_t distance) {
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const auto row = reinterpret_cast<std::uintptr_t>(c[r]) + distance;
    DILCONV_UNROLL
    for (int byte = 0; byte < Vectors * kVectorBytes; byte += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(row + byte));
    }
  }
}

// Every tile sums in one order, so that a result's bits do not depend on its neighbours.
template <class Arithmetic, int Rows, int Vectors, class Real>
DILCONV_INLINE void add_segment(typename Arithmetic::Sum (&sums)[Rows][Vectors],
                                const Real* const (&a)[Rows], const Real* b, Segment segment,
                                Index a_step, Index b_step, Lookahead::Paced& paced) {
  b += segment.b;
  for (Index left = segment.depth / std::size_t{kUnrolledSteps}; left > 0; --left) {
    paced.fetch();
    DILCONV_UNROLL
    for (int i = 0; i < kUnrolledSteps; ++i) {
      product_step<Arithmetic>(sums, a, step_on(segment.a, a_step), step_on(b, b_step));
    }
  }
  if (segment.depth % std::size_t{kUnrolledSteps} == 0) return;
  paced.fetch();
  for (Index left = segment.depth % std::size_t{kUnrolledSteps}; left > 0; --left) {
    product_step<Arithmetic>(sums, a, step_on(segment.a, a_step), step_on(b, b_step));
  }
}

// One vector of each row of a tile, of which `c` has `count` lanes.
template <int Rows, class Real>
[[gnu::noinline]] void store_lanes(const Product<Real>& product, const Real* values, Index row,
                                   Index column, int count) {
  Real* c[Rows];
  locate_rows(c, product.c + column, row, product.c_row, product.row_pairs, &RowPair::c);
  Vec<Real> sums[Rows][1];
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) {
    sums[r][0] = load(values + r * kLanes<Real>);
    if (product.accumulate) sums[r][0] += load(c[r], count);
  }
  if (product.scaling) scale_tile(sums, c, *product.scaling, row, column, count);
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) store(c[r], sums[r][0], count);
}

// For a tile in whose last vector `c` ends.
template <int Rows, int Vectors, class Real>
DILCONV_INLINE void store_edge_tile(const Product<Real>& product, Vec<Real> (&sums)[Rows][Vectors],
                                    Index row, Index column) {
  Real values[Vectors][Rows * kLanes<Real>];
  DILCONV_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) store(values[v] + r * kLanes<Real>, sums[r][v]);
  }
  for (int v = 0; v < Vectors; ++v) {
    store_lanes<Rows>(product, values[v], row, column + v * kLanes<Real>,
                      kLanes<Real> - (v + 1 == Vectors ? product.missing_lanes : 0));
  }
}

template <class Arithmetic, int Rows, int Vectors, class Real>
DILCONV_INLINE void product_tile(const Product<Real>& product, Index row, Index column,
                                 const Real* b, std::uintptr_t ahead, Lookahead::Paced& paced) {
  using Sum = typename Arithmetic::Sum;
  Real* c[Rows];
  locate_rows(c, product.c + column, row, product.c_row, product.row_pairs, &RowPair::c);
  prefetch_tile<Vectors>(c, ahead);
  paced.start_round();
  const Real* a[Rows];
  locate_rows(a, product.a, row, product.a_row, product.row_pairs, &RowPair::a);
  Sum sums[Rows][Vectors] = {};
  for (Index s = 0; s < product.segment_count; ++s) {
    add_segment<Arithmetic>(sums, a, b, product.segments[s], product.a_step, product.b_step, paced);
  }
  constexpr bool kPlain = std::is_same_v<Arithmetic, PlainArithmetic<Real>>;
  if constexpr (kPlain) {
    if (product.missing_lanes != 0 && column == (product.vectors - Vectors) * kLanes<Real>) {
      return store_edge_tile(product, sums, row, column);
    }
  }
  locate_rows(c, product.c + column, row, product.c_row, product.row_pairs, &RowPair::c);
  if (product.accumulate) {
    add_tile(sums, c);
  } else if (!kPlain && product.start) {
    DILCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const auto start = load_raw<Sum>(product.start + column + v * kLanes<Real>);
      DILCONV_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] += start;
    }
  }
  if constexpr (kPlain) {
    if (const TileScaling<Real>* const scaling = product.scaling) {
      scale_tile(sums, c, *scaling, row, column);
      if (scaling->adds_side && ahead != 0)
        prefetch_tile<Vectors>(c, ahead + scaling->side_distance);
    }
  }
  store_tile(sums, c);
}

template <class Arithmetic, int Rows, int Vectors, class Real>
void product_tiles(const Product<Real>& product, const TileRun& run, Lookahead::Paced& shared) {
  constexpr Index kWidth = Vectors * kLanes<Real>;
  const Index b_panel = product.b_panel != 0 ? product.b_panel : kWidth;
  const Index end = run.column + run.panels * kWidth;
  // Strips fetch the tile below, since they may write a tensor as fast as memory takes it.
  const std::uintptr_t ahead = product.by_strips ? Rows * product.c_row * sizeof(Real) : 0;
  Lookahead::Paced paced = shared;  // A copy can stay in registers.
  for (Index row = run.rows.begin; row < run.rows.end; row += Rows) {
    const Real* b = product.b + run.b_offset;
    for (Index column = run.column; column < end; column += kWidth, b += b_panel) {
      product_tile<Arithmetic, Rows, Vectors>(product, row, column, b, ahead, paced);
    }
  }
  shared = paced;
}

// Cuts `count` into the fewest tiles of at most `most`, as evenly as possible: the first `larger`
// items go in tiles of size + 1, the rest in tiles of `size`.
struct EvenTiles {
  Index size, larger;

  DILCONV_INLINE EvenTiles(Index count, Index most) {
    const Index tiles = (count + most - 1) / most;
    size = tiles == 1 ? count : tiles * most - count < tiles ? most - 1 : count / tiles;
    larger = (count - size * tiles) * (size + 1);
  }
  DILCONV_INLINE Index size_at(Index item) const { return size + (item < larger); }
};

template <class Arithmetic, class Real, int... Tile>
DILCONV_INLINE void multiply_tiles(const Product<Real>& product,
                                   std::integer_sequence<int, Tile...>) {
  static constexpr std::array kTiles = {
      product_tiles<Arithmetic,
                    std::min(Tile / kProductVectors + 1, tile_rows(Tile % kProductVectors + 1)),
                    Tile % kProductVectors + 1, Real>...};
  Index depth = 0, slots = 0;
  for (Index s = 0; s < product.segment_count; ++s) {
    depth += product.segments[s].depth;
    slots += (product.segments[s].depth + kUnrolledSteps - 1) / kUnrolledSteps;
  }
  const auto multiply_panels = [&](Range some, Index first, Index vectors, Index panels) {
    const Index rows = some.size(), column = first * kLanes<Real>;
    const Index tall = ceil_div(rows, kTallRows), usual = ceil_div(rows, kProductRows);
    const Index tiles = (vectors == 1 ? tall : usual) * panels;
    Lookahead::Paced paced(product.lookahead, rows * vectors * panels * depth, tiles,
                           tiles * slots);
    const Index b_offset =
        product.b_panel != 0 ? first / kProductVectors * product.b_panel : column;
    const EvenTiles even =
        vectors == 1 ? EvenTiles(rows, kTallRows) : EvenTiles(rows, kProductRows);
    const Index tile = (even.size - 1) * kProductVectors + vectors - 1;
    const Index middle = some.begin + even.larger;
    if (middle > some.begin) {
      kTiles[tile + kProductVectors](product, {{some.begin, middle}, column, b_offset, panels},
                                     paced);
    }
    if (middle < some.end) {
      kTiles[tile](product, {{middle, some.end}, column, b_offset, panels}, paced);
    }
  };
  const Index whole = product.vectors / kProductVectors, rest = product.vectors % kProductVectors;
  if (product.by_strips) {
    // A narrower last panel takes the rows while they are still in the nearest cache.
    const Index most = whole > 0 && rest > 0 ? 4 * kProductRows : product.rows;
    for (Index row = 0, count; row < product.rows; row += count) {
      count = product.rows - row < most + kProductRows ? product.rows - row : most;
      if (whole > 0) multiply_panels({row, row + count}, 0, kProductVectors, whole);
      if (rest > 0) multiply_panels({row, row + count}, whole * kProductVectors, rest, 1);
    }
    return;
  }
  const EvenTiles even(product.vectors, kProductVectors);
  for (Index v = 0, count; v < product.vectors; v += count) {
    count = product.b_panel != 0 ? std::min<Index>(kProductVectors, product.vectors - v)
                                 : even.size_at(v);
    multiply_panels({0, product.rows}, v, count, 1);
  }
}

template <class Arithmetic, class Real>
void multiply(const Product<Real>& product) {
  if (product.rows <= 0) return;
  multiply_tiles<Arithmetic>(product,
                             std::make_integer_sequence<int, kTallRows * kProductVectors>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
