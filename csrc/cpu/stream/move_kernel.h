// The kernels that rearrange frames, count them or sum them up.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::DILCONV_TARGET::streaming {

using stream::Rows;

template <class Real>
void gather(const Rows* taps, std::span<const stream::Move> moves, Rows result, Index rows) {
  for (const auto [tap, first, place, count, repeat] : moves) {
    const Index step = taps[tap].step;
    const Real* from = static_cast<const Real*>(taps[tap].data) + first;
    Real* to = static_cast<Real*>(result.data) + place;
    if (count < kLanes<Real>) {
      for (Index c = 0; c < count; ++c) {
        for (Index r = 0; r < rows; ++r) to[r * result.step + c] = from[r * step + c * !repeat];
      }
      continue;
    }
    for (Index r = 0; r < rows; ++r, from += step, to += result.step) {
      for (Index c = 0; c < count; c += kLanes<Real>) {
        const Index at = std::min(c, count - kLanes<Real>);  // the last vector overlaps
        store(to + at, repeat ? splat(*from) : load(from + at));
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

template <class Real, bool Inward>
void transfer(const stream::Strided& tensor, Rows frames, Index rows, Index width) {
  constexpr Index kBand = 16;  // frames whose cache lines stay near while the cells are walked
  const Index step = tensor.step;
  for (Index first = 0; first < rows; first += kBand) {
    const Index count = std::min(kBand, rows - first);
    for (Index c = 0; c < width; ++c) {
      Real* outside = static_cast<Real*>(tensor.data) + tensor.cells[c] + first * step;
      Real* inside = static_cast<Real*>(frames.data) + c + first * frames.step;
      for (Index r = 0; r < count; ++r, outside += step, inside += frames.step) {
        *(Inward ? inside : outside) = *(Inward ? outside : inside);
      }
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::streaming
