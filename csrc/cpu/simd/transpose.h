// A square transpose in registers, from shuffles that are one cheap instruction on every target.
#pragma once

#include "cpu/simd/vector.h"

namespace dilconv::cpu::DILCONV_TARGET {

// Interleaves the low or high halves of each 128-bit group of two vectors.
template <int Lanes, int Group, int High>
struct Zip {
  static constexpr int source(int lane) {
    return lane % 2 * Lanes + lane / Group * Group + High * Group / 2 + lane % Group / 2;
  }
};

// The even or odd groups of two vectors.
template <int Group, int Odd>
struct Unzip {
  static constexpr int source(int lane) { return (lane / Group * 2 + Odd) * Group + lane % Group; }
};

template <class V, int Lanes>
DILCONV_INLINE void transpose(V (&rows)[Lanes]) {
  constexpr int kGroup = 16 / sizeof(LaneOf<V>);
  constexpr int kRounds = std::countr_zero(unsigned{Lanes});
  V next[Lanes];
  DILCONV_UNROLL
  for (int round = 0; round < kRounds; ++round) {
    DILCONV_UNROLL
    for (int pair = 0; pair < Lanes / 2; ++pair) {
      if (1 << round < kGroup) {
        const int first = pair / (kGroup / 2) * kGroup, i = pair % (kGroup / 2);
        const V a = rows[first + i], b = rows[first + i + kGroup / 2];
        next[2 * pair] = shuffle<Zip<Lanes, kGroup, 0>>(a, b);
        next[2 * pair + 1] = shuffle<Zip<Lanes, kGroup, 1>>(a, b);
      } else if constexpr (Lanes > kGroup) {
        const int i = Unzip<kGroup, 0>::source(pair);
        next[pair] = shuffle<Unzip<kGroup, 0>>(rows[i], rows[i + kGroup]);
        next[pair + Lanes / 2] = shuffle<Unzip<kGroup, 1>>(rows[i], rows[i + kGroup]);
      }
    }
    DILCONV_UNROLL
    for (int i = 0; i < Lanes; ++i) rows[i] = next[i];
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
