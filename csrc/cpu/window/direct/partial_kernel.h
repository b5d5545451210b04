// A vector of windows on their way through the taps, which come in row-major order.
#pragma once

#include "cpu/window/direct/pool.h"
#include "cpu/window/transfer_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET::window {

template <Pooling kPooling>
struct Partial {
  static constexpr bool kRoutes = kPooling == Pooling::routed_sum;
  static constexpr bool kSums = kPooling == Pooling::sum || kRoutes;
  static constexpr bool kLocates = kPooling == Pooling::located_max;
  static constexpr float kIdentity = kSums ? 0 : -std::numeric_limits<float>::infinity();

  Floats value;
  Ints cell;

  // The first cell wins if every value is -inf. It is -1 in a window without any.
  DILCONV_INLINE static Partial starting_at(Ints first_cell) {
    return {splat(kIdentity), first_cell};
  }

  DILCONV_INLINE void add(Floats tap, Ints tap_cell) {
    if constexpr (kSums) {
      value += tap;
    } else if constexpr (kLocates) {
      const Ints wins = in_register((tap > value) | (tap != tap));
      value = wins < 0 ? tap : value;
      cell = wins < 0 ? tap_cell : cell;
    } else {
      // A mask of ones is a NaN, and costs less than a choice.
      value = (Floats)((Ints)(value < tap ? tap : value) | (tap != tap));
    }
  }

  // `init` is null, or one element of the tensor's type.
  template <class Stored>
  DILCONV_INLINE void finish(Floats divisor, float reciprocal, const Stored* init) {
    if constexpr (kRoutes) return;
    if constexpr (kSums) value = reciprocal != 0 ? value * reciprocal : value / divisor;
    if (!init) return;
    const Floats start = splat(load(init, 1)[0]);
    if constexpr (kSums) {
      value += start;
    } else {
      const Ints stays = (start <= value) | (value != value);
      value = stays ? value : start;
      cell = stays ? cell : splat(-1);
    }
  }

  template <class Stored>
  DILCONV_INLINE void store_at(Stored* result, Index* indices, Index at, int count) const {
    write<float>(result + at, value, count);
    if constexpr (kLocates) write_indices(indices + at, cell, count);
  }
};

// The even lanes of two vectors, taken within 128-bit groups, where a shuffle is cheapest.
struct EvenInGroups {
  static constexpr int source(int lane) {
    return lane % 4 / 2 * kLanes<float> + lane / 4 * 4 + lane % 2 * 2;
  }
};

// Undoes the order in which that leaves every second element, or, done twice, every fourth.
template <int kStride>
struct OutputOrder {
  static constexpr int source(int output) {
    constexpr int kPerVector = kLanes<float> / kStride, kPerGroup = 4 / kStride;
    const int rest = output % kPerVector;
    return rest / kPerGroup * 4 + output / kPerVector * kPerGroup + rest % kPerGroup;
  }
};

DILCONV_INLINE Ints lane_numbers() {
  Ints lanes;
  DILCONV_UNROLL
  for (int i = 0; i < kLanes<float>; ++i) lanes[i] = i;
  return lanes;
}

}  // namespace dilconv::cpu::DILCONV_TARGET::window
