// Pointer arithmetic for unrolled loops over a stride that is known only at run time.
#pragma once

#include "cpu/targets/prelude.h"

namespace dilconv::cpu::DILCONV_TARGET {

// Returns `at` and moves it on. Hiding it keeps the compiler from holding every multiple of the
// step, which for want of registers it would read from the stack: that can halve a loop's speed.
template <class Pointer>
DILCONV_INLINE Pointer step_on(Pointer& at, Index step) {
  asm("" : "+r"(at));
  at += step;
  return at - step;
}

}  // namespace dilconv::cpu::DILCONV_TARGET
