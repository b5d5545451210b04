// Closes a kernel source; see targets/prelude.h.
#pragma once

#if defined(__clang__) && (defined(DILCONV_AVX2) || defined(DILCONV_AVX512))
#pragma clang attribute pop
#endif
