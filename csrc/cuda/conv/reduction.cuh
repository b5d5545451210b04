// Sums in a fixed order, without atomics. A long reduction is cut into parts, whose sums go to the
// workspace; one more kernel adds them up.
#pragma once

#include <concepts>

#include "core/conv_problem.h"
#include "cuda/conv/pipeline.h"
#include "cuda/device.cuh"

namespace dilconv::cuda {

// A running sum in two levels, whose rounding error stays small over millions of terms.
template <class F>
class LongSum {
 public:
  DILCONV_DEVICE void add(F term) {
    recent_ += term;
    if (++count_ % 512 == 0) {
      earlier_ += recent_;
      recent_ = 0;
    }
  }
  DILCONV_DEVICE F total() const { return earlier_ + recent_; }

 private:
  F earlier_ = 0, recent_ = 0;
  unsigned count_ = 0;
};

// Warp operation: adds up each value over the lanes that agree in their lowest `kept_bits` bits.
// The values travel together, so that their shuffles overlap.
template <class F, int kRows, int kColumns>
DILCONV_DEVICE void sum_over_lanes(F (&values)[kRows][kColumns], int kept_bits) {
  DILCONV_NO_UNROLL
  for (int bit = 1 << kept_bits; bit < kWarp; bit *= 2) {
    std::array<F, kRows * kColumns> flat;
    DILCONV_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) flat[i] = values[i / kColumns][i % kColumns];
    flat = shuffle(flat, thread_index() ^ bit);
    DILCONV_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) values[i / kColumns][i % kColumns] += flat[i];
  }
}

template <std::floating_point F>
DILCONV_DEVICE F sum_over_lanes(F value, int kept_bits) {
  F values[1][1] = {{value}};
  sum_over_lanes(values, kept_bits);
  return values[0][0];
}

// How many ways to split `steps` so that `blocks` times as many fill the GPU, with at least
// `fewest_steps` in each where possible.
inline Index split_count(const Pipeline& pipeline, Index blocks, int blocks_per_multiprocessor,
                         Index steps, Index fewest_steps) {
  const Index wanted = Index{pipeline.multiprocessors()} * blocks_per_multiprocessor / blocks;
  return std::max<Index>(std::min(wanted, steps / fewest_steps), 1);
}

// The sums lie as [part][row][tap][column]; the total of each goes to a tensor of `dtype` whose
// `batch` stride steps over rows and `channel` stride over columns.
struct PartialSums {
  Index parts, rows, columns;
  Index taps[kAxes];
  Strides strides;
  DType dtype;

  DILCONV_HOST_DEVICE Index size() const { return rows * taps[0] * taps[1] * taps[2] * columns; }
};

inline PartialSums weight_sums(const ConvProblem& p, Index parts) {
  return {parts,         p.groups * p.out_channels,
          p.in_channels, {p.axes[0].taps, p.axes[1].taps, p.axes[2].taps},
          p.weight,      p.dtype};
}

// Adds the step that writes the totals to `buffer`, unless that is null.
void add_totals(Pipeline& pipeline, const PartialSums& sums, std::size_t offset, int buffer);

}  // namespace dilconv::cuda
