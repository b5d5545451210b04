// How code that is compiled once reaches code that is compiled for each instruction set.
#pragma once

#include "core/plan.h"

// Declares something in each target's namespace. It is used inside dilconv::cpu.
#define DILCONV_IN_EACH_TARGET(...) \
  namespace generic {               \
  __VA_ARGS__;                      \
  }                                 \
  namespace avx2 {                  \
  __VA_ARGS__;                      \
  }                                 \
  namespace avx512 {                \
  __VA_ARGS__;                      \
  }                                 \
  namespace neon {                  \
  __VA_ARGS__;                      \
  }

// Makes a call in the namespace of `isa`.
#if defined(__x86_64__)
#define DILCONV_ON_TARGET(isa, call) \
  ((isa) == Isa::avx512 ? avx512::call : (isa) == Isa::avx2 ? avx2::call : generic::call)
#elif defined(__aarch64__)
#define DILCONV_ON_TARGET(isa, call) ((isa) == Isa::neon ? neon::call : generic::call)
#else
#define DILCONV_ON_TARGET(isa, call) (static_cast<void>(isa), generic::call)
#endif
