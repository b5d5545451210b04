// Sums, maxima and minima of rows or columns, and the layer norm. A NaN wins every comparison. Long
// sums are taken in stretches, which keeps their rounding small.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/simd/transpose.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr Index kFoldStretch = 128;

template <Folding F>
struct Fold {
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static constexpr float kStart = F == Folding::sum   ? 0
                                  : F == Folding::max ? -kInfinity
                                                      : kInfinity;

  DILCONV_INLINE static Floats of(Floats a, Floats b) {
    return apply<F == Folding::sum   ? Function::add
                 : F == Folding::max ? Function::maximum
                                     : Function::minimum>(a, b);
  }
  template <int Distance = kLanes<float> / 2>
  DILCONV_INLINE static float across(Floats value) {
    if constexpr (Distance == 0) {
      return value[0];
    } else {
      return across<Distance / 2>(of(value, shuffle<SwapLanes<Distance>>(value, value)));
    }
  }
  // `count` vectors that lie `step` apart.
  template <class... Lanes>
  DILCONV_INLINE static Floats along(const float* values, Index count, Index step, Lanes... lanes) {
    Floats total = splat(kStart);
    while (count > 0) {
      Floats even = splat(kStart), odd = even;
      Index left = std::min(count, kFoldStretch);
      for (count -= left; left >= 2; left -= 2, values += 2 * step) {
        even = of(even, load(values, lanes...));
        odd = of(odd, load(values + step, lanes...));
      }
      if (left > 0) even = of(even, load(values, lanes...));
      total = of(total, of(even, odd));
    }
    return total;
  }
  DILCONV_INLINE static float row(const float* values, Index width) {
    const Index whole = width / kLanes<float>;
    const int rest = width % kLanes<float>;
    const Floats last = load(values + whole * kLanes<float>, rest);
    return across(
        of(along(values, whole, kLanes<float>), first_lanes<float>(rest) ? last : splat(kStart)));
  }
};

template <Folding F>
void fold_rows(float* result, Rows values, Index rows, Index width) {
  // A stretch of rows at a time, so that the cache lines which neighbouring vectors share are read
  // once.
  for (Index first = 0; first < rows; first += 8 * kFoldStretch) {
    const float* const from = static_cast<const float*>(values.data) + first * values.step;
    for (Index c = 0; c < width; c += kLanes<float>) {
      const int lanes = std::min<Index>(kLanes<float>, width - c);
      const Floats part =
          Fold<F>::along(from + c, std::min(8 * kFoldStretch, rows - first), values.step, lanes);
      store(result + c, first == 0 ? part : Fold<F>::of(load(result + c, lanes), part), lanes);
    }
  }
}

template <Folding F>
void fold_columns(float* result, Rows values, Index rows, Index width) {
  for (Index r = 0; r < rows; ++r) {
    result[r] = Fold<F>::row(static_cast<const float*>(values.data) + r * values.step, width);
  }
}

template <class... Count>
DILCONV_INLINE void normalize_vector(const Normalizing& step, const float* x, float* result,
                                     Index at, float mean, float scale, Count... count) {
  Floats value = (load(x + at, count...) - mean) * scale;
  if (step.weight) value *= load(step.weight + at, count...);
  if (step.bias) value += load(step.bias + at, count...);
  store(result + at, value, count...);
}

// A few rows take each phase together, since one alone would wait for its sums.
inline void normalize(const Normalizing& arguments) {
  constexpr Index kTogether = 8;
  const Normalizing step = arguments;  // A copy cannot alias the values.
  const Index whole = step.width / kLanes<float> * kLanes<float>;
  const int rest = step.width - whole;
  for (Index first = 0; first < step.rows; first += kTogether) {
    const Index rows = std::min(kTogether, step.rows - first);
    const float* const x = static_cast<const float*>(step.x.data) + first * step.x.step;
    float means[kTogether], scales[kTogether];
    for (Index r = 0; r < rows; ++r) {
      means[r] = Fold<Folding::sum>::row(x + r * step.x.step, step.width) / step.width;
    }
    for (Index r = 0; r < rows; ++r) {
      const float* const row = x + r * step.x.step;
      const Floats last = first_lanes<float>(rest) ? load(row + whole, rest) - means[r] : Floats{};
      Floats offsets = last, squares = last * last;
      for (Index begin = 0; begin < whole; begin += kFoldStretch * kLanes<float>) {
        Floats part{};
        for (Index at = begin; at < std::min(whole, begin + kFoldStretch * kLanes<float>);
             at += kLanes<float>) {
          const Floats offset = load(row + at) - means[r];
          offsets += offset;
          part = multiply_add(offset, offset, part);
        }
        squares += part;
      }
      // What the first sum rounded away, which matters beside a large mean.
      const float missed = sum_lanes(offsets) / step.width;
      means[r] += missed;
      scales[r] = 1 / __builtin_sqrtf(std::abs(sum_lanes(squares) / step.width - missed * missed) +
                                      step.epsilon);
    }
    for (Index r = 0; r < rows; ++r) {
      const float* const row = x + r * step.x.step;
      float* const result = static_cast<float*>(step.result.data) + (first + r) * step.result.step;
      for (Index at = 0; at < whole; at += kLanes<float>)
        normalize_vector(step, row, result, at, means[r], scales[r]);
      if (rest) normalize_vector(step, row, result, whole, means[r], scales[r], rest);
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
