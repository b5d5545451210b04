// Up to 64 columns of a Tile's sums in shared memory, turned so that they can be stored in order.
//
// A line is a row or a column, whichever is contiguous in the result. The 16-byte chunks of a line
// are permuted by the lanes that write it, so that neither those, nor lanes that read along the
// line, meet a bank twice.
#pragma once

#include "cuda/conv/gemm/tile.cuh"

namespace dilconv::cuda {

template <class Product>
class Slab {
 public:
  using Sum = typename Product::Sum;
  static constexpr int kColumns = std::min(Product::kColumns, 64);
  static constexpr int kSums = kGemmRows * kColumns;
  static constexpr int kRun = kChunkBytes / sizeof(Sum);

  struct Cell {
    int row, column;
  };

  DILCONV_DEVICE explicit Slab(bool lines_are_rows) : lines_are_rows_(lines_are_rows) {}

  // Called by the warps that hold the slab's columns.
  DILCONV_DEVICE void write(Product& tile) const {
    constexpr int kRowRun = Product::kRowRun, kColumnRun = Product::kColumnRun;
    const int first_row = Product::row(0), first_column = Product::column(0) % kColumns;
    // A twist moves a sum within its 128 bytes, so all but a few addresses differ by constants.
    const auto twisted = [](int first, int further, int twist) {
      constexpr int kSpan = kLineBytes / sizeof(Sum);
      return ((first + further % kSpan) ^ twist) + further / kSpan * kSpan;
    };
    if (lines_are_rows_) {
      Product::each([&](int r, int c) {
        if (c % kColumnRun != 0) return;
        Pack<Sum, kColumnRun> run;
        DILCONV_UNROLL
        for (int i = 0; i < kColumnRun; ++i) run.at[i] = tile.sum(r, c + i);
        const int place = twisted(first_column, Product::column_step(c), row_twist(first_row));
        at<kColumnRun>(first_row * kColumns + place, Product::row_step(r) * kColumns) = run;
      });
    } else {
      const int twist = column_twist(Product::owner(first_column));
      Product::each([&](int r, int c) {
        if (r % kRowRun != 0) return;
        Pack<Sum, kRowRun> run;
        DILCONV_UNROLL
        for (int i = 0; i < kRowRun; ++i) run.at[i] = tile.sum(r + i, c);
        const int place = twisted(first_row, Product::row_step(r), twist);
        at<kRowRun>(first_column * kGemmRows + place, Product::column_step(c) * kGemmRows) = run;
      });
    }
  }

  // `position` counts sums along the lines.
  DILCONV_DEVICE Cell cell(unsigned position) const {
    return lines_are_rows_ ? Cell{int(position / kColumns), int(position % kColumns)}
                           : Cell{int(position % kGemmRows), int(position / kGemmRows)};
  }

  template <int kWidth>
  DILCONV_DEVICE Pack<Sum, kWidth> read(unsigned position) const {
    const Cell place = cell(position);
    return at<kWidth>(position ^ (lines_are_rows_ ? row_twist(place.row)
                                                  : column_twist(Product::owner(place.column))));
  }

 private:
  DILCONV_DEVICE static unsigned row_twist(unsigned row) {
    return (row % 4 * 2 + row / 4 % 2) * kRun;
  }
  DILCONV_DEVICE static unsigned column_twist(unsigned owner) { return owner * 2 * kRun; }

  template <int kWidth>
  DILCONV_DEVICE static Pack<Sum, kWidth>& at(int index, int further = 0) {
    return *reinterpret_cast<Pack<Sum, kWidth>*>(shared_memory<Sum>() + index + further);
  }

  bool lines_are_rows_;
};

}  // namespace dilconv::cuda
