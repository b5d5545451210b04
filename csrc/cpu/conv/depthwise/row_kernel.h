// The rows of a block of a depthwise convolution, or of its weight gradient.
//
// A cell is one vector of channels. A register tile is up to kDepthwiseCells outputs: sums in the
// forward pass, output gradients in the weight gradient. Inputs in the padding are never read, so
// the rows may lie in a staging buffer or in the tensor itself.
#pragma once

#include "cpu/conv/product/product_kernel.h"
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
  for (int j = 0; j < Size + Taps - 1; ++j) {
    const Real* const cell = step_on(input, step);
    if (__builtin_expect(!(live & 1 << j), false)) continue;
    const Vec<Real> value = load(cell);
    DILCONV_UNROLL
    for (int t = 0; t < Taps; ++t) {
      if (j < t || j - t >= Size) continue;
      if constexpr (WeightGrad) accumulate(taps[t], value, cells[j - t]);
      if constexpr (!WeightGrad) accumulate(cells[j - t], value, taps[t]);
    }
  }
  if constexpr (WeightGrad) {
    DILCONV_UNROLL
    for (int t = 0; t < Taps; ++t) store(weights + t * kCell, load(weights + t * kCell) + taps[t]);
  }
}

template <bool WeightGrad, int Form, int Size, class Real>
DILCONV_INLINE void row_of_taps(Vec<Real> (&cells)[Size], const DepthwiseRows<Real>& row,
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

template <int Size, class Real>
DILCONV_INLINE void store_cells(Vec<Real> (&cells)[Size], const DepthwiseRows<Real>& row,
                                Real* output, Index channel) {
  Vec<Real> sums[Size][1];
  Real *targets[Size], *next = output;
  DILCONV_UNROLL
  for (int i = 0; i < Size; ++i) sums[i][0] = cells[i], targets[i] = step_on(next, row.output_cell);
  if (row.scaling) {
    scale_tile(sums, targets, *row.scaling, 0, channel);
  } else if (row.finish) {
    alignas(kVectorBytes) Real values[Size * kLanes<Real>];
    DILCONV_UNROLL
    for (int i = 0; i < Size; ++i) store(values + i * kLanes<Real>, cells[i]);
    const Index at = output - static_cast<Real*>(row.finish->output) - channel;
    return finish_vector<Real>(*row.finish, values, kLanes<Real>, {at, row.output_cell, Size},
                               channel);
  }
  store_tile(sums, targets);
}

// Where one row lies, at its first live outer tap.
template <class Real>
struct RowPlace {
  const Real* input;
  Real *weight, *output;
  Index outer_taps[2];
  Index next_input, next_output;  // to the next row, which is fetched unless that output is 0
};

// Pulls in one cache line of each cell that the same tile will need in the next row.
template <int Form, int Size, class Real>
DILCONV_INLINE void fetch_next_row(const DepthwiseRows<Real>& row, const Real* input,
                                   const Real* output) {
  constexpr int kHalo = Form >= kSliding3 ? 1 + Form - kSliding3 : 0;
  input += kHalo * row.input_cell;
  // With a stride, the cells between are new too, and so is the row before.
  for (int i = 0; Form == kNeighbours && row.input_cell == 2 * row.input_step[2] && i < Size; ++i) {
    const Real* const cell = input + i * row.input_cell;
    __builtin_prefetch(cell + row.input_step[2], 0, 2);
    __builtin_prefetch(cell - row.input_step[1], 0, 2);
    __builtin_prefetch(cell - row.input_step[1] + row.input_step[2], 0, 2);
  }
  for (int i = 0; row.scaling && row.scaling->adds_side && i < Size; ++i) {
    const auto address = reinterpret_cast<std::uintptr_t>(output + i * row.output_cell);
    __builtin_prefetch(reinterpret_cast<const void*>(address + row.scaling->side_distance), 0, 2);
  }
  DILCONV_UNROLL
  for (int i = 0; i < Size; ++i, input += row.input_cell, output += row.output_cell) {
    __builtin_prefetch(input, 0, 2);
    __builtin_prefetch(output, 0, 2);
  }
}

// A tile, for every vector of channels in turn.
template <bool WeightGrad, int Form, int Size, class Real>
DILCONV_INLINE void depthwise_tile(const DepthwiseRows<Real>& row, const RowPlace<Real>& place,
                                   const DepthwiseTile& tile) {
  Real* weights = place.weight;
  for (Index c = row.channels.begin; c < row.channels.end;
       c += kLanes<Real>, weights += row.weight_vector) {
    const Index channel = std::min(c, row.channels.end - kLanes<Real>);
    const Real* input = place.input + tile.input + channel;
    Real* const output = place.output + tile.output + channel;
    if (place.next_output != 0 && (c - row.channels.begin) * sizeof(Real) % kCacheLine == 0) {
      fetch_next_row<Form, Size>(row, input + place.next_input, output + place.next_output);
    }
    Vec<Real> cells[Size];
    const Real* grad = output;
    DILCONV_UNROLL
    for (int i = 0; i < Size; ++i) {
      cells[i] = WeightGrad ? load(step_on(grad, row.output_cell)) : Vec<Real>{};
    }
    Real* plane_weights = weights;
    for (Index z = place.outer_taps[0]; z > 0; --z) {
      const Real* line = step_on(input, row.input_step[0]);
      Real* line_weights = step_on(plane_weights, row.weight_step[0]);
      for (Index y = place.outer_taps[1]; y > 0; --y) {
        row_of_taps<WeightGrad, Form>(cells, row, tile, step_on(line, row.input_step[1]),
                                      step_on(line_weights, row.weight_step[1]));
      }
    }
    if constexpr (!WeightGrad) store_cells(cells, row, output, channel);
  }
}

template <bool WeightGrad, int Form, class Real, int... Size>
DILCONV_INLINE void depthwise_row(const DepthwiseRows<Real>& row, const RowPlace<Real>& place,
                                  Lookahead::Paced& paced, std::integer_sequence<int, Size...>) {
  for (const DepthwiseTile& tile : row.tiles) {
    const Index size = tile.slots.size();
    paced.start_round();
    paced.fetch();
    static_cast<void>(
        ((size == kDepthwiseCells - Size &&
          (depthwise_tile<WeightGrad, Form, kDepthwiseCells - Size>(row, place, tile), true)) ||
         ...));
    if (!WeightGrad && row.scaling && row.finish) {
      activate_rows(row.finish->activation, row.finish->slope,
                    place.output + tile.output + row.channels.begin, size, row.output_cell,
                    row.channels.size());
    }
  }
}

template <bool WeightGrad, int Form, class Real>
void depthwise_rows(const DepthwiseRows<Real>& arguments) {
  const DepthwiseRows<Real> rows = arguments;  // A copy cannot alias the values.
  const Index tiles =
      rows.samples * rows.lines[0].size() * rows.lines[1].size() * rows.tiles.size();
  Lookahead::Paced paced(rows.lookahead, tiles, tiles, tiles);
  for (Index n = 0; n < rows.samples; ++n) {
    for (const DepthwiseLine& z : rows.lines[0]) {
      for (const DepthwiseLine& y : rows.lines[1]) {
        RowPlace<Real> place{rows.input + (n * rows.input_sample + z.input + y.input),
                             rows.weight + z.weight + y.weight,
                             rows.output + (n * rows.output_sample + z.output + y.output),
                             {z.taps, y.taps},
                             0,
                             0};
        if (rows.fetches_next_row && &y != &rows.lines[1].back()) {
          // Of the next row's inputs, only those of its last outer tap are new.
          const DepthwiseLine& next = (&y)[1];
          place.next_input = next.input - y.input + (z.taps - 1) * rows.input_step[0] +
                             (next.taps - 1) * rows.input_step[1];
          place.next_output = next.output - y.output;
        }
        depthwise_row<WeightGrad, Form>(rows, place, paced,
                                        std::make_integer_sequence<int, kDepthwiseCells>{});
      }
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
