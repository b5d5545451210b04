#include "cpu/steps/step_kernels.h"

#include "cpu/targets/avx512.h"

#ifdef DILCONV_TARGET
#include "cpu/steps/targets/fill_step_kernels.h"
#endif

#include "cpu/targets/end.h"
