// WindowAxis and Tally as kernels use them: in indices of type I, which is int wherever that fits,
// and with every division prepared on the host.
#pragma once

#include "core/window_problem.h"
#include "cuda/divisor.cuh"

namespace dilconv::cuda::window {

// Leaves room to round counts up to whole blocks.
constexpr double kMostElements = 0x1p31 - 0x1p20;
// Leaves room for sums of positions.
constexpr double kMostReach = 0x1p28;

inline bool fits_int(const WindowAxis& a) {
  const double reach = 1.0 * a.input * a.base + 1.0 * a.output * a.stride +
                       1.0 * a.taps * a.dilation + std::abs(a.pad);
  // A plain axis is only ever counted along.
  return a.is_identity() || (reach < kMostReach && a.base < 1 << 15);
}

inline bool fits_int(const WindowProblem& p) {
  double elements = 1;
  for (std::size_t a = 0; a < p.axes.size(); ++a) {
    const auto size = static_cast<double>(std::max(p.axes[a].input, p.axes[a].output));
    elements *= size;
    if (!fits_int(p.axes[a])) return false;
    if (p.divide == Divide::nothing) continue;
    const Tally& t = p.tallies[a];
    const double reach = std::abs(t.origin) + size * t.stride + 1.0 * t.taps * t.dilation + t.limit;
    if (reach >= kMostReach) return false;
  }
  return elements < kMostElements;
}

// The positions first, first + step, and so on. Without a `count`, `first` means nothing.
template <class I>
struct Progression {
  I first, count;
};

// Those of a progression's positions that lie in [0, limit).
template <class I>
DILCONV_DEVICE Progression<I> clip(Progression<I> all, const Radix<I>& step, I limit) {
  const I before = step.quotient(std::max<I>(step.value() - 1 - all.first, 0));
  const I end = step.quotient(std::max<I>(step.value() - 1 - all.first + limit, 0));
  return {all.first + before * step.value(), std::max<I>(std::min(end, all.count) - before, 0)};
}

template <class I>
class Reader {
 public:
  I input = 1;
  Radix<I> output, step;

  Reader() = default;
  explicit Reader(const WindowAxis& given) {
    const WindowAxis a = given.is_identity() ? WindowAxis{given.input, given.output} : given;
    input = static_cast<I>(a.input);
    output = Radix<I>(a.output);
    step = Radix<I>(a.step);
    taps_ = static_cast<I>(a.taps);
    stride_ = static_cast<I>(a.stride);
    dilation_ = static_cast<I>(a.dilation);
    pad_ = static_cast<I>(a.pad);
    lead_ = static_cast<I>(ceil_div(std::max<Index>(a.pad, 0), a.base));
    turn_ = static_cast<I>((a.period - a.step_inverse % a.period) % a.period);
    base_ = Radix<I>(a.base);
    period_ = Radix<I>(a.period);
    common_ = Radix<I>(a.base / a.period);
  }

  // WindowAxis::reads. Without kSpaced, the axis must have no base dilation.
  template <bool kSpaced = true>
  DILCONV_DEVICE Progression<I> reads(I o) const {
    Progression<I> all{o * stride_ - pad_, taps_};
    if (kSpaced && base_.value() > 1) {
      // Counted from `lead_` inputs before the first, so that no dividend is negative.
      const I position = all.first + lead_ * base_.value();
      I phase = base_.remainder(position);
      const bool meets_inputs = common_.peel(phase) == 0;
      const I tap = std::min(period_.remainder(phase * turn_), taps_);
      all.first = base_.quotient(position + tap * dilation_) - lead_;
      all.count = meets_inputs ? period_.quotient(taps_ - tap + period_.value() - 1) : 0;
    }
    return clip(all, step, input);
  }

 private:
  I taps_ = 1, stride_ = 1, dilation_ = 1, pad_ = 0, lead_ = 0;
  I turn_ = 0;  // the first tap that meets an input, for each unit of phase; modulo the period
  Radix<I> base_, period_, common_;
};

// Tally::at.
template <class I>
class Counter {
 public:
  Counter() = default;
  explicit Counter(const Tally& t)
      : origin_(static_cast<I>(t.origin)),
        stride_(static_cast<I>(t.stride)),
        taps_(static_cast<I>(t.taps)),
        limit_(static_cast<I>(t.limit)),
        dilation_(t.dilation) {}

  DILCONV_DEVICE I at(I i) const {
    return std::max<I>(clip<I>({origin_ + i * stride_, taps_}, dilation_, limit_).count, 1);
  }

 private:
  I origin_ = 0, stride_ = 0, taps_ = 1, limit_ = 1;
  Radix<I> dilation_;
};

// Whether every one of `size` cells counts all its taps.
inline bool is_constant(const Tally& tally, Index size) {
  return tally.at(0) == tally.taps && tally.at(size - 1) == tally.taps;
}

}  // namespace dilconv::cuda::window
