// A TileScaling on a product's register tile: rows of whole vectors, about to be stored at c[r].
#pragma once

#include "cpu/simd/math.h"

namespace dilconv::cpu::DILCONV_TARGET {

enum class TileStep { scale, bias };

template <TileStep Step, class V>
DILCONV_INLINE void apply(V& sum, V value) {
  sum = Step == TileStep::scale ? sum * value : sum + value;
}

// Multiplies by, or adds, one value per channel.
template <TileStep Step, int Rows, int Vectors, class Real, class... Count>
DILCONV_INLINE void apply_per_channel(Vec<Real> (&sums)[Rows][Vectors], const Real* values,
                                      bool per_row, Count... count) {
  if (per_row) {
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Vec<Real> value = splat(values[r]);
      DILCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) apply<Step>(sums[r][v], value);
    }
    return;
  }
  DILCONV_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Vec<Real> value = load(values + v * kLanes<Real>, count...);
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) apply<Step>(sums[r][v], value);
  }
}

template <int Rows, int Vectors, class Real, class... Count>
DILCONV_INLINE void add_side(Vec<Real> (&sums)[Rows][Vectors], Real* const (&c)[Rows],
                             const TileScaling<Real>& step, Count... count) {
  const Vec<Real> scale = splat(step.scaling.side_scale);
  DILCONV_UNROLL
  for (int r = 0; r < Rows; ++r) {
    const auto* const side =
        reinterpret_cast<const Real*>(reinterpret_cast<std::uintptr_t>(c[r]) + step.side_distance);
    DILCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = multiply_add(load(side + v * kLanes<Real>, count...), scale, sums[r][v]);
    }
  }
}

// `row` and `column` are the tile's first, counted from the product's. With a `count`, only so many
// lanes of each vector exist.
template <int Rows, int Vectors, class Real, class... Count>
DILCONV_INLINE void scale_tile(Vec<Real> (&sums)[Rows][Vectors], Real* const (&c)[Rows],
                               const TileScaling<Real>& step, Index row, Index column,
                               Count... count) {
  const Scaling<Real>& scaling = step.scaling;
  const bool per_row = step.channel_per_row;
  const Index channel = step.first_channel + (per_row ? row : column);
  if (scaling.scales) {
    apply_per_channel<TileStep::scale>(sums, scaling.scales + channel, per_row, count...);
  } else if (scaling.scale != 1) {
    const Vec<Real> scale = splat(scaling.scale);
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      DILCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] *= scale;
    }
  }
  if (step.adds_side && !scaling.side_last) add_side(sums, c, step, count...);
  if (scaling.bias)
    apply_per_channel<TileStep::bias>(sums, scaling.bias + channel, per_row, count...);
  if (step.clamps) {
    DILCONV_UNROLL
    for (int r = 0; r < Rows; ++r) {
      DILCONV_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = clamp(sums[r][v], scaling.lowest, scaling.highest);
      }
    }
  }
  if (step.adds_side && scaling.side_last) add_side(sums, c, step, count...);
}

}  // namespace dilconv::cpu::DILCONV_TARGET
