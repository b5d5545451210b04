// Takes the place of one target's convolution kernels, in a program that never asks for them. They
// take longer to compile than anything else.
#include <cstdlib>

#include "cpu/conv/tiled/tile_kernels.h"

namespace dilconv::cpu::DILCONV_LEFT_OUT {

template <class Real>
const Kernels<Real>& kernels() {
  std::abort();
}
template const Kernels<float>& kernels();
template const Kernels<double>& kernels();

const tiled::TileKernels& tile_kernels() { std::abort(); }

}  // namespace dilconv::cpu::DILCONV_LEFT_OUT
