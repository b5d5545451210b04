// One row of a depthwise convolution, or of its weight gradient.
//
// A cell is one vector of channels. A register tile is up to kDepthwiseCells outputs: sums in the
// forward pass, output gradients in the weight gradient. Inputs in the padding are never read, so
// the row may lie in a staging buffer or in the tensor itself.
#pragma once

#include "cpu/conv/staging/epilogue_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

// One tap on neighbouring outputs, with a load for every product. `live` counts from the first.
template <bool WeightGrad, bool AllLive, int Size, class Real>
DILCONV_INLINE void one_tap(Vec<Real> (&cells)[Size], const Real* input, Index step, Real* weight,
                            Range live) {
  const Vec<Real> before = load(weight);
  Vec<Real> sum{};
  DILCONV_UNROLL
  for (int i = 0; i < Size; ++i, input += step) {
    if (!AllLive && (i < live.begin || i >= live.end)) continue;
    if constexpr (WeightGrad) sum = multiply_add(load(input), cells[i], sum);
    if constexpr (!WeightGrad) cells[i] = multiply_add(load(input), before, cells[i]);
  }
  if constexpr (WeightGrad) store(weight, before + sum);
}

// One row of taps on outputs of one sub-grid, where each load serves every tap. `live` has a bit
// for each load.
template <bool WeightGrad, int Taps, int Size, class Real>
DILCONV_INLINE void sliding(Vec<Real> (&cells)[Size], const Real* input, Index step, Real* weights,
                            unsigned live) {
  constexpr int kCell = kLanes<Real>;
  Vec<Real> taps[Taps];
  DILCONV_UNROLL
  for (int t = 0; t < Taps; ++t) taps[t] = WeightGrad ? Vec<Real>{} : load(weights + t * kCell);
  DILCONV_UNROLL
  for (int j = 0; j < Size + Taps - 1; ++j, input += step) {
    if (__builtin_expect(!(live & 1 << j), false)) continue;
    const Vec<Real> value = in_register(load(input));
    DILCONV_UNROLL
    for (int t = 0; t < Taps; ++t) {
      if (j < t || j - t >= Size) continue;
      if constexpr (WeightGrad) taps[t] = multiply_add(value, cells[j - t], taps[t]);
      if constexpr (!WeightGrad) cells[j - t] = multiply_add(value, taps[t], cells[j - t]);
    }
  }
  if constexpr (WeightGrad) {
    DILCONV_UNROLL
    for (int t = 0; t < Taps; ++t) store(weights + t * kCell, load(weights + t * kCell) + taps[t]);
  }
}

template <bool WeightGrad, int Form, int Size, class Real>
DILCONV_INLINE void row_of_taps(Vec<Real> (&cells)[Size], const DepthwiseRow<Real>& row,
                                const DepthwiseTile& tile, const Real* input, Real* weights) {
  if constexpr (Form >= kSliding3) {
    unsigned live = (1u << tile.live.end) - (1u << tile.live.begin);
    asm volatile("" : "+r"(live));  // Hoisted out of the loops, each bit would take a register.
    sliding<WeightGrad, 3 + 2 * (Form - kSliding3)>(cells, input, row.input_cell, weights, live);
  } else {
    for (Index t = tile.live.begin; t < tile.live.end; ++t) {
      const Range live{row.live_slots[t].begin - tile.slots.begin,
                       row.live_slots[t].end - tile.slots.begin};
      const Real* const first = input + t * row.input_step[2];
      Real* const weight = weights + t * kLanes<Real>;
      live.begin <= 0 && live.end >= Size
          ? one_tap<WeightGrad, true>(cells, first, row.input_cell, weight, live)
          : one_tap<WeightGrad, false>(cells, first, row.input_cell, weight, live);
    }
  }
}

