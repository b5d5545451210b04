// One row of a depthwise convolution, or of its weight gradient.
//
// A cell is one vector of channels, and a row's cells are adjacent. A register tile is up to
// kDepthwiseCells outputs: sums in the forward pass, output gradients in the weight gradient.
// Padding along the row is staged as zeros.
#pragma once

#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <bool WeightGrad, int Step, int Cells, class Real>
DILCONV_INLINE void depthwise_tile(const DepthwiseRow<Real>& row, Index first, Range taps) {
  constexpr int kCell = kLanes<Real>;
  Real* const output = row.output + first * kCell;
  Vec<Real> cells[Cells];
  DILCONV_UNROLL
  for (int i = 0; i < Cells; ++i) cells[i] = WeightGrad ? load(output + i * kCell) : Vec<Real>{};
  for (Index z = 0; z < row.outer_taps[0]; ++z) {
    for (Index y = 0; y < row.outer_taps[1]; ++y) {
      const Real* inputs =
          row.input + first * Step * kCell + z * row.input_step[0] + y * row.input_step[1];
      Real* weights = row.weight + z * row.weight_step[0] + y * row.weight_step[1];
      for (Index x = taps.begin; x < taps.end; ++x) {
        const Real* input = inputs + x * row.input_step[2];
        Vec<Real> weight = load(weights + x * kCell);
        if constexpr (WeightGrad) {
          Vec<Real> sum = load(input) * cells[0];
          DILCONV_UNROLL
          for (int i = 1; i < Cells; ++i) {
            sum = multiply_add(load(input + i * Step * kCell), cells[i], sum);
          }
          store(weights + x * kCell, weight + sum);
        } else {
          DILCONV_UNROLL
          for (int i = 0; i < Cells; ++i) {
            cells[i] = multiply_add(load(input + i * Step * kCell), weight, cells[i]);
          }
        }
      }
    }
  }
  if constexpr (!WeightGrad) {
    DILCONV_UNROLL
    for (int i = 0; i < Cells; ++i) store(output + i * kCell, cells[i]);
  }
}

template <bool WeightGrad, int Step, class Real, int... Cells>
DILCONV_INLINE void depthwise_tiles(const DepthwiseRow<Real> row,
                                    std::integer_sequence<int, Cells...>) {
  Index first = 0;
  for (Index t = 0; t < row.tile_count; ++t) {
    const DepthwiseTile tile = row.tiles[t];
    ((tile.cells == Cells + 1 ? depthwise_tile<WeightGrad, Step, Cells + 1>(row, first, tile.taps)
                              : void()),
     ...);
    first += tile.cells;
  }
}

template <bool WeightGrad, int Step, class Real>
void depthwise_row(const DepthwiseRow<Real>& row) {
  depthwise_tiles<WeightGrad, Step>(row, std::make_integer_sequence<int, kDepthwiseCells>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
