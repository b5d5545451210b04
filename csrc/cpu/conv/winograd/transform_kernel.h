// The one-axis transforms of winograd/points.h, with vectors along channels.
//
// A line's values are all loaded before any is stored, so a transform may run in place. Points +a
// and -a share their even and odd sums, and terms with a zero coefficient are never formed, which
// keeps F(2,2) and F(2,3) exactly causal.
#pragma once

#include "cpu/conv/product/product_kernel.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/step_on.h"

namespace dilconv::cpu::DILCONV_TARGET {

// The sum of coefficients[j] * values[j] over every Stride-th j from First, highest first.
template <winograd::Polynomial Coefficients, int First, int Stride, int Length, int J = Length - 1,
          class... Sum>
DILCONV_INLINE Floats combine(const Floats (&values)[Length], Sum... sum) {
  if constexpr (J < First) {
    return Floats{sum...};
  } else if constexpr (Coefficients[J] == 0 || (J - First) % Stride != 0) {
    return combine<Coefficients, First, Stride, Length, J - 1>(values, sum...);
  } else {
    constexpr float kFactor = Coefficients[J];
    Floats next = values[J] * kFactor;
    if constexpr (sizeof...(sum) > 0) {
      next = kFactor == 1 || kFactor == -1 ? (next + ... + sum)
                                           : multiply_add(values[J], splat(kFactor), sum...);
    }
    return combine<Coefficients, First, Stride, Length, J - 1>(values, next);
  }
}

// Row p of the matrix that takes a line into the Winograd domain.
constexpr winograd::Polynomial transform_row(tiled::Transform kind, int count, int length, int p) {
  const winograd::Points points = winograd::points(count);
  if (kind == tiled::kFromInput) return points.product_without(p, p);
  winograd::Polynomial row = points.powers(p, length);
  const bool scaled = kind == tiled::kFromWeight || kind == tiled::kToWeight;
  for (double& coefficient : row) coefficient *= scaled ? points.scale(p) : 1;
  return row;
}

// The row of -a is that of +a with one parity of its entries negated. Whether that is the even one.
constexpr bool negates_even(tiled::Transform kind, int count, int length) {
  const int j = kind == tiled::kFromInput ? count - 2 : 0;
  const bool same =
      transform_row(kind, count, length, 0)[j] == transform_row(kind, count, length, 1)[j];
  return same != (j % 2 == 0);
}

template <tiled::Transform Kind, int Count, int P, int Length>
DILCONV_INLINE void enter_point(const Floats (&line)[Length], Floats (&result)[Count]) {
  constexpr winograd::Polynomial kRow = transform_row(Kind, Count, Length, P);
  if constexpr (P >= 2 * winograd::points(Count).pair_count()) {
    result[P] = combine<kRow, 0, 1>(line);
  } else if constexpr (P % 2 == 0) {
    const Floats even = combine<kRow, 0, 2>(line), odd = combine<kRow, 1, 2>(line);
    constexpr bool kNegatesEven = negates_even(Kind, Count, Length);
    result[P] = even + odd;
    result[P + 1] = kNegatesEven ? odd - even : even - odd;
  }
}

// Column j, over a line in which each pair has been replaced by its sum and its difference.
constexpr winograd::Polynomial folded_column(tiled::Transform kind, int count, int length, int j) {
  winograd::Polynomial column{};
  for (int p = 0; p < count; ++p) column[p] = transform_row(kind, count, length, p)[j];
  for (int p = 0; p < 2 * winograd::points(count).pair_count(); p += 2) {
    const double plus = column[p], minus = column[p + 1];
    column[p] = (plus + minus) / 2;
    column[p + 1] = (plus - minus) / 2;
  }
  return column;
}

template <tiled::Transform Kind, int Count, int Length, int... Result>
DILCONV_INLINE bool transform_lines(const tiled::LineTransform& lines,
                                    std::integer_sequence<int, Result...>) {
  constexpr bool kLeaves = Kind >= tiled::kToWeight;
  constexpr int kSources = kLeaves ? Count : Length, kResults = sizeof...(Result);
  [[maybe_unused]] constexpr int kPaired = 2 * winograd::points(Count).pair_count();
  constexpr Index kVectorsInLine = 64 / kVectorBytes;
  const Index source_step = lines.source_step, target_step = lines.target_step;
  const Index vectors = lines.vectors, ahead = lines.ahead;
  constexpr bool kToPanels = Kind == tiled::kFromWeight || Kind == tiled::kFromOutput;
  const Index panel_skip = kToPanels && lines.target_panel != 0
                               ? lines.target_panel - kProductVectors * kLanes<float>
                               : 0;
  // From the end of one line's vectors to the next line.
  const Index source_skip = lines.source_strides[1] - vectors * kLanes<float>;
  const Index target_skip =
      lines.target_strides[1] - vectors * kLanes<float> - vectors / kProductVectors * panel_skip;
  Floats probe{};
  for (Index i = 0; i < lines.lines[0]; ++i) {
    const float* source = lines.source + i * lines.source_strides[0];
    float* target = lines.target + i * lines.target_strides[0];
    for (Index j = lines.lines[1]; j > 0; --j, source += source_skip, target += target_skip) {
      Index v = vectors - 1;
      do {
        Floats line[kSources], result[kResults];
        const float* from = source;
        DILCONV_UNROLL
        for (int s = 0; s < kSources; ++s) line[s] = in_register(load(step_on(from, source_step)));
        if (ahead != 0 && (v & (kVectorsInLine - 1)) == 0) {
          const float* next = (kLeaves ? source : target) + ahead;
          DILCONV_UNROLL
          for (int p = 0; p < Count; ++p) {
            __builtin_prefetch(step_on(next, kLeaves ? source_step : target_step));
          }
        }
        if constexpr (kLeaves) {
          DILCONV_UNROLL
          for (int p = 0; p < kPaired; p += 2) {
            const Floats plus = line[p], minus = line[p + 1];
            line[p] = plus + minus;
            line[p + 1] = plus - minus;
          }
          ((result[Result] = combine<folded_column(Kind, Count, Length, Result), 0, 1>(line)), ...);
          probe = multiply_add((result[Result] + ...), Floats{}, probe);
        } else {
          (enter_point<Kind, Count, Result>(line, result), ...);
        }
        float* to = target;
        (store(step_on(to, target_step), result[Result]), ...);
        source += kLanes<float>, target += kLanes<float>;
        if (kToPanels && ((vectors - v) & (kProductVectors - 1)) == 0) target += panel_skip;
      } while (--v >= 0);
    }
  }
  return !kLeaves || sum_lanes(probe) == 0;
}

template <tiled::Transform Kind, int Count, int Length>
bool transform(const tiled::LineTransform& lines) {
  constexpr int kResults = Kind >= tiled::kToWeight ? Length : Count;
  return transform_lines<Kind, Count, Length>(lines, std::make_integer_sequence<int, kResults>{});
}

// The way out of the domain for int8, whose weights were doubled to keep them whole.
template <int Count>
bool halving_transform(const tiled::LineTransform& arguments) {
  const tiled::LineTransform lines = arguments;  // A copy cannot alias the values.
  for (Index i = 0; i < lines.lines[0]; ++i) {
    for (Index j = 0; j < lines.lines[1]; ++j) {
      const float* source =
          lines.source + i * lines.source_strides[0] + j * lines.source_strides[1];
      float* target = lines.target + i * lines.target_strides[0] + j * lines.target_strides[1];
      for (Index v = lines.vectors; v > 0; --v, source += kLanes<float>, target += kLanes<float>) {
        Words line[Count];
        DILCONV_UNROLL
        for (int p = 0; p < Count; ++p) line[p] = load_raw<Words>(source + p * lines.source_step);
        // The points are 1, then -1 if there are four, 0 and infinity.
        const Words minus = Count == 4 ? line[1] : Words{};
        store_raw(target, (Ints)(line[0] + minus + line[Count - 2]) >> 1);
        store_raw(target + lines.target_step, (Ints)(line[0] - minus + line[Count - 1]) >> 1);
      }
    }
  }
  return true;
}

template <int Count = tiled::kFewestPoints, int Length = 2>
void add_transforms(tiled::TileKernels& table) {
  using namespace tiled;
  if constexpr (Length == Count) {
    table.winograd[kFromInput][Count][Length] = transform<kFromInput, Count, Length>;
    if constexpr (Count < kMostPoints) add_transforms<Count + 1>(table);
  } else {
    table.winograd[kFromWeight][Count][Length] = transform<kFromWeight, Count, Length>;
    table.winograd[kFromOutput][Count][Length] = transform<kFromOutput, Count, Length>;
    table.winograd[kToWeight][Count][Length] = transform<kToWeight, Count, Length>;
    table.winograd[kToOutput][Count][Length] = transform<kToOutput, Count, Length>;
    add_transforms<Count, Length + 1>(table);
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
