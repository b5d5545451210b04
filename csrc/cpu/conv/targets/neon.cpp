#include "cpu/conv/conv_kernels.h"

#include "cpu/targets/neon.h"

#ifdef DILCONV_TARGET
#include "cpu/conv/targets/fill_conv_kernels.h"
#endif

#include "cpu/targets/end.h"
