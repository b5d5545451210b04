// The product under the direct, narrow and Winograd algorithms, whose reduction is in segments.
//
// A register tile is up to kProductRows rows by kProductVectors vectors: values of `a` are
// broadcast against vectors of `b`. Rows of `b` and `c` are padded to whole vectors. A tile sums
// from zero and meets `c` once, so splitting a reduction into calls also shortens its rounding.
#pragma once

#include "cpu/conv/product/tile_scaling_kernel.h"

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
  DILCONV_INLINE static Sum step(Sum sum, Sum a, Sum b) { return multiply_add(a, b, sum); }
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

// `depth` is that of all segments together.
template <class Arithmetic, int Rows, int Vectors, class Real>
void product_tiles(const Product<Real>& product, Range rows, Index column, Index depth) {
  using Sum = typename Arithmetic::Sum;
  const Index a_step = product.a_step, b_step = product.b_step;
  for (Index row = rows.begin; row < rows.end; row += Rows) {
    const Real* a[Rows];
    Real* c[Rows];
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const RowPair pair =
          product.row_pairs ? product.row_pairs[row + r] : RowPair{row + r, row + r};
      a[r] = product.a + pair.a * product.a_row;
      c[r] = product.c + pair.c * product.c_row + column;
      DILCONV_UNROLL
      for (int byte = 0; byte < Vectors * kVectorBytes; byte += kCacheLine) {
        __builtin_prefetch(c[r] + byte / sizeof(Real), 1);
      }
    }
    Sum sums[Rows][Vectors] = {};
    Lookahead::Due due{};
    if (product.lookahead) due = product.lookahead->due(Rows * Vectors * depth);
    const Real* const b = product.b + column;
    const Segment *segment = product.segments, *const end = segment + product.segment_count;
    // A burst of fetches would stall on memory, so they take every step or one in 2, 4 and so on.
    Index skips = 0;
    while (skips < 7 && 2 * (skips + 1) * (due.end - due.next) <= depth) skips = 2 * skips + 1;
    for (; segment != end && due.next != due.end; ++segment) {
      Index a_at = segment->a, b_at = segment->b;
      for (Index k = segment->depth; k > 0; --k, a_at += a_step, b_at += b_step) {
        if ((k & skips) == 0 && due.next != due.end) Lookahead::fetch(*due.next++);
        product_step<Arithmetic>(sums, a, a_at, b + b_at);
      }
    }
    // Every tile sums in one order, so that a result's bits do not depend on its neighbours.
    for (; segment != end; ++segment) {
      Index a_at = segment->a, b_at = segment->b;
      for (Index k = segment->depth; k > 0; --k, a_at += a_step, b_at += b_step) {
        product_step<Arithmetic>(sums, a, a_at, b + b_at);
      }
    }
    Lookahead::fetch(due);
    const bool accumulate = product.accumulate;
    const Real* const start = product.start ? product.start + column : nullptr;
    if (accumulate || start) {
      DILCONV_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Real* const before = accumulate ? c[r] : start;
        DILCONV_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v] += load_raw<Sum>(before + v * kLanes<Real>);
      }
    }
    if constexpr (std::is_same_v<Arithmetic, PlainArithmetic<Real>>) {
      if (product.scaling) scale_tile<false>(sums, c, *product.scaling, column);
    }
    store_tile(sums, c);
  }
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
  const EvenTiles vectors(product.vectors, kProductVectors);
  Index depth = 0;
  for (Index s = 0; s < product.segment_count; ++s) depth += product.segments[s].depth;
  for (Index v = 0; v < product.vectors; v += vectors.size_at(v)) {
    const EvenTiles rows(product.rows, tile_rows(vectors.size_at(v)));
    const Index tile = (rows.size - 1) * kProductVectors + vectors.size_at(v) - 1;
    const Index column = v * kLanes<Real>;
    if (rows.larger > 0) kTiles[tile + kProductVectors](product, {0, rows.larger}, column, depth);
    if (rows.larger < product.rows) {
      kTiles[tile](product, {rows.larger, product.rows}, column, depth);
    }
  }
}

template <class Arithmetic, class Real>
void multiply(const Product<Real>& product) {
  multiply_tiles<Arithmetic>(product,
                             std::make_integer_sequence<int, kTallRows * kProductVectors>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
