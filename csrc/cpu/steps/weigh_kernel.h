// Weighted sums of runs of adjacent values, for resizing.
#pragma once

#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

// Taps is 0 where their number is known only at run time.
template <int Taps, class... Count>
DILCONV_INLINE void weigh_vector(const float* source, float* target, const Tap* taps, Index count,
                                 Count... lanes) {
  Floats sum = load(source + taps[0].offset, lanes...) * taps[0].weight;
  for (Index t = 1; t < (Taps ? Taps : count); ++t) {
    sum = multiply_add(load(source + taps[t].offset, lanes...), splat(taps[t].weight), sum);
  }
  store(target, sum, lanes...);
}

template <int Taps>
DILCONV_INLINE void weigh_run(const float* source, float* target, const Tap* given, Index count,
                              Index width) {
  Tap own[Taps ? Taps : 1];  // A copy cannot alias the values.
  std::copy_n(given, Taps, own);
  const Tap* const taps = Taps ? own : given;
  Index at = 0;
  for (; at + kLanes<float> <= width; at += kLanes<float>)
    weigh_vector<Taps>(source + at, target + at, taps, count);
  if (at < width)
    weigh_vector<Taps>(source + at, target + at, taps, count, static_cast<int>(width - at));
}

inline void weigh(const Weighing& arguments) {
  const auto [source, target, all_taps, starts, results, step, width] = arguments;
  for (Index i = 0; i < results; ++i) {
    const Tap* const taps = all_taps + starts[i];
    const Index count = starts[i + 1] - starts[i];
    if (count == 0) {
      for (Index at = 0; at < width; ++at) target[i * step + at] = 0;
    } else if (width == 1) {
      float sum = source[taps[0].offset] * taps[0].weight;
      for (Index t = 1; t < count; ++t) sum += source[taps[t].offset] * taps[t].weight;
      target[i * step] = sum;
    } else if (count == 1) {
      weigh_run<1>(source, target + i * step, taps, count, width);
    } else if (count == 2) {
      weigh_run<2>(source, target + i * step, taps, count, width);
    } else if (count == 4) {
      weigh_run<4>(source, target + i * step, taps, count, width);
    } else {
      weigh_run<0>(source, target + i * step, taps, count, width);
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