// A Scaling runs on the registers. Anything more goes through finish_vector.
template <int Size, class Real>
DILCONV_INLINE void store_tile(Vec<Real> (&cells)[Size], const DepthwiseRow<Real>& row,
                               Real* output, Index channel) {
  if (const Finish<Real>* finish = row.finish) {
    const Index at = output - static_cast<Real*>(finish->output);
    const auto* const side = static_cast<const Real*>(finish->side);
    for (int i = 0; side && i < Size; ++i) {
      __builtin_prefetch(side + at + row.next_output + i * row.output_cell, 0, 2);
    }
    if (!finish->only_scales()) {
      alignas(kVectorBytes) Real sums[Size * kLanes<Real>];
      DILCONV_UNROLL
      for (int i = 0; i < Size; ++i) store(sums + i * kLanes<Real>, cells[i]);
      return finish_vector<Real>(*finish, sums, kLanes<Real>, {at - channel, row.output_cell, Size},
                                 channel);
    }
    const Scaler<Real> scaler(finish->scaling, channel, kLanes<Real>);
    DILCONV_UNROLL
    for (int i = 0; i < Size; ++i) cells[i] = scaler(cells[i], side, at + i * row.output_cell);
  }
  DILCONV_UNROLL
  for (int i = 0; i < Size; ++i, output += row.output_cell) store(output, cells[i]);
}

template <bool WeightGrad, int Form, int Size, class Real>
DILCONV_INLINE void depthwise_tile(const DepthwiseRow<Real>& row, const DepthwiseTile& tile,
                                   Index channel, Real* weights) {
  Real* output = row.output + tile.output;
  Vec<Real> cells[Size];
  DILCONV_UNROLL
  for (int i = 0; i < Size; ++i) {
    cells[i] = WeightGrad ? load(output + channel + i * row.output_cell) : Vec<Real>{};
  }
  const Real* const input = row.input + tile.input + channel;
  if (row.next_output != 0) {
    constexpr int kHalo = Form >= kSliding3 ? 1 + Form - kSliding3 : 0;
    const Real* next_input = input + row.next_input + kHalo * row.input_cell;
    const Real* next_output = output + channel + row.next_output;
    DILCONV_UNROLL
    for (int i = 0; i < Size; ++i, next_input += row.input_cell, next_output += row.output_cell) {
      __builtin_prefetch(next_input, 0, 2);
      __builtin_prefetch(next_output, 0, 2);
    }
  }
  for (Index z = 0; z < row.outer_taps[0]; ++z) {
    for (Index y = 0; y < row.outer_taps[1]; ++y) {
      row_of_taps<WeightGrad, Form>(cells, row, tile,
                                    input + z * row.input_step[0] + y * row.input_step[1],
                                    weights + z * row.weight_step[0] + y * row.weight_step[1]);
    }
  }
  if constexpr (!WeightGrad) store_tile(cells, row, output + channel, channel);
}

template <bool WeightGrad, int Form, class Real, int... Size>
DILCONV_INLINE void depthwise_tiles(const DepthwiseRow<Real> row,
                                    std::integer_sequence<int, Size...>) {
  for (Index t = 0; t < row.tile_count; ++t) {
    const DepthwiseTile tile = row.tiles[t];
    const Index size = tile.slots.size();
    Real* weights = row.weight;
    for (Index c = row.channels.begin; c < row.channels.end; c += kLanes<Real>) {
      Lookahead::fetch(row.lookahead->due(size));
      const Index channel = std::min(c, row.channels.end - kLanes<Real>);
      ((size == Size + 1 ? depthwise_tile<WeightGrad, Form, Size + 1>(row, tile, channel, weights)
                         : void()),
       ...);
      weights += row.weight_vector;
    }
  }
}

template <bool WeightGrad, int Form, class Real>
void depthwise_row(const DepthwiseRow<Real>& row) {
  depthwise_tiles<WeightGrad, Form>(row, std::make_integer_sequence<int, kDepthwiseCells>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
