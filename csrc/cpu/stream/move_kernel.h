// The kernels that rearrange frames, convert them, count them or sum them up.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::DILCONV_TARGET::streaming {

template <class Real>
void gather(const Rows* taps, std::span<const stream::Move> moves, Rows result, Index rows) {
  for (const auto [tap, first, place, count, apart] : moves) {
    const Index step = taps[tap].step;
    const Real* from = static_cast<const Real*>(taps[tap].data) + first;
    Real* to = static_cast<Real*>(result.data) + place;
    if (count < kLanes<Real> || apart < 0 || apart > 1) {
      for (Index c = 0; c < count; ++c) {
        for (Index r = 0; r < rows; ++r) to[r * result.step + c] = from[r * step + c * apart];
      }
      continue;
    }
    for (Index r = 0; r < rows; ++r, from += step, to += result.step) {
      for (Index c = 0; c < count; c += kLanes<Real>) {
        const Index at = std::min(c, count - kLanes<Real>);  // the last vector overlaps
        store(to + at, apart ? load(from + at) : splat(*from));
      }
    }
  }
}

// Sums in double, as torch does, so that they hold up over hours.
template <class Real>
void accumulate(Rows terms, double* sums, Rows result, Index rows, Index width) {
  for (Index r = 0; r < rows; ++r) {
    const Real* from = static_cast<const Real*>(terms.data) + r * terms.step;
    Real* to = static_cast<Real*>(result.data) + r * result.step;
    for (Index c = 0; c < width; ++c) to[c] = static_cast<Real>(sums[c] += from[c]);
  }
}

template <class Real>
void ramp(double start, double slope, Index first, void* result, Index rows) {
  for (Index r = 0; r < rows; ++r) {
    static_cast<Real*>(result)[r] = static_cast<Real>(start + slope * (first + r));
  }
}

template <class Real>
void extreme(stream::Extreme kind, Rows values, Index count, Rows result, Index rows, Index width) {
  using enum stream::Extreme;
  const Real sign = kind == max || kind == argmax ? 1 : -1;
  for (Index r = 0; r < rows; ++r) {
    const Real* from = static_cast<const Real*>(values.data) + r * values.step;
    Real* const to = static_cast<Real*>(result.data) + r * result.step;
    for (Index c = 0; c < width; ++c, from += count) {
      Index best = 0;
      Real most = sign * from[0];
      for (Index i = 1; i < count && most == most; ++i) {  // the first NaN wins
        if (!(sign * from[i] <= most)) best = i, most = sign * from[i];
      }
      to[c] = kind >= argmax ? static_cast<Real>(best) : from[best];
    }
  }
}

template <class Real>
bool are_exact(const void* values, Index count) {
  constexpr Real kLimit = Index{1} << std::numeric_limits<Real>::digits;
  bool all = true;
  for (Index i = 0; i < count; ++i) all &= std::abs(static_cast<const Real*>(values)[i]) < kLimit;
  return all;
}

// A bool, which a caller's memory may spell with any byte.
enum class Truth : std::uint8_t {};

template <class Real, class Stored>
DILCONV_INLINE Real read_one(const Stored* at) {
  if constexpr (std::is_same_v<Stored, Truth>) {
    return *at != Truth{};
  } else if constexpr (std::is_arithmetic_v<Stored>) {
    return static_cast<Real>(*at);
  } else {
    return load(at, 1)[0];
  }
}

template <class Real, class Stored>
DILCONV_INLINE void write_one(Stored* at, Real value) {
  if constexpr (std::is_same_v<Stored, Truth>) {
    *at = static_cast<Truth>(value != 0);
  } else if constexpr (std::is_integral_v<Stored>) {
    *at = static_cast<Stored>(std::abs(value) < 0x1p63 ? static_cast<Index>(value) : 0);
  } else if constexpr (std::is_floating_point_v<Stored>) {
    *at = static_cast<Stored>(value);
  } else {
    store(at, splat(static_cast<float>(value)), 1);
  }
}

template <class Real, class Stored, bool Inward>
void transfer(const stream::Strided& tensor, Rows frames, Index rows, Index width) {
  constexpr Index kBand = 16;  // frames whose cache lines stay near while the cells are walked
  const Index step = tensor.step;
  for (Index first = 0; first < rows; first += kBand) {
    const Index count = std::min(kBand, rows - first);
    for (Index c = 0; c < width; ++c) {
      Stored* outside = static_cast<Stored*>(tensor.data) + tensor.cells[c] + first * step;
      Real* inside = static_cast<Real*>(frames.data) + c + first * frames.step;
      for (Index r = 0; r < count; ++r, outside += step, inside += frames.step) {
        if constexpr (Inward) *inside = read_one<Real>(outside);
        if constexpr (!Inward) write_one(outside, *inside);
      }
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::streaming
