// Moves rows between tensors and scratch memory, converting to and from working elements.
//
// Rows are taken a vector at a time, the last one masked on the tensor's side only.
#pragma once

#include "core/window_reducers.h"
#include "cpu/simd/convert.h"
#include "cpu/simd/transpose.h"

namespace dilconv::cpu::DILCONV_TARGET::window {

using namespace cpu::window;

// The compiler vectorises a change of width only by a factor of two.
template <class To, class V>
DILCONV_INLINE auto convert_integers(V value) {
  constexpr int kCount = sizeof(V) / sizeof(LaneOf<V>);
  if constexpr (sizeof(To) * sizeof(LaneOf<V>) == 4) {
    return __builtin_convertvector(__builtin_convertvector(value, Vec<std::int16_t, kCount>),
                                   Vec<To, kCount>);
  } else {
    return __builtin_convertvector(value, Vec<To, kCount>);
  }
}

template <class Work, class Stored>
DILCONV_INLINE Vec<Work> read(const Stored* source, int count) {
  const bool whole = count == kLanes<Work>;
  if constexpr (std::is_integral_v<Stored>) {
    using Raw = Vec<Stored, kLanes<Work>>;
    return convert_integers<Work>(whole ? load_raw<Raw>(source) : load_raw<Raw>(source, count));
  } else {
    return whole ? load(source) : load(source, count);
  }
}

template <class Work, class Stored>
DILCONV_INLINE void write(Stored* target, Vec<Work> value, int count) {
  const bool whole = count == kLanes<Work>;
  if constexpr (std::is_integral_v<Stored>) {
    const auto raw = convert_integers<Stored>(value);
    whole ? store_raw(target, raw) : store_raw(target, raw, count);
  } else {
    whole ? store(target, value) : store(target, value, count);
  }
}

template <class Work>
DILCONV_INLINE int lanes_left(Index length, Index at) {
  return static_cast<int>(std::min<Index>(kLanes<Work>, length - at));
}

template <class Stored, class Work, class Op>
DILCONV_INLINE Work initial_value(const void* init) {
  if (init) return read<Work>(static_cast<const Stored*>(init), 1)[0];
  return Op::template identity<std::conditional_t<std::is_integral_v<Stored>, Stored, Work>>();
}

template <class Stored, class Work>
void load_values(void* scratch, const void* tensor, const Rows& rows) {
  const Index count = rows.count, length = rows.length, pitch = rows.pitch;
  const Index whole = length / kLanes<Work> * kLanes<Work>;
  for (Index r = 0; r < count; ++r) {
    const Stored* source = static_cast<const Stored*>(tensor) + r * pitch;
    Work* target = static_cast<Work*>(scratch) + r * length;
    for (Index j = 0; j < whole; j += kLanes<Work>) {
      store_raw(target + j, read<Work>(source + j, kLanes<Work>));
    }
    if (whole < length) store_raw(target + whole, read<Work>(source + whole, length - whole));
  }
}

template <class Stored, class Work, class Op>
void store_values(void* tensor, Index*, const void* scratch, const Rows& rows, const void* init) {
  const Index count = rows.count, length = rows.length, pitch = rows.pitch;
  const Vec<Work> start = splat(initial_value<Stored, Work, Op>(init));
  for (Index r = 0; r < count; ++r) {
    const Work* source = static_cast<const Work*>(scratch) + r * length;
    Stored* target = static_cast<Stored*>(tensor) + r * pitch;
    for (Index j = 0; j < length; j += kLanes<Work>) {
      write<Work>(target + j, Op::combine(start, load_raw<Vec<Work>>(source + j)),
                  lanes_left<Work>(length, j));
    }
  }
}

template <int Half>
using ZipWords = Zip<kLanes<float>, kLanes<float>, Half>;

DILCONV_INLINE void write_indices(Index* target, Ints indices, int count) {
  constexpr int kHalf = kLanes<Index>;
  const Ints signs = indices >> 31;
  write<Index>(target, (Vec<Index>)shuffle<ZipWords<0>>(indices, signs), std::min(count, +kHalf));
  if (count <= kHalf) return;
  write<Index>(target + kHalf, (Vec<Index>)shuffle<ZipWords<1>>(indices, signs), count - kHalf);
}

// A float or int32 and its index as one int64 that is largest for the pair that wins. The high
// word ranks the value, with both zeros equal and NaN on top. The low word breaks ties, and its
// last bit keeps a float's sign.
template <class Work, bool kLargest>
struct PackedPairs {
  static_assert(std::endian::native == std::endian::little);
  using Keys = Vec<std::int64_t>;
  static constexpr bool kFloat = std::is_same_v<Work, float>;
  static constexpr std::int32_t kTop = 0x7fffffff;

  Ints rank;
  Words tie;

