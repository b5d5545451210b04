// Validation of the window, pool and scan ops.
#pragma once

#include "core/validation/call.h"

namespace dilconv {

Description describe_reduce_window(const Arguments&);
Description describe_reduce_window_with_indices(const Arguments&);
Description describe_max_pool(const Arguments&);
Description describe_max_pool_with_indices(const Arguments&);
Description describe_avg_pool(const Arguments&);
Description describe_avg_pool_backward(const Arguments&);
Description describe_window_scatter(const Arguments&);
Description describe_scan(const Arguments&);
Description describe_linear_recurrence(const Arguments&);

// The dtypes that a reducer takes. Raises for an unknown reducer.
std::vector<std::string> reducer_dtypes(const std::string& reducer);

}  // namespace dilconv
