// Reducers over scalars and vectors alike, for host and device.
//
// CPU kernels include this after choosing their instruction set. Its functions are always inlined,
// so the linker never sees a copy to merge.
#pragma once

#include <limits>
#include <type_traits>

#include "core/window_problem.h"

#define DILCONV_REDUCER DILCONV_HOST_DEVICE __attribute__((always_inline)) static inline

namespace dilconv {

struct Sum {
  template <class T>
  DILCONV_REDUCER T identity() {
    return 0;
  }
  template <class V>
  DILCONV_REDUCER V combine(V a, V b) {
    return a + b;
  }
};

struct Product {
  template <class T>
  DILCONV_REDUCER T identity() {
    return 1;
  }
  template <class V>
  DILCONV_REDUCER V combine(V a, V b) {
    return a * b;
  }
};

struct All {
  template <class T>
  DILCONV_REDUCER T identity() {
    return static_cast<T>(-1);
  }
  template <class V>
  DILCONV_REDUCER V combine(V a, V b) {
    return a & b;
  }
};

struct Any : Sum {
  template <class V>
  DILCONV_REDUCER V combine(V a, V b) {
    return a | b;
  }
};

// Propagates NaN.
template <bool kLargest>
struct Extreme {
  template <class T>
  DILCONV_REDUCER T identity() {
    using Limits = std::numeric_limits<T>;
    if constexpr (Limits::has_infinity) return kLargest ? -Limits::infinity() : Limits::infinity();
    return kLargest ? Limits::lowest() : Limits::max();
  }
  template <class V>
  DILCONV_REDUCER V combine(V a, V b) {
    const V ordered = (kLargest ? a < b : b < a) ? b : a;
    return b != b ? b : ordered;
  }
};

template <class T>
struct Located {
  T value;
  Index index;  // -1 for the initial value
};

// Ties go to the lowest index and NaNs to the highest, so the order of combination is free.
template <bool kLargest>
struct LocatedExtreme {
  template <class L>
  DILCONV_REDUCER L identity() {
    return {Extreme<kLargest>::template identity<decltype(L::value)>(), -1};
  }
  template <class L>
  DILCONV_REDUCER L combine(L a, L b) {
    if (b.value != b.value) return a.value != a.value && a.index > b.index ? a : b;
    if (a.value == b.value) return std::uint64_t(b.index) < std::uint64_t(a.index) ? b : a;
    return (kLargest ? a.value < b.value : b.value < a.value) ? b : a;
  }
};

}  // namespace dilconv

#undef DILCONV_REDUCER
