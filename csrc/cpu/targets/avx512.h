// AVX-512 F, BW, DQ and VL.
#pragma once

#include "cpu/targets/prelude.h"

#ifdef __x86_64__
#define DILCONV_TARGET avx512
#define DILCONV_AVX512
#define DILCONV_VECTOR_BYTES 64
#define DILCONV_VECTOR_REGISTERS 32
DILCONV_ENABLE("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif
