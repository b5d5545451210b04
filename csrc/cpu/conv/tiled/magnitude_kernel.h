// The largest magnitudes among staged values, for tiled/outliers.h. All of it is integer arithmetic
// on the values' bits, so a NaN counts as the largest.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/transpose.h"

namespace dilconv::cpu::DILCONV_TARGET {

DILCONV_INLINE Ints magnitudes(Floats values) { return (Ints)values & 0x7fffffff; }
DILCONV_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }
DILCONV_INLINE Ints smaller(Ints a, Ints b) { return a < b ? a : b; }

template <int Distance = kLanes<float> / 2, class Pick>
DILCONV_INLINE std::int32_t pick_lane(Ints value, Pick pick) {
  if constexpr (Distance == 0) {
    return value[0];
  } else {
    return pick_lane<Distance / 2>(pick(value, shuffle<SwapLanes<Distance>>(value, value)), pick);
  }
}

// The even or odd lanes of each 128-bit group of two vectors, which is one cheap shuffle.
template <int Odd>
struct UnzipWithinGroups {
  static constexpr int source(int lane) {
    return lane % 4 / 2 * kLanes<float> + lane / 4 * 4 + lane % 2 * 2 + Odd;
  }
};

// Each round halves the lanes that a cell takes, until there is one for each of kLanes cells.
template <int Cells, class Measure>
DILCONV_INLINE Ints fold_cells(const float*& cell, Index pitch, const Measure& measure) {
  if constexpr (Cells == 1) {
    return measure(std::exchange(cell, cell + pitch));
  } else {
    const auto a = (Floats)fold_cells<Cells / 2>(cell, pitch, measure);
    const auto b = (Floats)fold_cells<Cells / 2>(cell, pitch, measure);
    using Even = std::conditional_t<Cells <= 4, UnzipWithinGroups<0>, Unzip<4, 0>>;
    using Odd = std::conditional_t<Cells <= 4, UnzipWithinGroups<1>, Unzip<4, 1>>;
    return larger((Ints)shuffle<Even>(a, b), (Ints)shuffle<Odd>(a, b));
  }
}

// Vectors is 0 where their number is known only at run time.
template <int Vectors>
struct CellMeasure {
  Index vectors;

  DILCONV_INLINE Ints operator()(const float* cell) const {
    Ints largest = magnitudes(load(cell));
    for (Index v = 1; v < (Vectors ? Vectors : vectors); ++v) {
      largest = larger(largest, magnitudes(load(cell + v * kLanes<float>)));
    }
    return largest;
  }
};

template <int Vectors>
void measure_cells_of(tiled::Magnitude* target, const float* cells, Index count, Index pitch,
                      Index vectors, bool merges) {
  for (Index i = 0; i < count; i += kLanes<float>) {
    const Ints found = fold_cells<kLanes<float>>(cells, pitch, CellMeasure<Vectors>{vectors});
    store_raw(target + i, merges ? larger(found, load_raw<Ints>(target + i)) : found);
  }
}

inline void measure_cells(tiled::Magnitude* target, const float* cells, Index count, Index pitch,
                          Index vectors, bool merges) {
  (vectors == 1   ? measure_cells_of<1>
   : vectors == 2 ? measure_cells_of<2>
   : vectors == 4 ? measure_cells_of<4>
                  : measure_cells_of<0>)(target, cells, count, pitch, vectors, merges);
}

// Rows is 0 where their number is known only at run time.
template <int Rows>
void measure_columns_of(tiled::Magnitude* target, const void* source, Index rows, Index pitch,
                        Index count) {
  const auto* column = static_cast<const float*>(source);
  if (Rows) rows = Rows;
  for (Index i = 0; i < count; i += kLanes<float>, column += kLanes<float>) {
    Ints even = magnitudes(load(column)), odd = magnitudes(load(column + (rows - 1) * pitch));
    for (Index r = 1; r + 1 < rows; r += 2) {
      even = larger(even, magnitudes(load(column + r * pitch)));
      if (Rows != 3) odd = larger(odd, magnitudes(load(column + (r + 1) * pitch)));
    }
    store_raw(target + i, larger(even, odd));
  }
}

inline void measure_columns(tiled::Magnitude* target, const void* source, Index rows, Index pitch,
                            Index count) {
  (rows == 1   ? measure_columns_of<1>
   : rows == 2 ? measure_columns_of<2>
   : rows == 3 ? measure_columns_of<3>
               : measure_columns_of<0>)(target, source, rows, pitch, count);
}

struct Larger {
  DILCONV_INLINE Ints operator()(Ints a, Ints b) const { return larger(a, b); }
};
struct Smaller {
  DILCONV_INLINE Ints operator()(Ints a, Ints b) const { return smaller(a, b); }
};

// Reads up to the end of each row's last vector.
inline tiled::Extremes extremes(const tiled::Magnitude* values, Index rows, Index pitch,
                                Index count) {
  const Index whole = (count - 1) / kLanes<float> * kLanes<float>;
  const Ints counted = first_lanes<float>(static_cast<int>(count - whole));
  Ints least = splat(std::numeric_limits<std::int32_t>::max()), most{};
  for (; rows > 0; --rows, values += pitch) {
    for (Index i = 0; i < whole; i += kLanes<float>) {
      const auto next = load_raw<Ints>(values + i);
      least = smaller(least, next), most = larger(most, next);
    }
    const auto last = load_raw<Ints>(values + whole);
    least = smaller(least, counted ? last : least), most = larger(most, last & counted);
  }
  return {pick_lane(least, Smaller{}), pick_lane(most, Larger{})};
}

}  // namespace dilconv::cpu::DILCONV_TARGET
