// AArch64 NEON.
#pragma once

#include "cpu/targets/prelude.h"

#ifdef __aarch64__
#define DILCONV_TARGET neon
#define DILCONV_NEON
#define DILCONV_VECTOR_BYTES 16
#define DILCONV_VECTOR_REGISTERS 32
#endif
