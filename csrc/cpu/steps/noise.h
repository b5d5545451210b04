// Random numbers that depend only on a key and their position, so on no thread or chunk length.
#pragma once

#include <cmath>
#include <numbers>

#include "core/types.h"

namespace dilconv::cpu {

// Saved files hold these numbers.
enum class Distribution { normal, uniform };

// Output `position` of the SplitMix64 generator that starts at `key`.
constexpr std::uint64_t random_bits(std::uint64_t key, std::uint64_t position) {
  std::uint64_t bits = key + (position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

struct Noise {
  Distribution distribution;
  double offset, scale;  // of a standard normal draw, or of one from [0, 1)

  template <class Real>
  void fill(std::uint64_t key, std::uint64_t first, Real* values, Index count) const {
    for (Index i = 0; i < count; ++i) {
      const std::uint64_t bits = random_bits(key, first + i);
      float draw = static_cast<float>(bits >> 40) * 0x1p-24f;
      if (distribution == Distribution::normal) {  // by Box and Muller's method
        const float above_zero = static_cast<float>((bits & 0xffffffffff) + 1) * 0x1p-40f;
        draw =
            std::sqrt(-2 * std::log(above_zero)) * std::cos(2 * std::numbers::pi_v<float> * draw);
      }
      values[i] = static_cast<Real>(offset + scale * draw);
    }
  }
};

}  // namespace dilconv::cpu
