// What the matrix algorithm's kernels take.
#pragma once

#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu {

// The places of a matrix's rows, or of its columns: evenly spaced, or listed in rising order.
struct Offsets {
  Index count = 1, origin = 0, step = 1;
  const Index* table = nullptr;  // takes the place of `origin` and `step`

  Index operator[](Index i) const { return table ? table[i] : origin + i * step; }
  bool adjacent() const { return !table && (step == 1 || count == 1); }
  Offsets part(Range some) const {
    return {some.size(), origin + some.begin * step, step, table ? table + some.begin : nullptr};
  }
};

// c[r * c_row + j] (+)= the sum over k < depth of a[r * a_row + k] * b[j * b_row + k].
template <class Real>
struct InnerProducts {
  const Real* a;
  const Real* b;
  Real* c;
  Index rows, columns, depth;
  Index a_row, b_row, c_row;
  bool accumulate;
  Lookahead* lookahead;
};

// The register tile of dot_matrices, by the width of the product's.
constexpr int dot_rows(int product_vectors) { return product_vectors + 2; }
constexpr int dot_columns(int product_vectors) { return product_vectors / 2 + 2; }

// Copies source[rows[r] + columns[j]] to target[j / panel * panel_pitch + r * pitch + j % panel],
// and pads each row to whole vectors. Columns are adjacent, or else `source` has a vector to spare.
template <class Real>
struct Gather {
  const Real* source;
  Offsets rows, columns;
  Real* target;
  Index pitch, panel, panel_pitch;
};

// A vector whose columns lie in at most this many stretches of a vector's length is put together
// from that many loads. Others are gathered value by value.
constexpr int kMostGatherLoads = 4;

// Up to a vector of adjacent columns that land side by side.
struct ScatterPiece {
  Index column, offset;
  int count;
};

// Adds values[r * pitch + piece.column + i] to target[rows[r] + piece.offset + i]. Both buffers
// have a vector to spare.
template <class Real>
struct ScatterAdd {
  const Real* values;
  Index pitch;
  Real* target;
  Offsets rows;
  const ScatterPiece* pieces;
  Index piece_count;
};

}  // namespace dilconv::cpu
