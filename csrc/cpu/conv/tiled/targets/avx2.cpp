#include "cpu/conv/fft/twiddles.h"
#include "cpu/conv/winograd/points.h"

#include "cpu/targets/avx2.h"

#ifdef DILCONV_TARGET
#include "cpu/conv/tiled/targets/fill_tile_kernels.h"
#endif

#include "cpu/targets/end.h"
