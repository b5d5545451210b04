// Validated window calls, and the Work that follows from each. Plans take dense tensors.
#pragma once

#include "core/validation/window_geometry.h"

namespace dilconv {

// In the order of the enum.
extern const std::vector<std::string> kReducerNames;

// A cell's divisor is `factor` times the number of real elements in its window of `counted`.
struct Average {
  Divide side;
  Size factor;
  Window counted;
};

struct Reduction {
  std::string op, argument, reducer;
  TensorInfo operand;
  Window window;
  bool channels_last;  // the results
  bool with_indices = false;
  std::optional<Average> average{};
  bool torch_has_op = false;

  Work work(const Arguments& arguments) const;
};

Work scatter_work(const Arguments& arguments, const Window& window, const Sizes& shape);

// Along `axis`, which is not negative, of the argument named `terms`.
Work scan_work(const Arguments& arguments, const std::string& terms, Scan scan, int axis);

bool prefers_channels_last(const TensorInfo& tensor);

}  // namespace dilconv
