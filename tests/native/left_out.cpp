// Takes the place of one target's convolution kernels, in a program that never asks for them. They
// take longer to compile than anything else.
#include <cstdlib>

#include "cpu/conv/tiled/tile_kernels.h"
#include "cpu/steps/step_kernels.h"

namespace dilconv::cpu::DILCONV_LEFT_OUT {

template <class Real>
const Kernels<Real>& kernels() {
  std::abort();
}
template const Kernels<float>& kernels();
template const Kernels<double>& kernels();

const tiled::TileKernels& tile_kernels() { std::abort(); }

// An epilogue's gradient uses these. A program that also tests them brings the real ones.
[[gnu::weak]] const StepKernels& step_kernels(DType) { std::abort(); }

}  // namespace dilconv::cpu::DILCONV_LEFT_OUT
