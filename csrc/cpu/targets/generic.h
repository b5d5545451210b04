// Portable 128-bit vectors.
#pragma once

#include "cpu/targets/prelude.h"

#define DILCONV_TARGET generic
#define DILCONV_VECTOR_BYTES 16
#define DILCONV_VECTOR_REGISTERS 16
