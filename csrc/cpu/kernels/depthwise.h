// One row of a depthwise convolution, or of its weight gradient.
//
// A cell is one vector of channels, and a row's cells are adjacent. A register tile is up to
// kDepthwiseCells outputs: sums in the forward pass, output gradients in the weight gradient.
// Padding along the row is staged as zeros.
#pragma once

#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

// One row of taps on neighbouring outputs, with a load for every product.
template <bool WeightGrad, int Step, int Cells, class Real>
DILCONV_INLINE void tap_by_tap(Vec<Real> (&cells)[Cells], const Real* inputs, Index tap_step,
                               Real* weights, Range taps) {
  constexpr int kCell = kLanes<Real>;
  for (Index t = taps.begin; t < taps.end; ++t) {
    const Real* input = inputs + t * tap_step;
    const Vec<Real> weight = load(weights + t * kCell);
    Vec<Real> sum{};
    DILCONV_UNROLL
    for (int i = 0; i < Cells; ++i) {
      const Vec<Real> value = load(input + i * Step * kCell);
      if constexpr (WeightGrad) sum = multiply_add(value, cells[i], sum);
      if constexpr (!WeightGrad) cells[i] = multiply_add(value, weight, cells[i]);
    }
    if constexpr (WeightGrad) store(weights + t * kCell, weight + sum);
  }
}

// One row of taps on outputs of one sub-grid, where each load serves every tap.
template <bool WeightGrad, int Taps, int Cells, class Real>
DILCONV_INLINE void sliding(Vec<Real> (&cells)[Cells], const Real* input, Index tap_step,
                            Real* weights) {
  constexpr int kCell = kLanes<Real>;
  Vec<Real> taps[Taps];
  DILCONV_UNROLL
  for (int t = 0; t < Taps; ++t) taps[t] = WeightGrad ? Vec<Real>{} : load(weights + t * kCell);
  DILCONV_UNROLL
  for (int j = 0; j < Cells + Taps - 1; ++j, input += tap_step) {
    const Vec<Real> value = in_register(load(input));
    DILCONV_UNROLL
    for (int t = 0; t < Taps; ++t) {
      if (j < t || j - t >= Cells) continue;
      if constexpr (WeightGrad) taps[t] = multiply_add(value, cells[j - t], taps[t]);
      if constexpr (!WeightGrad) cells[j - t] = multiply_add(value, taps[t], cells[j - t]);
    }
  }
  if constexpr (WeightGrad) {
    DILCONV_UNROLL
    for (int t = 0; t < Taps; ++t) store(weights + t * kCell, load(weights + t * kCell) + taps[t]);
  }
}

template <bool WeightGrad, int Form, int Cells, class Real>
DILCONV_INLINE void depthwise_tile(const DepthwiseRow<Real>& row, const DepthwiseTile& tile) {
  constexpr int kCell = kLanes<Real>, kStep = Form == kAlternate ? 2 : 1;
  const Index tap_step = row.input_step[2], output_step = Form >= kSliding3 ? tap_step : kCell;
  Real* const output = row.output + tile.first * kCell;
  Vec<Real> cells[Cells];
  DILCONV_UNROLL
  for (int i = 0; i < Cells; ++i)
    cells[i] = WeightGrad ? load(output + i * output_step) : Vec<Real>{};
  for (Index z = 0; z < row.outer_taps[0]; ++z) {
    for (Index y = 0; y < row.outer_taps[1]; ++y) {
      const Real* inputs =
          row.input + tile.first * kStep * kCell + z * row.input_step[0] + y * row.input_step[1];
      Real* weights = row.weight + z * row.weight_step[0] + y * row.weight_step[1];
      if constexpr (Form >= kSliding3) {
        sliding<WeightGrad, 3 + 2 * (Form - kSliding3)>(cells, inputs, tap_step, weights);
      } else {
        tap_by_tap<WeightGrad, kStep>(cells, inputs, tap_step, weights, tile.taps);
      }
    }
  }
  if constexpr (!WeightGrad) {
    DILCONV_UNROLL
    for (int i = 0; i < Cells; ++i) store(output + i * output_step, cells[i]);
  }
}

template <bool WeightGrad, int Form, class Real, int... Cells>
DILCONV_INLINE void depthwise_tiles(const DepthwiseRow<Real> row,
                                    std::integer_sequence<int, Cells...>) {
  for (Index t = 0; t < row.tile_count; ++t) {
    const DepthwiseTile tile = row.tiles[t];
    Lookahead::fetch(row.lookahead->due(tile.cells));
    ((tile.cells == Cells + 1 ? depthwise_tile<WeightGrad, Form, Cells + 1>(row, tile) : void()),
     ...);
  }
}

template <bool WeightGrad, int Form, class Real>
void depthwise_row(const DepthwiseRow<Real>& row) {
  depthwise_tiles<WeightGrad, Form>(row, std::make_integer_sequence<int, kDepthwiseCells>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
