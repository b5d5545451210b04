#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::stream {

StreamKernels stream_kernels([[maybe_unused]] Isa isa, DType dtype) {
#if defined(__x86_64__)
  if (isa == Isa::avx512) return avx512::stream_kernels(dtype);
  if (isa == Isa::avx2) return avx2::stream_kernels(dtype);
#elif defined(__aarch64__)
  if (isa == Isa::neon) return neon::stream_kernels(dtype);
#endif
  return generic::stream_kernels(dtype);
}

}  // namespace dilconv::cpu::stream
