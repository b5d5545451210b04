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
// Whether a mesh joins the cores and their last cache, as in Intel's processors with AVX-512.
bool has_mesh();

}  // namespace dilconv::cpu
