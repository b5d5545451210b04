// What this processor can run.
#pragma once

#include "core/plan.h"

namespace dilconv::cpu {

// The instruction sets that this build and processor share, best last.
std::vector<Isa> available_isas();

bool has_bfloat16_dot(Isa isa);
bool has_int8_dot(Isa isa);
// Whether 512-bit vectors take two turns through 256-bit units, as on AMD's Zen 4.
bool halves_wide_vectors();

}  // namespace dilconv::cpu
