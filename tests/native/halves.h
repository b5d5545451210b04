// Conversions of the half types in plain C++, for references and the emulator.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/types.h"

namespace dilconv::test {

inline float to_float(BFloat16 value) { return std::bit_cast<float>(value.bits * 0x10000u); }

inline float to_float(Float16 value) {
  const std::uint32_t magnitude = value.bits & 0x7fffu;
  const float result = magnitude >= 0x7c00 ? std::bit_cast<float>(magnitude << 13 | 0x7f800000)
                                           : std::bit_cast<float>(magnitude << 13) * 0x1p112f;
  return value.bits & 0x8000 ? -result : result;
}

inline BFloat16 to_bfloat16(float value) {
  if (std::isnan(value)) return {0x7fff};
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return {static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline Float16 to_float16(float value) {
  if (std::isnan(value)) return {0x7fff};
  const float magnitude = std::min(std::fabs(value), 0x1p16f);
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-14f));
  // A mantissa that rounds up to 2048 carries into the exponent, and from the last into infinity.
  const int mantissa = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  const int sign = std::signbit(value) ? 0x8000 : 0;
  return {static_cast<std::uint16_t>(sign | (((exponent + 14) << 10) + mantissa))};
}

}  // namespace dilconv::test
