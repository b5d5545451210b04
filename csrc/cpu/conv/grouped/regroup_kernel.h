// Turns channels into one vector per channel of a group, and back.
//
// Groups of 2, 4 or 8 channels are shuffled in registers, and others value by value.
#pragma once

#include "cpu/conv/grouped/arguments.h"
#include "cpu/conv/product/product_kernel.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/transpose.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <int Channels, bool ToLanes, class Real>
DILCONV_INLINE void regroup_set(const Real* source, Real* values) {
  constexpr int kCount = kLanes<Real>, kHalf = Channels / 2;
  Vec<Real> set[Channels], next[Channels];
  DILCONV_UNROLL
  for (int i = 0; i < Channels; ++i) set[i] = load(source + i * kCount);
  if constexpr (Channels == kCount) transpose(set);
  // Each round moves one bit of a value's place from one end of that number to the other.
  constexpr int kRounds = Channels == kCount ? 0 : std::countr_zero(unsigned{Channels});
  DILCONV_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    DILCONV_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      if constexpr (ToLanes) {
        next[i] = shuffle<Unzip<1, 0>>(set[2 * i], set[2 * i + 1]);
        next[i + kHalf] = shuffle<Unzip<1, 1>>(set[2 * i], set[2 * i + 1]);
      } else {
        next[2 * i] = shuffle<Zip<kCount, kCount, 0>>(set[i], set[i + kHalf]);
        next[2 * i + 1] = shuffle<Zip<kCount, kCount, 1>>(set[i], set[i + kHalf]);
      }
    }
    DILCONV_UNROLL
    for (int i = 0; i < Channels; ++i) set[i] = next[i];
  }
  DILCONV_UNROLL
  for (int i = 0; i < Channels; ++i) store(values + i * kCount, set[i]);
}

template <bool ToLanes, class Real>
DILCONV_INLINE void regroup_values(const Real* source, Real* values, Index channels) {
  Real before[kMostGroupChannels * kLanes<Real>];
  for (Index i = 0; i < channels; ++i)
    store(before + i * kLanes<Real>, load(source + i * kLanes<Real>));
  for (Index i = 0; i < channels; ++i) {
    DILCONV_UNROLL
    for (int group = 0; group < kLanes<Real>; ++group) {
      const Index natural = group * channels + i, by_lane = i * kLanes<Real> + group;
      values[ToLanes ? by_lane : natural] = before[ToLanes ? natural : by_lane];
    }
  }
}

constexpr Index kCellsAhead = 8;

// With no Channels, any number of them.
template <int Channels, bool ToLanes, class Real>
void regroup_cells(const Regrouping<Real> job) {
  const Index size = job.channels * kLanes<Real>;
  const Index ahead = kCellsAhead * (ToLanes ? job.source_pitch : job.target_pitch) * sizeof(Real);
  for (Index cell = 0; cell < job.cells; ++cell) {
    const Real* source = job.source + cell * job.source_pitch;
    Real* target = job.target + cell * job.target_pitch;
    for (Index set = 0; set < job.sets; ++set, source += size, target += size) {
      // One side may be a tensor, of which a task takes only a part of each cell.
      const Real* const outside[] = {ToLanes ? source : target};
      if constexpr (Channels > 0) prefetch_tile<Channels>(outside, ahead);
      if constexpr (Channels > 0) regroup_set<Channels, ToLanes>(source, target);
      if constexpr (Channels == 0) regroup_values<ToLanes>(source, target, job.channels);
    }
  }
}

template <int Channels, class Real>
DILCONV_INLINE void regroup_either_way(const Regrouping<Real>& job) {
  job.to_lanes ? regroup_cells<Channels, true>(job) : regroup_cells<Channels, false>(job);
}

template <class Real>
void regroup(const Regrouping<Real>& job) {
  if (job.channels == 2) return regroup_either_way<2>(job);
  if (job.channels == 4) return regroup_either_way<4>(job);
  if (job.channels == 8) return regroup_either_way<8>(job);
  if (job.channels > 1) regroup_either_way<0>(job);
}

}  // namespace dilconv::cpu::DILCONV_TARGET
