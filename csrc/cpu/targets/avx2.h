// AVX2 with FMA and F16C.
#pragma once

#include "cpu/targets/prelude.h"

#ifdef __x86_64__
#define DILCONV_TARGET avx2
#define DILCONV_AVX2
#define DILCONV_VECTOR_BYTES 32
#define DILCONV_VECTOR_REGISTERS 16
DILCONV_ENABLE("avx2,fma,f16c")
#endif
