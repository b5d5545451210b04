// A saved model convolves in float32. These definitions take the place of the weak ones in
// cpu/conv/targets, so that the linker drops the float64 kernels, a sixth of the library.
#include "core/validation/checks.h"
#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu {

DILCONV_IN_EACH_TARGET(template <> const Kernels<double>& kernels<double>() {
  refuse("this library has no float64 convolutions");
})

}  // namespace dilconv::cpu
