// The register tile of the product under the direct, matrix, narrow and Winograd algorithms.
//
// It is usually kProductRows rows by kProductVectors vectors: values of `a` are broadcast against
// vectors of `b`, whose rows are padded to whole vectors. A tile sums from zero and meets `c` once,
// so splitting a reduction into calls also shortens its rounding.
#pragma once

#include "cpu/conv/product/tile_scaling_kernel.h"
#include "cpu/simd/step_on.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr int kProductVectors = kVectorRegisters / 8;
constexpr int kCacheLine = 64;
// The sums of a tile must be many, or they would wait for each other. So a tile of one vector is
// taller, and with 16 registers there are wider ones: for an odd vector, and for very few rows.
constexpr int kTallRows = 8, kShortRows = 2, kWidestTile = 4;
constexpr int tile_rows(Index vectors) {
  if (vectors <= kProductVectors) return vectors == 1 ? kTallRows : kProductRows;
  return vectors == kWidestTile ? kShortRows : 4;
}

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
                                 const Real* const (&a)[Rows], Index a_at, const Real* b,
                                 Index b_panel) {
  using Word = typename Arithmetic::Word;
  Vec<Word> right[Vectors];
  DILCONV_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Index at = v / kProductVectors * b_panel + v % kProductVectors * kLanes<Real>;
    right[v] = in_register(load_raw<Vec<Word>>(b + at));
  }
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
// How far ahead of a stream its memory is fetched.
constexpr Index kAheadBytes = 2048;

// Where a tile's operands start: `a` at row 0, and `c` at row 0 and column 0.
template <class Real>
struct Operands {
  const Real *a, *b;
  Real* c;
};

// Some tiles of one shape.
struct TileRun {
  Range rows;
  Index column, b_offset;
  Index count;    // side by side
  Index b_panel;  // never 0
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
                                const Product<Real>& product, Index b_panel,
                                Lookahead::Paced& paced) {
  const Index a_step = product.a_step, b_step = product.b_step;
  b += segment.b;
  for (Index left = segment.depth / std::size_t{kUnrolledSteps}; left > 0; --left) {
    paced.fetch();
    DILCONV_UNROLL
    for (int i = 0; i < kUnrolledSteps; ++i) {
      product_step<Arithmetic>(sums, a, step_on(segment.a, a_step), step_on(b, b_step), b_panel);
    }
  }
  if (segment.depth < kUnrolledSteps && segment.depth > 0) paced.fetch();
  for (Index left = segment.depth % std::size_t{kUnrolledSteps}; left > 0; --left) {
    product_step<Arithmetic>(sums, a, step_on(segment.a, a_step), step_on(b, b_step), b_panel);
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
                                 Operands<Real> at, Index b_panel, std::uintptr_t ahead,
                                 Lookahead::Paced& paced) {
  using Sum = typename Arithmetic::Sum;
  Real* c[Rows];
  locate_rows(c, at.c + column, row, product.c_row, product.row_pairs, &RowPair::c);
  prefetch_tile<Vectors>(c, ahead);
  paced.start_round();
  const Real* a[Rows];
  locate_rows(a, at.a, row, product.a_row, product.row_pairs, &RowPair::a);
  Sum sums[Rows][Vectors] = {};
  for (Index s = 0; s < product.segment_count; ++s) {
    add_segment<Arithmetic>(sums, a, at.b, product.segments[s], product, b_panel, paced);
  }
  constexpr bool kPlain = std::is_same_v<Arithmetic, PlainArithmetic<Real>>;
  if constexpr (kPlain) {
    if (product.missing_lanes != 0 && column == (product.vectors - Vectors) * kLanes<Real>) {
      return store_edge_tile(product, sums, row, column);
    }
  }
  locate_rows(c, at.c + column, row, product.c_row, product.row_pairs, &RowPair::c);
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
      if (scaling->adds_side && ahead != 0) {
        prefetch_tile<Vectors>(c, ahead + scaling->side_distance);
      }
    }
  }
  store_tile(sums, c);
}

template <class Arithmetic, int Rows, int Vectors, class Real>
void product_tiles(const Product<Real>& product, const TileRun& run, Lookahead::Paced& shared) {
  constexpr Index kWidth = Vectors * kLanes<Real>;
  const Index b_panel = run.b_panel, b_tile = ceil_div(Vectors, kProductVectors) * b_panel;
  const Index end = run.column + run.count * kWidth;
  // Strips fetch a tile further down, since they may write a tensor as fast as memory takes it.
  std::uintptr_t ahead = 0;
  if (product.by_strips && product.rows > Rows) ahead = Rows * product.c_row * sizeof(Real);
  while (ahead != 0 && ahead < kAheadBytes) ahead *= 2;
  if (product.repeats > 1) ahead = product.c_repeat * sizeof(Real);
  Lookahead::Paced paced = shared;  // A copy can stay in registers.
  Operands<Real> first{product.a, product.b + run.b_offset, product.c};
  for (Index left = product.repeats; left > 0; --left) {
    for (Index row = run.rows.begin; row < run.rows.end; row += Rows) {
      Operands<Real> at = first;
      for (Index column = run.column; column < end; column += kWidth, at.b += b_tile) {
        product_tile<Arithmetic, Rows, Vectors>(product, row, column, at, b_panel, ahead, paced);
      }
    }
    first = {first.a + product.a_repeat, first.b + product.b_repeat, first.c + product.c_repeat};
  }
  shared = paced;
}

// Cuts `items` into the fewest tiles of at most `most`, as evenly as possible: the first `larger`
// items go in tiles of size + 1, the rest in tiles of `size`.
struct EvenTiles {
  Index count, size, larger;

  DILCONV_INLINE EvenTiles(Index items, Index most) : count((items + most - 1) / most) {
    size = count == 1 ? items : count * most - items < count ? most - 1 : items / count;
    larger = (items - size * count) * (size + 1);
  }
  DILCONV_INLINE Index size_at(Index item) const { return size + (item < larger); }
};

}  // namespace dilconv::cpu::DILCONV_TARGET
