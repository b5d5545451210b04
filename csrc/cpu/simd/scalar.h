// Conversions between dtypes, one element at a time. Half types are not among them.
#pragma once

#include <limits>
#include <type_traits>

#include "core/types.h"

namespace dilconv::cpu {

using Conversion = void (*)(const void* source, Index source_step, void* target, Index target_step,
                            Index count);

// A float that no int64 holds becomes the least one, as on x86, and narrower integers wrap around.
template <class To, class From>
To converted(From value) {
  if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To> &&
                !std::is_same_v<To, bool>) {
    const bool fits = value > From(-0x1p63) && value < From(0x1p63);
    return static_cast<To>(fits ? static_cast<Index>(value) : std::numeric_limits<Index>::min());
  } else {
    return static_cast<To>(value);
  }
}

template <class Visit>
auto with_type_of(DType dtype, const Visit& visit) {
  switch (dtype) {
    case DType::float64:
      return visit(double{});
    case DType::int8:
      return visit(std::int8_t{});
    case DType::uint8:
      return visit(std::uint8_t{});
    case DType::int16:
      return visit(std::int16_t{});
    case DType::int32:
      return visit(std::int32_t{});
    case DType::int64:
      return visit(std::int64_t{});
    case DType::boolean:
      return visit(bool{});
    default:
      return visit(float{});
  }
}

inline Conversion conversion_for(DType from, DType to) {
  // A stored boolean may be any byte.
  return with_type_of(from == DType::boolean ? DType::uint8 : from, [to]<class From>(From) {
    return with_type_of(to, []<class To>(To) -> Conversion {
      return
          [](const void* source, Index source_step, void* target, Index target_step, Index count) {
            for (Index i = 0; i < count; ++i) {
              static_cast<To*>(target)[i * target_step] =
                  converted<To>(static_cast<const From*>(source)[i * source_step]);
            }
          };
    });
  });
}

}  // namespace dilconv::cpu
