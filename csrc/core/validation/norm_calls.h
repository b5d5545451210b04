// Validation of the norms' ops.
#pragma once

#include "core/validation/call.h"

namespace dilconv {

Description describe_moments(const Arguments&);

}  // namespace dilconv
