#include "cpu/stream/stream_kernels.h"

#include "cpu/targets/generic.h"

#ifdef DILCONV_TARGET
#include "cpu/stream/targets/fill_stream_kernels.h"
#endif

#include "cpu/targets/end.h"
