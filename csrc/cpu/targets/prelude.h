// Headers that must be seen before an instruction set is switched on.
//
// A kernel source includes its shared declarations, then one of targets/{generic,avx2,avx512,
// neon}.h, then (if DILCONV_TARGET is defined) its kernels, then targets/end.h. Kernels live in
// namespace dilconv::cpu::DILCONV_TARGET, because the linker would merge inline functions of one
// name and keep any instruction set's copy.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__x86_64__)
// GCC 12 warns of the undefined vectors that its own intrinsics pass on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "core/functions.h"
#include "core/types.h"

#define DILCONV_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define DILCONV_ENABLE(features) \
  DILCONV_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#else
#define DILCONV_ENABLE(features) DILCONV_PRAGMA(GCC target(features))
#endif

#define DILCONV_INLINE [[gnu::always_inline]] inline
#define DILCONV_UNROLL _Pragma("GCC unroll 16")
