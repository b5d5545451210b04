// Ops that were given all their arguments but the tensors beforehand, for eager mode.
//
// The dispatcher takes longer over a list than a tiny kernel runs. So Python binds the lists once,
// and each call passes only a handle. It means nothing to another process, so no graph holds one.
#pragma once

#include "torch/op.h"

namespace dilconv::ops {

// Tensors lie in numbered slots: first those that a call passes, and then those that it returns.
constexpr int kPassedSlots = 4, kSlots = 8;

struct BoundStep {
  using Slots = std::vector<std::optional<int>>;

  const Op* op;
  Slots reads;       // for each tensor argument; none for None
  Slots writes;      // for each result; none drops it
  Values arguments;  // those after the tensors
};

// Returns the handle. No other steps ever get the same one.
Index bind(std::vector<BoundStep> steps);
void unbind(Index handle);

// The arguments are tensors and then a handle. A result that no step wrote is undefined.
std::vector<Tensor> run_bound(Values arguments, std::size_t results);

}  // namespace dilconv::ops
