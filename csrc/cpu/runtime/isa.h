// What this processor can run.
#pragma once

#include "core/plan.h"

namespace dilconv::cpu {

// The instruction sets that this build and processor share, best last.
std::vector<Isa> available_isas();

bool has_bfloat16_dot(Isa isa);
bool has_int8_dot(Isa isa);

}  // namespace dilconv::cpu
