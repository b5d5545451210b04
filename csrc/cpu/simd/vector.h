// Vectors of the current target, over the compiler's vector extensions.
#pragma once

#include "cpu/targets/prelude.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr int kVectorBytes = DILCONV_VECTOR_BYTES;
constexpr int kVectorRegisters = DILCONV_VECTOR_REGISTERS;

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

template <class V>
using LaneOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

// What a comparison of two vectors gives.
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});

// Subtracting zero keeps a negative zero, which adding it would not.
template <class T>
DILCONV_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class V>
DILCONV_INLINE V load_raw(const void* source) {
  V value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class V>
DILCONV_INLINE void store_raw(void* target, V value) {
  std::memcpy(target, &value, sizeof value);
}

// The first `count` lanes, 0 to all, with zeros after them. No other memory is touched.
template <class V>
DILCONV_INLINE V load_raw(const void* source, int count) {
  const int bytes = count * sizeof(LaneOf<V>);
#if defined(DILCONV_AVX512)
  if constexpr (sizeof(V) == 64) {
    const __mmask32 words = (std::uint64_t{1} << bytes / 2) - 1;
    if constexpr (sizeof(LaneOf<V>) > 1) return (V)_mm512_maskz_loadu_epi16(words, source);
  } else if constexpr (sizeof(V) == 32) {
    return (V)_mm256_maskz_loadu_epi8((std::uint64_t{1} << bytes) - 1, source);
  } else if constexpr (sizeof(V) == 16) {
    return (V)_mm_maskz_loadu_epi8((1u << bytes) - 1, source);
  }
#elif defined(DILCONV_AVX2)
  if constexpr (sizeof(V) == 32 && sizeof(LaneOf<V>) >= 4) {
    const auto mask = (__m256i)(Vec<int>{0, 4, 8, 12, 16, 20, 24, 28} < bytes);
    return (V)_mm256_maskload_ps(static_cast<const float*>(source), mask);
  }
#endif
  V value{};
  std::memcpy(&value, source, bytes);
  return value;
}

template <class V>
DILCONV_INLINE void store_raw(void* target, V value, int count) {
  const int bytes = count * sizeof(LaneOf<V>);
#if defined(DILCONV_AVX512)
  if constexpr (sizeof(V) == 64 && sizeof(LaneOf<V>) > 1) {
    return _mm512_mask_storeu_epi16(target, (std::uint64_t{1} << bytes / 2) - 1, (__m512i)value);
  } else if constexpr (sizeof(V) == 32) {
    return _mm256_mask_storeu_epi8(target, (std::uint64_t{1} << bytes) - 1, (__m256i)value);
  } else if constexpr (sizeof(V) == 16) {
    return _mm_mask_storeu_epi8(target, (1u << bytes) - 1, (__m128i)value);
  }
#elif defined(DILCONV_AVX2)
  if constexpr (sizeof(V) == 32 && sizeof(LaneOf<V>) >= 4) {
    // In pieces, because a masked store takes AMD processors a dozen cycles or more.
    if (bytes == 32) return store_raw(target, value);
    auto* to = static_cast<char*>(target);
    __m128 rest = _mm256_castps256_ps128((__m256)value);
    if (bytes & 16) {
      store_raw(std::exchange(to, to + 16), rest);
      rest = _mm256_extractf128_ps((__m256)value, 1);
    }
    if (bytes & 8) {
      store_raw(std::exchange(to, to + 8), ((__m128d)rest)[0]);
      rest = _mm_movehl_ps(rest, rest);
    }
    if (bytes & 4) store_raw(to, rest[0]);
    return;
  }
#endif
  std::memcpy(target, &value, bytes);
}

// Keeps a loaded value in a register, where the compiler would load it again for each use.
template <class V>
DILCONV_INLINE V in_register(V value) {
#if defined(DILCONV_AVX512) || defined(DILCONV_AVX2)
  asm("" : "+v"(value));
#endif
  return value;
}

// a * b + c. It rounds once except on the portable target.
template <class V>
DILCONV_INLINE V multiply_add(V a, V b, V c) {
  [[maybe_unused]] constexpr bool kSingle = sizeof(LaneOf<V>) == 4;
#if defined(DILCONV_AVX512)
  if constexpr (kSingle) return _mm512_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm512_fmadd_pd(a, b, c);
#elif defined(DILCONV_AVX2)
  if constexpr (kSingle) return _mm256_fmadd_ps(a, b, c);
  if constexpr (!kSingle) return _mm256_fmadd_pd(a, b, c);
#elif defined(DILCONV_NEON)
  if constexpr (kSingle) return vfmaq_f32(c, a, b);
  if constexpr (!kSingle) return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// sum += a * b, in the sum's own register and in the order written. Left to itself, the compiler
// reorders an unrolled loop of these until the sums no longer fit the registers.
template <class V>
DILCONV_INLINE void accumulate(V& sum, V a, V b) {
#if defined(DILCONV_AVX512) || defined(DILCONV_AVX2)
  V value = sum;  // As an operand, an array's element would keep the array in memory.
  if constexpr (sizeof(LaneOf<V>) == 4) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
  } else {
    asm volatile("vfmadd231pd %2, %1, %0" : "+v"(value) : "v"(a), "v"(b));
  }
  sum = value;
#else
  sum = multiply_add(a, b, sum);
#endif
}

// a * b + c, rounded once on every target.
template <class V>
DILCONV_INLINE V fused_multiply_add(V a, V b, V c) {
#if defined(DILCONV_AVX512) || defined(DILCONV_AVX2) || defined(DILCONV_NEON)
  return multiply_add(a, b, c);
#else
  for (int i = 0; i < kLanes<LaneOf<V>>; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#endif
}

template <class Pattern, class V, std::size_t... Lane>
DILCONV_INLINE V shuffle_lanes(V a, V b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(Lane)...});
#endif
}

// Lane i of the result is lane Pattern::source(i) of `a` followed by `b`.
template <class Pattern, class V>
DILCONV_INLINE V shuffle(V a, V b) {
  return shuffle_lanes<Pattern>(a, b, std::make_index_sequence<sizeof(V) / sizeof(a[0])>{});
}

template <class T>
DILCONV_INLINE Mask<T> first_lanes(int count) {
  Mask<T> lane;
  DILCONV_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) lane[i] = i;
  return lane < count;
}

template <int Distance>
struct SwapLanes {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

template <class V, int Distance = kLanes<LaneOf<V>> / 2>
DILCONV_INLINE LaneOf<V> sum_lanes(V value) {
  if constexpr (Distance == 0) {
    return value[0];
  } else {
    return sum_lanes<V, Distance / 2>(value + shuffle<SwapLanes<Distance>>(value, value));
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