  DILCONV_INLINE static PackedPairs join(Vec<Work> value, Words index) {
    if constexpr (kFloat) {
      const Ints magnitude = (Ints)value & kTop;
      const Ints rank = (kLargest ? (Ints)value : ~(Ints)value) < 0 ? -magnitude : magnitude;
      const Words order = value != value ? index + 1 : kTop - index;
      return {value != value ? splat(kTop) : rank, order << 1 | (Words)value >> 31};
    } else {
      return {kLargest ? value : ~value, (kTop - index) << 1};
    }
  }

  DILCONV_INLINE Vec<Work> value() const {
    if constexpr (kFloat) {
      return (Floats)((Words)(rank < 0 ? -rank : rank) | tie << 31);
    } else {
      return kLargest ? rank : ~rank;
    }
  }

  DILCONV_INLINE Ints index() const {
    const auto order = (Ints)(tie >> 1);
    Ints index = kTop - order;
    if constexpr (kFloat) index = rank == kTop ? order - 1 : index;
    return order == 0 ? splat(-1) : index;
  }

  template <int Half>
  DILCONV_INLINE Keys keys() const {
    return (Keys)shuffle<ZipWords<Half>>((Ints)tie, rank);
  }

  DILCONV_INLINE static PackedPairs from_keys(Keys low, Keys high) {
    return {shuffle<Unzip<1, 1>>((Ints)low, (Ints)high),
            shuffle<Unzip<1, 0>>((Words)low, (Words)high)};
  }
};

template <class Stored, class Work, bool kLargest>
void load_packed(void* scratch, const void* tensor, const Rows& given) {
  const Rows rows = given;
  Words lane_offsets;
  for (int i = 0; i < kLanes<Work>; ++i) lane_offsets[i] = i * rows.index_step;
  for (Index r = 0; r < rows.count; ++r) {
    const Stored* source = static_cast<const Stored*>(tensor) + r * rows.pitch;
    std::int64_t* target = static_cast<std::int64_t*>(scratch) + r * rows.length;
    Words index = lane_offsets + std::uint32_t(rows.first_index + r * rows.index_pitch);
    for (Index j = 0; j < rows.length; j += kLanes<Work>) {
      const auto pairs = PackedPairs<Work, kLargest>::join(
          read<Work>(source + j, lanes_left<Work>(rows.length, j)), index);
      store_raw(target + j, pairs.template keys<0>());
      store_raw(target + j + kLanes<std::int64_t>, pairs.template keys<1>());
      index += std::uint32_t(kLanes<Work> * rows.index_step);
    }
  }
}

template <class Stored, class Work, bool kLargest>
void store_packed(void* tensor, Index* indices, const void* scratch, const Rows& given,
                  const void* init) {
  using Pairs = PackedPairs<Work, kLargest>;
  using Keys = typename Pairs::Keys;
  constexpr int kHalf = kLanes<Index>;
  const Rows rows = given;
  Pairs initial = Pairs::join(splat(initial_value<Stored, Work, Extreme<kLargest>>(init)), Words{});
  initial.tie &= 1;
  const Keys start = initial.template keys<0>();
  for (Index r = 0; r < rows.count; ++r) {
    const std::int64_t* source = static_cast<const std::int64_t*>(scratch) + r * rows.length;
    for (Index j = 0; j < rows.length; j += kLanes<Work>) {
      const Pairs pairs =
          Pairs::from_keys(Extreme<true>::combine(start, load_raw<Keys>(source + j)),
                           Extreme<true>::combine(start, load_raw<Keys>(source + j + kHalf)));
      const int count = lanes_left<Work>(rows.length, j);
      const Index at = r * rows.pitch + j;
      write<Work>(static_cast<Stored*>(tensor) + at, pairs.value(), count);
      write_indices(indices + at, pairs.index(), count);
    }
  }
}

template <class Stored, class Work>
void load_wide(void* scratch, const void* tensor, const Rows& rows) {
  auto* target = static_cast<Located<Work>*>(scratch);
  for (Index r = 0; r < rows.count; ++r) {
    const Stored* source = static_cast<const Stored*>(tensor) + r * rows.pitch;
    for (Index j = 0; j < rows.length; ++j, ++target) {
      if constexpr (std::is_arithmetic_v<Stored>) {
        target->value = source[j];
      } else {
        target->value = load(source + j, 1)[0];
      }
      target->index = rows.first_index + r * rows.index_pitch + j * rows.index_step;
    }
  }
}

template <class Stored, class Work, bool kLargest>
void store_wide(void* tensor, Index* indices, const void* scratch, const Rows& rows,
                const void* init) {
  const Located<Work> start{initial_value<Stored, Work, Extreme<kLargest>>(init), -1};
  const auto* source = static_cast<const Located<Work>*>(scratch);
  for (Index r = 0; r < rows.count; ++r) {
    Stored* target = static_cast<Stored*>(tensor) + r * rows.pitch;
    for (Index j = 0; j < rows.length; ++j) {
      const Located<Work> best = LocatedExtreme<kLargest>::combine(start, *source++);
      if constexpr (std::is_arithmetic_v<Stored>) {
        target[j] = static_cast<Stored>(best.value);
      } else {
        store(target + j, splat(best.value), 1);
      }
      indices[r * rows.pitch + j] = best.index;
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::window
