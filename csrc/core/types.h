// Element types and integer helpers, for host and device.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define DILCONV_HOST_DEVICE __host__ __device__
#else
#define DILCONV_HOST_DEVICE
#endif

namespace dilconv {

using Index = std::int64_t;

enum class DType { float32, float64, bfloat16, float16, int8, uint8, int16, int32, int64, boolean };

// Storage only: each back end converts with its own instructions.
struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};

DILCONV_HOST_DEVICE constexpr int element_size(DType dtype) {
  switch (dtype) {
    case DType::float64:
    case DType::int64:
      return 8;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::bfloat16:
    case DType::float16:
    case DType::int16:
      return 2;
    default:
      return 1;
  }
}

DILCONV_HOST_DEVICE constexpr bool is_half(DType dtype) {
  return dtype == DType::bfloat16 || dtype == DType::float16;
}

// These round toward the named infinity for either sign of `value`; `divisor` is positive.
DILCONV_HOST_DEVICE constexpr Index floor_div(Index value, Index divisor) {
  return value / divisor - (value % divisor < 0);
}
DILCONV_HOST_DEVICE constexpr Index ceil_div(Index value, Index divisor) {
  return value / divisor + (value % divisor > 0);
}
DILCONV_HOST_DEVICE constexpr Index round_up(Index value, Index multiple) {
  return ceil_div(value, multiple) * multiple;
}

// The integers in [begin, end).
struct Range {
  Index begin = 0;
  Index end = 0;

  DILCONV_HOST_DEVICE constexpr Index size() const { return end - begin; }
  DILCONV_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  DILCONV_HOST_DEVICE constexpr bool contains(Index i) const { return begin <= i && i < end; }
};

// The i in [0, count) for which origin + i * step lies in [0, limit). Never of negative size.
DILCONV_HOST_DEVICE constexpr Range steps_inside(Index origin, Index step, Index count,
                                                 Index limit) {
  Index begin = origin >= 0 ? 0 : ceil_div(-origin, step);
  if (begin > count) begin = count;
  Index end = origin + (count - 1) * step < limit ? count : ceil_div(limit - origin, step);
  return {begin, end < begin ? begin : end};
}

}  // namespace dilconv
