#include "cpu/window/window_kernels.h"

#include "cpu/window/direct/pool.h"

namespace dilconv::cpu::window {

WindowKernels window_kernels([[maybe_unused]] Isa isa, DType dtype, Reducer reducer,
                             Pairing pairing) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return avx512::window_kernels(dtype, reducer, pairing);
  if (isa == Isa::avx2) return avx2::window_kernels(dtype, reducer, pairing);
#elif defined(__aarch64__)
  if (isa == Isa::neon) return neon::window_kernels(dtype, reducer, pairing);
#endif
  return generic::window_kernels(dtype, reducer, pairing);
}

PoolKernel pool_kernel([[maybe_unused]] Isa isa, const Pool& pool, LanesHold lanes_hold) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return avx512::pool_kernel(pool, lanes_hold);
  if (isa == Isa::avx2) return avx2::pool_kernel(pool, lanes_hold);
#elif defined(__aarch64__)
  if (isa == Isa::neon) return neon::pool_kernel(pool, lanes_hold);
#endif
  return generic::pool_kernel(pool, lanes_hold);
}

}  // namespace dilconv::cpu::window
