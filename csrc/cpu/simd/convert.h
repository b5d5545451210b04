// Loads and stores that convert between a stored type and the type it is computed in.
#pragma once

#include "cpu/simd/vector.h"

namespace dilconv::cpu::DILCONV_TARGET {

using Floats = Vec<float>;
using Words = Vec<std::uint32_t>;
using Ints = Vec<std::int32_t>;
using Halves = Vec<std::uint16_t, kLanes<float>>;
using Bytes = Vec<std::int8_t, kLanes<float>>;

DILCONV_INLINE Words zero_extend(Halves halves) {
#if defined(DILCONV_AVX512)
  return (Words)_mm512_cvtepu16_epi32((__m256i)halves);
#elif defined(DILCONV_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

// Every word is below 2^16.
DILCONV_INLINE Halves truncate(Words words) {
#if defined(DILCONV_AVX512)
  return (Halves)_mm512_cvtepi32_epi16((__m512i)words);
#elif defined(DILCONV_AVX2)
  return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)words),
                                  _mm256_extracti128_si256((__m256i)words, 1));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

// How kLanes<Real> stored values, as one Raw vector, widen to Real and narrow back. Narrowing
// rounds to nearest, ties to even.
template <class Stored>
struct Format {
  using Real = Stored;
  using Raw = Vec<Stored>;
  DILCONV_INLINE static Raw widen(Raw raw) { return raw; }
  DILCONV_INLINE static Raw narrow(Raw value) { return value; }
};

template <>
struct Format<BFloat16> {
  using Real = float;
  using Raw = Halves;
  DILCONV_INLINE static Floats widen(Raw raw) { return (Floats)(zero_extend(raw) << 16); }
  DILCONV_INLINE static Raw narrow(Floats value) {
    const auto bits = (Words)value;
    const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return truncate(value == value ? rounded : Words{} + 0x7fc0);
  }
};

template <>
struct Format<Float16> {
  using Real = float;
  using Raw = Halves;

  DILCONV_INLINE static Floats widen(Raw raw) {
#if defined(DILCONV_AVX512)
    return _mm512_cvtph_ps((__m256i)raw);
#elif defined(DILCONV_AVX2)
    return _mm256_cvtph_ps((__m128i)raw);
#elif defined(DILCONV_NEON)
    return vcvt_f32_f16((float16x4_t)raw);
#else
    const Words bits = zero_extend(raw);
    const Words magnitude = bits & 0x7fff;
    const Words normal = (magnitude << 13) + ((127 - 15) << 23);
    const auto subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Floats) * 0x1p-24f);
    const Words finite = magnitude < 0x400 ? subnormal : normal;
    return (Floats)((magnitude < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
#endif
  }

  DILCONV_INLINE static Raw narrow(Floats value) {
#if defined(DILCONV_AVX512)
    return (Raw)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(DILCONV_AVX2)
    return (Raw)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(DILCONV_NEON)
    return (Raw)vcvt_f16_f32(value);
#else
    const Words magnitude = (Words)value & 0x7fffffff;
    const Words normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    // Next to 0.5, floats are spaced as float16's subnormals are.
    const Words subnormal = (Words)((Floats)magnitude + 0.5f) - (126 << 23);
    Words bits = (Floats)magnitude < 0x1p-14f ? subnormal : normal;
    bits = (Floats)magnitude >= 65520.0f ? Words{} + 0x7c00 : bits;
    bits = value == value ? bits : Words{} + 0x7e00;
    return truncate(bits | ((Words)value >> 16 & 0x8000));
#endif
  }
};

// Narrowing clamps to [-128, 127], and takes NaN to -128.
template <>
struct Format<std::int8_t> {
  using Real = float;
  using Raw = Bytes;

  DILCONV_INLINE static Floats widen(Raw raw) {
#if defined(DILCONV_AVX512)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32((__m128i)raw));
#elif defined(DILCONV_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((long long)raw)));
#else
    return __builtin_convertvector(__builtin_convertvector(raw, Ints), Floats);
#endif
  }

  DILCONV_INLINE static Raw narrow(Floats value) {
    value = value > -128.0f ? value : splat(-128.0f);
    value = value < 127.0f ? value : splat(127.0f);
    // Next to 1.5 * 2^23, floats are the integers, and their low byte is the one wanted.
    const Words bits = (Words)(value + 0x1.8p23f) & 0xff;
#if defined(DILCONV_AVX512)
    return (Raw)_mm512_cvtepi32_epi8((__m512i)bits);
#elif defined(DILCONV_AVX2)
    const auto halves = (__m128i)truncate(bits);
    return (Raw)_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves));
#else
    return __builtin_convertvector(bits, Raw);
#endif
  }
};

template <class Stored>
using RealOf = typename Format<Stored>::Real;

// Without `count` these move a whole vector; with it, that many lanes, zeros filling a load.
template <class Stored, class... Count>
DILCONV_INLINE Vec<RealOf<Stored>> load(const Stored* source, Count... count) {
  return Format<Stored>::widen(load_raw<typename Format<Stored>::Raw>(source, count...));
}

template <class Stored, class... Count>
DILCONV_INLINE void store(Stored* target, Vec<RealOf<Stored>> value, Count... count) {
  store_raw(target, Format<Stored>::narrow(value), count...);
}

}  // namespace dilconv::cpu::DILCONV_TARGET
