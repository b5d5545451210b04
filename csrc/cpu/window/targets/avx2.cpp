#include "cpu/window/direct/pool.h"
#include "cpu/window/window_kernels.h"

#include "cpu/targets/avx2.h"

#ifdef DILCONV_TARGET
#include "cpu/window/targets/fill_pool_kernels.h"
#include "cpu/window/targets/fill_window_kernels.h"
#endif

#include "cpu/targets/end.h"
