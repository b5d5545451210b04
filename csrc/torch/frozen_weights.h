// Finds the PackedWeights of a weight that an op is told is frozen.
//
// An op gets only the tensor, whose values may have changed since the last call and whose address
// may have been another's. So a weight is known by its values: by their digest or, at no cost, by
// memory that the host has *pinned*, which no write reaches and which is not freed. The owner is
// the weight's storage, through the host. A C++ program keeps them until it ends.
#pragma once

#include "engine/packed_weights.h"
#include "torch/tensor.h"

namespace dilconv::ops {

std::shared_ptr<engine::PackedWeights> packed_weights_of(const Tensor& weight);

// For the host, during a call of its op own_packed_weights: what it is to keep for as long as the
// weight holds these values. It must drop that before it unpins the memory.
std::shared_ptr<void> take_packed_weights(bool pinned);

}  // namespace dilconv::ops
