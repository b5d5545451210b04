// Packed copies of weights that never change. A call marks such a weight with a token. The token
// and the address name it, until the host reports that it is freed; a C++ program never does, so
// saved graphs carry random tokens.
#pragma once

#include "core/plan.h"
#include "torch/tensor.h"

namespace dilconv::ops {

// The most that all packings of one weight take together.
std::size_t packing_budget(const Tensor& weight);

// Calls `pack` on new memory unless this packing is at hand. Older ones make room for it.
std::shared_ptr<void> packed_weight(Index token, const Tensor& weight, const WeightPacking& packing,
                                    const std::function<void(void*)>& pack);

// For when the weight at this address is freed.
void forget_packed_weight(Index token, std::uintptr_t address);
void forget_packed_weights();
std::size_t packed_weight_bytes();

}  // namespace dilconv::ops
