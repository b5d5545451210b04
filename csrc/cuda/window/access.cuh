// Element access and launches for the window kernels.
//
// Kernels are compiled per working type (float, double or int64), not per stored type. The switch
// over stored types goes the same way in every thread.
#pragma once

#include "core/window_reducers.h"
#include "cuda/divisor.cuh"

namespace dilconv::cuda::window {

constexpr int kBlockThreads = 256;
constexpr double kBytesPerSecond = 1e12;

// Integer sums and products use the unsigned type, which gives the same low bits and may wrap.
template <class Visitor>
auto with_working_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::float64) return visit(double{});
  const bool real = dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16;
  return real ? visit(float{}) : visit(std::uint64_t{});
}

// Calls visit(data as a pointer to its stored type).
template <class Work, class Visitor>
DILCONV_DEVICE auto with_stored_type(void* data, DType dtype, const Visitor& visit) {
  if constexpr (std::is_same_v<Work, float>) {
    if (dtype == DType::bfloat16) return visit(static_cast<BFloat16*>(data));
    if (dtype == DType::float16) return visit(static_cast<Float16*>(data));
  } else if constexpr (std::is_integral_v<Work>) {
    if (dtype == DType::int8) return visit(static_cast<std::int8_t*>(data));
    if (dtype == DType::int16) return visit(static_cast<std::int16_t*>(data));
    if (dtype == DType::int32) return visit(static_cast<std::int32_t*>(data));
    if (dtype != DType::int64) return visit(static_cast<std::uint8_t*>(data));
  }
  return visit(static_cast<Work*>(data));
}

template <class Work>
DILCONV_DEVICE Work read(void* data, DType dtype, Index at) {
  return with_stored_type<Work>(data, dtype, [&](auto* p) { return Work(widen(p[at])); });
}

template <class Work>
DILCONV_DEVICE void write(void* data, DType dtype, Index at, Work value) {
  with_stored_type<Work>(
      data, dtype, [&](auto* p) { p[at] = narrow<std::remove_pointer_t<decltype(p)>>(value); });
}

DILCONV_DEVICE Index item_index(Index block) { return block * kBlockThreads + thread_index(); }

template <class Kernel>
void launch_items(const Kernel& kernel, Index items, void* stream) {
  launch(kernel, ceil_div(items, kBlockThreads), 0, stream);
}

DILCONV_DEVICE Index split(Index& flat, Index size) { return WideDivisor(size).peel(flat); }

}  // namespace dilconv::cuda::window
