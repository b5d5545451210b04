// Functions of each element, over rows of any width. NaN passes through all of them.
#pragma once

#include "cpu/simd/math.h"
#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::DILCONV_TARGET::streaming {

using stream::Function;

template <Function F, class V>
V lane_by_lane(V a, V b) {
  for (int i = 0; i < kLanes<LaneOf<V>>; ++i) {
    if constexpr (F == Function::power) a[i] = std::pow(a[i], b[i]);
    if constexpr (F == Function::sqrt) a[i] = std::sqrt(a[i]);
    if constexpr (F == Function::exp) a[i] = std::exp(a[i]);
    if constexpr (F == Function::log) a[i] = std::log(a[i]);
    if constexpr (F == Function::log1p) a[i] = std::log1p(a[i]);
    if constexpr (F == Function::sin) a[i] = std::sin(a[i]);
    if constexpr (F == Function::cos) a[i] = std::cos(a[i]);
  }
  return a;
}

// Whether every lane is within `bound` of 0, and so none is NaN.
DILCONV_INLINE bool all_within(Floats x, float bound) {
  return sum_lanes((Ints)((Floats)((Words)x & 0x7fffffff) < bound)) == -kLanes<float>;
}

// Takes away the nearest multiple n of pi, or for a cosine of pi plus a quarter turn, and sums the
// sine's Taylor series on what is left.
template <Function F>
DILCONV_INLINE Floats sine(Floats x) {
  if (!all_within(x, 8192)) return lane_by_lane<F>(x, x);
  constexpr float kRounder = 0x1.8p23f, kPhase = F == Function::cos ? 0.5f : 0.0f;
  const Floats shifted = multiply_add(x, splat(0.318309886f), splat(kPhase)) + kRounder;
  const Floats n = shifted - kRounder - kPhase;
  // Pi in three parts, the first two short enough that their products with n are exact.
  Floats r = multiply_add(n, splat(-3.140625f), x);
  r = multiply_add(n, splat(-0x1.fb4p-11f), r);
  r = multiply_add(n, splat(-1.509957990978376e-7f), r);
  const Floats square = r * r;
  const Floats series = polynomial(square, 1 / 6227020800.0f, -1 / 39916800.0f, 1 / 362880.0f,
                                   -1 / 5040.0f, 1 / 120.0f, -1 / 6.0f);
  return (Floats)((Words)multiply_add(series, square * r, r) ^ (Words)shifted << 31);
}

// A minimax ratio of polynomials, good to 3.4 parts in 10^7, at a third of the cost of the route
// through exp. Past 9 the ratio is held, and the product with x runs into the limit of 1.
// Its chain of steps is long, so several vectors take each step together.
template <int Count>
DILCONV_INLINE void rational_tanh(Floats (&x)[Count]) {
  constexpr float kAbove[] = {1.33842866e-8f, 2.063582e-5f, 0.0034974576f, 0.133826867f, 1};
  constexpr float kBelow[] = {7.79024731e-7f, 3.28851718e-4f, 0.0258843601f, 0.467160076f, 1};
  // Bounds that the compiler cannot see through become minimums and maximums, not blends.
  const Floats limit = in_register(splat(81.36f));
  const Floats low = in_register(splat(-1.0f)), high = in_register(splat(1.0f));
  Floats z[Count], above[Count], below[Count];
  DILCONV_UNROLL
  for (int i = 0; i < Count; ++i) {
    z[i] = x[i] * x[i];
    z[i] = z[i] < limit ? z[i] : limit;
    above[i] = splat(kAbove[0]);
    below[i] = splat(kBelow[0]);
  }
  DILCONV_UNROLL
  for (int power = 1; power < 5; ++power) {
    DILCONV_UNROLL
    for (int i = 0; i < Count; ++i) {
      above[i] = in_register(multiply_add(above[i], z[i], splat(kAbove[power])));
      below[i] = in_register(multiply_add(below[i], z[i], splat(kBelow[power])));
    }
  }
  DILCONV_UNROLL
  for (int i = 0; i < Count; ++i) x[i] = in_register(x[i] * above[i] / below[i]);
  DILCONV_UNROLL
  for (int i = 0; i < Count; ++i) {
    x[i] = low > x[i] ? low : x[i];
    x[i] = high < x[i] ? high : x[i];
  }
}

