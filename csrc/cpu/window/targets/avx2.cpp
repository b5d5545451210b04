#include "cpu/window/kernels.h"

#include "cpu/targets/avx2.h"

#ifdef DILCONV_TARGET
#include "cpu/window/kernels/table.h"
#endif

#include "cpu/targets/end.h"
