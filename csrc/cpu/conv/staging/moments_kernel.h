// The sums of values and of their squares, for Moments. Short stretches are summed in float about
// a value near their mean, and those sums in double.
#pragma once

#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr Index kMomentStretch = 256;

// The mean of a few of `count` values, or 0 if that is not finite. Any one value may be an outlier.
// They lie at multiples of the golden ratio, which no row's length keeps in step with.
template <class ValueAt>
DILCONV_INLINE Floats centre_of(Index count, const ValueAt& value_at) {
  constexpr int kSamples = 8, kGoldenRatio = 40503;  // its fraction, in 16 bits
  const Floats first = value_at(0);
  Floats offsets{};
  for (int i = 1; i < kSamples; ++i) {
    offsets += value_at((i * kGoldenRatio & 0xffff) * count >> 16) - first;
  }
  const Floats centre = first + offsets * (1.0f / kSamples);
  return centre - centre == 0 ? centre : Floats{};
}

struct CentredSums {
  Floats centre, offsets[2] = {}, squares[2] = {};

  DILCONV_INLINE void add(int half, Floats value) {
    const Floats offset = value - centre;
    offsets[half] += offset;
    squares[half] = multiply_add(offset, offset, squares[half]);
  }
};

DILCONV_INLINE void add_centred(std::pair<double, double>& sums, double count, double centre,
                                double offsets, double squares) {
  sums.first += count * centre + offsets;
  sums.second += squares + centre * (2 * offsets + count * centre);
}

// For `channels` adjacent channels of cells that lie `step` apart.
inline void add_cell_moments(std::pair<double, double>* sums, const float* values, Index cells,
                             Index step, Index channels) {
  for (Index first = 0; first < cells; first += kMomentStretch) {
    const Index count = std::min(kMomentStretch, cells - first);
    for (Index c = 0; c < channels; c += kLanes<float>) {
      const int lanes = std::min<Index>(kLanes<float>, channels - c);
      const float* from = values + first * step + c;
      CentredSums own{centre_of(count, [&](Index i) { return load(from + i * step, lanes); })};
      Index left = count;
      for (; left >= 2; left -= 2, from += 2 * step) {
        own.add(0, load(from, lanes));
        own.add(1, load(from + step, lanes));
      }
      if (left > 0) own.add(0, load(from, lanes));
      const Floats offsets = own.offsets[0] + own.offsets[1];
      const Floats squares = own.squares[0] + own.squares[1];
      for (int i = 0; i < lanes; ++i)
        add_centred(sums[c + i], count, own.centre[i], offsets[i], squares[i]);
    }
  }
}

// For channels that lie `step` apart, each with `cells` adjacent cells.
inline void add_plane_moments(std::pair<double, double>* sums, const float* values, Index cells,
                              Index step, Index channels) {
  constexpr Index kLong = 4 * kMomentStretch, kCount = kLanes<float>;
  for (Index c = 0; c < channels; ++c) {
    for (Index first = 0; first < cells; first += kLong) {
      const Index count = std::min(kLong, cells - first);
      const float* from = values + c * step + first;
      CentredSums own{centre_of(count, [&](Index i) { return splat(from[i]); })};
      Index left = count;
      for (; left >= 2 * kCount; left -= 2 * kCount, from += 2 * kCount) {
        own.add(0, load(from));
        own.add(1, load(from + kCount));
      }
      for (; left > 0; left -= kCount, from += kCount) {
        const int lanes = std::min(left, kCount);
        own.add(0, first_lanes<float>(lanes) ? load(from, lanes) : own.centre);
      }
      add_centred(sums[c], count, own.centre[0], sum_lanes(own.offsets[0] + own.offsets[1]),
                  sum_lanes(own.squares[0] + own.squares[1]));
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