template <Function F, class V>
DILCONV_INLINE V apply(V a, V b) {
  using enum Function;
  constexpr bool kSingle = std::is_same_v<V, Floats>;
  if constexpr (F == add) {
    return a + b;
  } else if constexpr (F == subtract) {
    return a - b;
  } else if constexpr (F == subtract_from) {
    return b - a;
  } else if constexpr (F == multiply) {
    return a * b;
  } else if constexpr (F == divide) {
    return a / b;
  } else if constexpr (F == divide_into) {
    return b / a;
  } else if constexpr (F == maximum) {
    return b == b ? (b > a ? b : a) : b;
  } else if constexpr (F == minimum) {
    return b == b ? (b < a ? b : a) : b;
  } else if constexpr (F == leaky_relu) {
    return a < 0 ? a * b : a;
  } else if constexpr (F == elu) {
    return a < 0 ? DILCONV_TARGET::expm1(a) * b : a;
  } else if constexpr (F == keep) {
    return b != 0 ? a : V{};
  } else if constexpr (F == abs) {
    return a <= 0 ? 0 - a : a;
  } else if constexpr (F == square) {
    return a * a;
  } else if constexpr (F == exp && kSingle) {
    return DILCONV_TARGET::exp(a);
  } else if constexpr ((F == sin || F == cos) && kSingle) {
    return sine<F>(a);
  } else if constexpr (F == tanh && kSingle) {
    Floats one[] = {a};
    rational_tanh(one);
    return one[0];
  } else if constexpr (F == tanh) {
    const V grown = DILCONV_TARGET::expm1(2 * clamp(a, -20, 20));
    return grown / (grown + 2);
  } else if constexpr (F == sigmoid) {
    return 1 / (1 + DILCONV_TARGET::exp(-a));
  } else if constexpr (F == silu) {
    return a / (1 + DILCONV_TARGET::exp(-a));
  } else if constexpr (F == gelu) {
    return a * normal_cdf(a);
  } else if constexpr (F == hardswish) {
    return a * clamp(a + 3, 0, 6) / 6;
  } else {
    return lane_by_lane<F>(a, b);
  }
}

template <class Real, Function F>
void map(const stream::Map& arguments) {
  const auto [a_rows, b_rows, result_rows, rows, width] = arguments;
  const Real *a = static_cast<Real*>(a_rows.data), *b = static_cast<Real*>(b_rows.data);
  Real* result = static_cast<Real*>(result_rows.data);
  const Index whole = width / kLanes<Real> * kLanes<Real>;
  const int rest = width - whole;
  for (Index r = 0; r < rows; ++r, a += a_rows.step, b += b_rows.step, result += result_rows.step) {
    Index c = 0;
    if constexpr (F == Function::tanh && std::is_same_v<Real, float>) {
      constexpr int kTogether = 3;
      for (; c + kTogether * kLanes<Real> <= whole; c += kTogether * kLanes<Real>) {
        Floats x[kTogether];
        DILCONV_UNROLL
        for (int i = 0; i < kTogether; ++i) x[i] = load(a + c + i * kLanes<Real>);
        rational_tanh(x);
        DILCONV_UNROLL
        for (int i = 0; i < kTogether; ++i) store(result + c + i * kLanes<Real>, x[i]);
      }
    }
    for (; c < whole; c += kLanes<Real>) {
      store(result + c, apply<F>(load(a + c), load(b + c)));
    }
    if (rest) store(result + whole, apply<F>(load(a + whole, rest), load(b + whole, rest)), rest);
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::streaming
