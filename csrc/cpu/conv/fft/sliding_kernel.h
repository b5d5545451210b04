// Short convolutions in which each lane is a channel of its own: the depthwise FFT's products.
//
// All operands are runs of adjacent vectors. A register tile is up to kSlidingOutputs neighbouring
// results, which meet the same vector of `a`.
#pragma once

#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <int Outputs>
void sliding_tile(const tiled::SlidingProduct& arguments, Index first) {
  constexpr Index kCount = kLanes<float>;
  const tiled::SlidingProduct product = arguments;  // A copy cannot alias the values.
  const Index begin = std::max<Index>(product.live.begin - first - (Outputs - 1), 0);
  const Index end = std::min(product.live.end - first, product.depth);
  for (Index r = 0; r < product.repeats; ++r) {
    const float* const a = product.a + r * product.a_repeat;
    const float* const b = product.b + r * product.b_repeat + first * kCount;
    float* const c = product.c + r * product.c_repeat + first * kCount;
    Floats sums[Outputs] = {};
    for (Index k = begin; k < end; ++k) {
      const Floats factor = load(a + k * kCount);
      DILCONV_UNROLL
      for (int i = 0; i < Outputs; ++i) {
        sums[i] = multiply_add(factor, load(b + (k + i) * kCount), sums[i]);
      }
    }
    DILCONV_UNROLL
    for (int i = 0; i < Outputs; ++i) {
      store(c + i * kCount, product.accumulate ? sums[i] + load(c + i * kCount) : sums[i]);
    }
  }
}

template <int... Fewer>
DILCONV_INLINE void sliding_tiles(const tiled::SlidingProduct& product,
                                  std::integer_sequence<int, Fewer...>) {
  static constexpr std::array kTiles = {sliding_tile<Fewer + 1>...};
  for (Index first = 0; first < product.count; first += tiled::kSlidingOutputs) {
    kTiles[std::min<Index>(tiled::kSlidingOutputs, product.count - first) - 1](product, first);
  }
}

inline void slide_product(const tiled::SlidingProduct& product) {
  sliding_tiles(product, std::make_integer_sequence<int, tiled::kSlidingOutputs>{});
}

}  // namespace dilconv::cpu::DILCONV_TARGET
