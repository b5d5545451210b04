// Picks among the current target's kernels of the direct algorithm.
#pragma once

#include "cpu/window/direct/channels_kernel.h"
#include "cpu/window/direct/outputs_kernel.h"
#include "cpu/window/direct/taps_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {
namespace window {

template <Pooling kPooling>
PoolKernel pool_kernel_for(const Pool& pool, LanesHold lanes_hold) {
  constexpr int kStep = kLanes<float>, kAll = kPoolBlock, kHalf = kPoolBlock / 2;
  if constexpr (kPooling != Pooling::routed_sum) {
    if (lanes_hold == LanesHold::outputs) return {kStep, kAll, pool_outputs<kPooling>};
    if (lanes_hold == LanesHold::taps) return {kStep, kAll, pool_taps<kPooling>};
    if (pool.dtype == DType::bfloat16)
      return {kStep, kAll, pool_channels<kPooling, kAll, BFloat16>};
    if (pool.dtype == DType::float16) return {kStep, kAll, pool_channels<kPooling, kAll, Float16>};
  }
  if (pool.channels <= kHalf * kStep) return {kStep, kHalf, pool_channels<kPooling, kHalf, float>};
  // Longer stretches of each cell, where there are registers for them.
  if constexpr (kPooling == Pooling::sum || kPooling == Pooling::max) {
    if (pool.channels % (2 * kAll * kStep) == 0) {
      return {kStep, 2 * kAll, pool_channels<kPooling, 2 * kAll, float>};
    }
  }
  return {kStep, kAll, pool_channels<kPooling, kAll, float>};
}

}  // namespace window

window::PoolKernel pool_kernel(const window::Pool& pool, window::LanesHold lanes_hold) {
  using enum window::Pooling;
  if (pool.pooling == sum) return window::pool_kernel_for<sum>(pool, lanes_hold);
  if (pool.pooling == max) return window::pool_kernel_for<max>(pool, lanes_hold);
  if (pool.pooling == routed_sum) return window::pool_kernel_for<routed_sum>(pool, lanes_hold);
  return window::pool_kernel_for<located_max>(pool, lanes_hold);
}

}  // namespace dilconv::cpu::DILCONV_TARGET
