// ldmatrix and mma.sync, lane by lane as the PTX manual lays out their fragments.
#pragma once

#include "cuda/elements.h"

namespace dilconv::emulator {

void load_matrices(std::uint32_t* out, const void* row, bool transposed);

template <class T>
void multiply_matrices(cuda::Accumulator<T>* c, const std::uint32_t* a, const std::uint32_t* b);

}  // namespace dilconv::emulator
