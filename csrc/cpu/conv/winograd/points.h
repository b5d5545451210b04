// The interpolation points of the Winograd transforms, and the coefficients that follow from them.
//
// F(m, r) takes m + r - 1 points, in this order: pairs +a and -a, then 0 if the count is even,
// then infinity. F(2,2) takes 1, 0 and infinity, with which each output reads only its own window,
// as it does in F(2,3). With M(x) the product of (x - p) over the finite points,
//   outputs = E_m^T [ (scale * E_r weights) * (B inputs) ],
// where E_n evaluates a polynomial of n coefficients at each point, row p of B holds the
// coefficients of M(x) / (x - p), or of M(x) at infinity, and scale is 1 / M'(p).
#pragma once

#include <array>

#include "cpu/conv/tiled/tile_kernels.h"

namespace dilconv::cpu::winograd {

using tiled::kFewestPoints, tiled::kMostPoints;
using Polynomial = std::array<double, kMostPoints>;

struct Points {
  int count;
  // The multiples of 1/8 that amplify rounding least. They keep every coefficient exact in float.
  std::array<double, 3> pairs;

  constexpr int pair_count() const { return count == 3 ? 0 : (count - 1) / 2; }
  constexpr double at(int p) const {
    if (count == 3) return p == 0;
    return p >= 2 * pair_count() ? 0 : p % 2 ? -pairs[p / 2] : pairs[p / 2];
  }

  // M(x) without the factors of points `first` to `last`.
  constexpr Polynomial product_without(int first, int last) const {
    Polynomial product{1};
    for (int p = 0; p < count - 1; ++p) {
      if (first <= p && p <= last) continue;
      for (int j = kMostPoints - 1; j >= 0; --j) {
        product[j] = (j ? product[j - 1] : 0) - at(p) * product[j];
      }
    }
    return product;
  }

  constexpr double scale(int p) const {
    double slope = 1;
    for (int q = 0; q < count - 1; ++q) slope *= p == q || p == count - 1 ? 1 : at(p) - at(q);
    return 1 / slope;
  }

  // Row p of E_length.
  constexpr Polynomial powers(int p, int length) const {
    Polynomial row{};
    double power = 1;
    for (int j = 0; j < length; ++j, power *= at(p)) {
      row[j] = p == count - 1 ? j == length - 1 : power;
    }
    return row;
  }
};

constexpr Points points(int count) {
  constexpr std::array<double, 3> kPairs[] = {
      {}, {1}, {0.375, 1.25}, {0.625, 1.5}, {0.25, 0.875, 1.75}, {0.5, 1, 2}};
  return {count, kPairs[count - kFewestPoints]};
}

}  // namespace dilconv::cpu::winograd
