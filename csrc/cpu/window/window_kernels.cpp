#include "cpu/window/window_kernels.h"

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

}  // namespace dilconv::cpu::window
