#include "cpu/conv/fft/twiddles.h"

#include <array>
#include <cmath>
#include <numbers>

namespace dilconv::cpu::fft {

const Twiddle* twiddles() {
  constexpr int kEntries = tiled::kLongestFft / 2;
  static const std::array<Twiddle, kEntries> tree = [] {
    std::array<Twiddle, kEntries> made{};
    std::vector<double> angles(kEntries);
    for (int n = 1; n < kEntries; ++n) {
      angles[n] = n == 1 ? std::numbers::pi / 4 : (angles[n / 2] + n % 2 * std::numbers::pi) / 2;
      made[n] = {static_cast<float>(std::cos(angles[n])), static_cast<float>(std::sin(angles[n]))};
    }
    return made;
  }();
  return tree.data();
}

}  // namespace dilconv::cpu::fft
