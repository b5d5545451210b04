// The plain types that kernels and device.cuh exchange.
#pragma once

#include <cstddef>
#include <type_traits>

#include "core/types.h"

namespace dilconv::cuda {

constexpr int kWarp = 32;
// Per block. Two such blocks fit on the smallest multiprocessors (sm_86, sm_89, sm_120), which have
// 100 KiB and take 1 KiB more for each block.
constexpr int kMostSharedBytes = 48 << 10;

// The type in which sums of T are kept.
template <class T>
using Accumulator =
    std::conditional_t<std::is_same_v<T, double>, double,
                       std::conditional_t<std::is_same_v<T, std::int8_t>, std::int32_t, float>>;

// N elements that move in one aligned load or store.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// One lane's share of a tensor-core operand or result.
template <class T, int N>
using Fragment = T[N];

}  // namespace dilconv::cuda
