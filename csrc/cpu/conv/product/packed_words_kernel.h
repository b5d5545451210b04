// Arithmetics for product_kernel.h that multiply several narrow channels per 32-bit word, and
// the packing of staged floats into such words. The lowest bits hold the first channel.
//
// The extension instructions are spelled in assembly so that they need no target of their own, and
// are volatile for the reason that accumulate() gives.
#pragma once

#include "cpu/conv/product/tiling_kernel.h"
#include "cpu/simd/convert.h"

namespace dilconv::cpu::DILCONV_TARGET {

// Integer sums are unsigned so that they may wrap on the way to a total that fits int32.
struct IntegerArithmetic {
  using Word = std::uint32_t;
  using Sum = Words;
  static constexpr bool kUnsignedA = false;
  DILCONV_INLINE static Words bits(Floats values) {
    return (Words) __builtin_convertvector(values, Ints);
  }
};

// int8, or its Winograd transform, in 16 bits, which no pair of products can saturate.
struct Int8Pairs : IntegerArithmetic {
  static constexpr int kChannels = 2;
  DILCONV_INLINE static Halves narrow(Floats values) { return truncate(bits(values) & 0xffff); }
  DILCONV_INLINE static Sum step(Sum sum, Words a, Words b) {
#if defined(DILCONV_AVX512) || defined(DILCONV_AVX2)
    Sum pairs;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(sum), "=&v"(pairs)
                 : "v"(a), "v"(b));
    return sum;
#elif defined(__SSE2__) && DILCONV_VECTOR_BYTES == 16
    return sum + (Sum)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    const Ints low = ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
    return sum + (Sum)low + (Sum)(((Ints)a >> 16) * ((Ints)b >> 16));
#endif
  }
};

#if defined(DILCONV_AVX512)

struct Int8Dot : IntegerArithmetic {
  static constexpr int kChannels = 4;
  static constexpr bool kUnsignedA = true;
  DILCONV_INLINE static Bytes narrow(Floats values) {
    return (Bytes)_mm512_cvtepi32_epi8((__m512i)(bits(values) + 128));
  }
  DILCONV_INLINE static Sum step(Sum sum, Words a, Words b) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

// The staged values came from bfloat16, so dropping their low halves is exact.
struct BFloat16Dot {
  using Word = std::uint32_t;
  using Sum = Floats;
  static constexpr int kChannels = 2;
  static constexpr bool kUnsignedA = false;
  DILCONV_INLINE static Words bits(Floats values) { return (Words)values >> 16; }
  DILCONV_INLINE static Halves narrow(Floats values) { return truncate(bits(values)); }
  DILCONV_INLINE static Sum step(Sum sum, Words a, Words b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};

#elif defined(DILCONV_NEON)

struct Int8Dot : IntegerArithmetic {
  static constexpr int kChannels = 4;
  DILCONV_INLINE static Bytes narrow(Floats values) {
    return __builtin_convertvector(bits(values), Bytes);
  }
  DILCONV_INLINE static Sum step(Sum sum, Words a, Words b) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }
};

#endif

template <class Arithmetic>
void pack_columns(float* values, Index rows, Index columns, Index pitch) {
  for (Index r = 0; r < rows; ++r, values += pitch) {
    for (Index c = 0; c < columns; c += kLanes<float>) {
      store_raw(values + c / Arithmetic::kChannels, Arithmetic::narrow(load(values + c)));
    }
  }
}

template <class Arithmetic>
void pack_rows(const float* values, Index rows, Index pitch, float* words, Index width) {
  constexpr int kBits = 32 / Arithmetic::kChannels;
  for (Index c = 0; c < width; c += kLanes<float>) {
    Words packed{};
    DILCONV_UNROLL
    for (int r = 0; r < Arithmetic::kChannels; ++r) {
      if (r >= rows) break;
      packed |= (Arithmetic::bits(load(values + r * pitch + c)) & ((1u << kBits) - 1)) << r * kBits;
    }
    store_raw(words + c, packed);
  }
}

inline void make_unsigned(float* words, Index count) {
  constexpr std::uint32_t kSigns = 0x80808080;
  for (; count >= kLanes<float>; count -= kLanes<float>, words += kLanes<float>) {
    store_raw(words, load_raw<Words>(words) ^ kSigns);
  }
  if (count > 0) store_raw(words, load_raw<Words>(words, count) ^ kSigns, count);
}

template <class Arithmetic>
Multiplier<float> packed_multiplier() {
  return {Arithmetic::kChannels,  std::is_base_of_v<IntegerArithmetic, Arithmetic>,
          Arithmetic::kUnsignedA, multiply<Arithmetic, float>,
          make_unsigned,          pack_columns<Arithmetic>,
          pack_rows<Arithmetic>};
}

}  // namespace dilconv::cpu::DILCONV_TARGET
