// Fills memory that is about to be read. For long stretches the C library bypasses the caches.
#pragma once

#include <cstring>

#include "core/types.h"

namespace dilconv::cpu {

inline void fill_floats(void* target, Index count, float value) {
  using Line = float __attribute__((vector_size(64)));
  constexpr Index kLine = sizeof(Line) / sizeof(float);
  Line line = value - Line{};
  asm("" : "+m"(line));  // or the compiler would call memset for zeros
  auto* next = static_cast<char*>(target);
  for (; count >= kLine; count -= kLine, next += sizeof line) std::memcpy(next, &line, sizeof line);
  std::memcpy(next, &line, count * sizeof(float));
}

}  // namespace dilconv::cpu
