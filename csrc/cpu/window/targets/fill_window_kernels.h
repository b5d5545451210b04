// Fills the current target's table of window kernels.
#pragma once

#include "cpu/window/passes_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {
namespace window {

template <class Work, class Op>
WindowKernels passes() {
  WindowKernels kernels;
  kernels.bytes = sizeof(Work);
  kernels.lanes = kBundled<Work>;
  kernels.widens = true;
  kernels.fold = fold<Work, Op>;
  kernels.scan_blocks = scan_blocks<Work, Op>;
  if constexpr (std::is_arithmetic_v<Work>) {
    using Lane = std::conditional_t<sizeof(Work) == 4, float, double>;
    kernels.rows_to_lanes = rows_to_lanes<Lane>;
    kernels.lanes_to_rows = lanes_to_rows<Lane>;
  }
  return kernels;
}

template <class Stored, class Work, class Op>
WindowKernels values() {
  WindowKernels kernels = passes<Work, Op>();
  kernels.widens = sizeof(Stored) < sizeof(Work);
  kernels.load = load_values<Stored, Work>;
  kernels.store = store_values<Stored, Work, Op>;
  if constexpr (std::is_floating_point_v<Work>) kernels.divide = divide<Work>;
  if constexpr (std::is_same_v<Op, Sum> || std::is_same_v<Op, Product>) {
    kernels.scan = scan<Work, Op>;
  }
  return kernels;
}

template <class Stored, class Work, bool kLargest>
WindowKernels extremes(Pairing pairing) {
  if (pairing == Pairing::none) return values<Stored, Work, Extreme<kLargest>>();
  if constexpr (sizeof(Work) == 4) {
    if (pairing == Pairing::packed) {
      WindowKernels kernels = passes<std::int64_t, Extreme<true>>();
      kernels.load = load_packed<Stored, Work, kLargest>;
      kernels.store = store_packed<Stored, Work, kLargest>;
      return kernels;
    }
  }
  WindowKernels kernels = passes<Located<Work>, LocatedExtreme<kLargest>>();
  kernels.load = load_wide<Stored, Work>;
  kernels.store = store_wide<Stored, Work, kLargest>;
  return kernels;
}

template <class Stored, class Work>
WindowKernels for_type(Reducer reducer, Pairing pairing) {
  if (reducer == Reducer::max) return extremes<Stored, Work, true>(pairing);
  if (reducer == Reducer::min) return extremes<Stored, Work, false>(pairing);
  if constexpr (std::is_integral_v<Stored>) {
    // Unsigned arithmetic gives the same low bits, and may wrap.
    using Bits = std::make_unsigned_t<Stored>;
    using Unsigned = std::make_unsigned_t<Work>;
    if (reducer == Reducer::all) return values<Bits, Unsigned, All>();
    if (reducer == Reducer::any) return values<Bits, Unsigned, Any>();
    return reducer == Reducer::sum ? values<Bits, Unsigned, Sum>()
                                   : values<Bits, Unsigned, Product>();
  } else {
    return reducer == Reducer::sum ? values<Stored, Work, Sum>() : values<Stored, Work, Product>();
  }
}

}  // namespace window

window::WindowKernels window_kernels(DType dtype, Reducer reducer, window::Pairing pairing) {
  switch (dtype) {
    case DType::float32:
      return window::for_type<float, float>(reducer, pairing);
    case DType::float64:
      return window::for_type<double, double>(reducer, pairing);
    case DType::bfloat16:
      return window::for_type<BFloat16, float>(reducer, pairing);
    case DType::float16:
      return window::for_type<Float16, float>(reducer, pairing);
    case DType::int8:
      return window::for_type<std::int8_t, std::int32_t>(reducer, pairing);
    case DType::int16:
      return window::for_type<std::int16_t, std::int32_t>(reducer, pairing);
    case DType::int32:
      return window::for_type<std::int32_t, std::int32_t>(reducer, pairing);
    case DType::int64:
      return window::for_type<std::int64_t, std::int64_t>(reducer, pairing);
    default:
      return window::for_type<std::uint8_t, std::int32_t>(reducer, pairing);
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
