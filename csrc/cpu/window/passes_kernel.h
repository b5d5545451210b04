// Reductions along the middle axis of (outer, positions, inner), with vectors along `inner`.
//
// A run's last vector spills into the next run, which is written afterwards. Where `inner` is too
// short to fill vectors, the driver first transposes a vector's worth of outer rows into lanes.
#pragma once

#include "cpu/window/transfer_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET::window {

// Numbers travel in vectors, and wide pairs alone.
template <class T>
struct Bundle {
  using type = Vec<T>;
  DILCONV_INLINE static type fill(T value) { return splat(value); }
};
template <class T>
struct Bundle<Located<T>> {
  using type = Located<T>;
  DILCONV_INLINE static type fill(type value) { return value; }
};

template <class T>
constexpr int kBundled = sizeof(typename Bundle<T>::type) / sizeof(T);

// kVectors adjacent vectors, each the reduction of `count` taps.
template <int kVectors, class Op, class T>
DILCONV_INLINE void fold_taps(T* target, const T* source, Index count, Index distance) {
  using V = typename Bundle<T>::type;
  V totals[kVectors];
  DILCONV_UNROLL
  for (int v = 0; v < kVectors; ++v) totals[v] = load_raw<V>(source + v * kBundled<T>);
  for (Index t = 1; t < count; ++t) {
    DILCONV_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      totals[v] = Op::combine(totals[v], load_raw<V>(source + t * distance + v * kBundled<T>));
    }
  }
  DILCONV_UNROLL
  for (int v = 0; v < kVectors; ++v) store_raw(target + v * kBundled<T>, totals[v]);
}

// Halving a long window keeps a sum's rounding error logarithmic in its length.
constexpr Index kMostChainedTaps = 128;

template <class Op, class T>
void fold_halves(T* target, const T* source, Index count, Index distance) {
  if (count <= kMostChainedTaps) return fold_taps<1, Op>(target, source, count, distance);
  T halves[2 * kBundled<T>];
  const Index half = count / 2;
  fold_halves<Op>(halves, source, half, distance);
  fold_halves<Op>(halves + kBundled<T>, source + half * distance, count - half, distance);
  fold_taps<1, Op>(target, halves, 2, kBundled<T>);
}

// kCount is the number of taps, or -1 for any.
template <int kCount, class Op, class T>
DILCONV_INLINE void fold_runs(T* target, const T* source, Index runs, Index length, Index advance,
                              Index count, Index distance) {
  using V = typename Bundle<T>::type;
  constexpr int kStep = kBundled<T>;
  for (Index r = 0; r < runs; ++r) {
    T* out = target + r * length;
    const T* in = source + r * advance;
    Index j = 0;
    if (kCount < 0 && count <= kMostChainedTaps) {
      for (; j + 4 * kStep <= length; j += 4 * kStep) {
        fold_taps<4, Op>(out + j, in + j, count, distance);
      }
    }
    for (; j < length; j += kStep) {
      if constexpr (kCount == 0) {
        store_raw(out + j, Bundle<T>::fill(Op::template identity<T>()));
      } else if constexpr (kCount > 0) {
        V total = load_raw<V>(in + j);
        DILCONV_UNROLL
        for (int t = 1; t < kCount; ++t) {
          total = Op::combine(total, load_raw<V>(in + j + t * distance));
        }
        store_raw(out + j, total);
      } else if (count <= kMostChainedTaps) {
        fold_taps<1, Op>(out + j, in + j, count, distance);
      } else {
        fold_halves<Op>(out + j, in + j, count, distance);
      }
    }
  }
}

template <class T, class Op>
void fold(void* target, const void* source, const Fold& given) {
  const Fold pass = given;
  T* out = static_cast<T*>(target);
  for (Index row = 0; row < pass.outer; ++row) {
    for (const Segment& segment : pass.segments) {
      const T* in = static_cast<const T*>(source) + row * pass.outer_pitch +
                    segment.first * pass.position_pitch;
      const Index size = segment.outputs * pass.inner, count = segment.count;
      const Index advance = segment.advance * pass.position_pitch;
      const Index distance = segment.distance * pass.position_pitch;
      const bool joined = advance == pass.inner;
      const Index runs = joined ? 1 : segment.outputs, length = joined ? size : pass.inner;
      if (count == 0) {
        fold_runs<0, Op>(out, in, 1, size, 0, 0, 0);
      } else if (count == 1) {
        fold_runs<1, Op>(out, in, runs, length, advance, count, distance);
      } else if (count == 2) {
        fold_runs<2, Op>(out, in, runs, length, advance, count, distance);
      } else if (count == 3) {
        fold_runs<3, Op>(out, in, runs, length, advance, count, distance);
      } else {
        fold_runs<-1, Op>(out, in, runs, length, advance, count, distance);
      }
      out += size;
    }
  }
}

// Both running reductions down one column of V, which is T or a vector of it.
template <class V, class Op, class T>
DILCONV_INLINE void scan_column(T* suffixes, T* prefixes, const T* source, Index rows, Index width,
                                V identity, bool whole_block) {
  V prefix = identity, suffix = identity;
  for (Index down = 0, up = (rows - 1) * width; up >= 0; down += width, up -= width) {
    prefix = Op::combine(prefix, load_raw<V>(source + down));
    suffix = Op::combine(suffix, load_raw<V>(source + up));
    store_raw(prefixes + down, prefix);
    store_raw(suffixes + up, suffix);
  }
  if (whole_block) store_raw(prefixes + (rows - 1) * width, identity);
}

// Suffixes are written backwards, so no vector here may spill: the last one overlaps instead.
template <class T, class Op>
void scan_blocks(void* target, const void* source, Index size, Index rows, Index width) {
  constexpr int kStep = kBundled<T>;
  const T identity = Op::template identity<T>();
  for (Index block = 0; block < size; block += rows * width) {
    const Index left = std::min(size - block, rows * width);
    // In the last block, the first columns may have one more row than the others.
    const Index longer = left % width, shorter_rows = left / width;
    for (const Range columns : {Range{0, longer}, Range{longer, shorter_rows ? width : 0}}) {
      const Index height = shorter_rows + (columns.begin < longer);
      const bool vectors = columns.size() >= kStep;
      for (Index c = columns.begin; c < columns.end; c += vectors ? kStep : 1) {
        const Index at = block + (vectors ? std::min(c, columns.end - kStep) : c);
        T* suffixes = static_cast<T*>(target) + at;
        const T* in = static_cast<const T*>(source) + at;
        if (vectors) {
          scan_column<typename Bundle<T>::type, Op>(suffixes, suffixes + size, in, height, width,
                                                    Bundle<T>::fill(identity), height == rows);
        } else {
          scan_column<T, Op>(suffixes, suffixes + size, in, height, width, identity,
                             height == rows);
        }
      }
    }
  }
}

// T only sets the size of an element. The target has room for `width` rounded up to whole squares.
template <class T>
void rows_to_lanes(void* target, const void* source, int rows, Index width, Index pitch) {
  for (Index c = 0; c < width; c += kLanes<T>) {
    Vec<T> square[kLanes<T>];
    const T* in = static_cast<const T*>(source) + c;
    DILCONV_UNROLL
    for (int r = 0; r < kLanes<T>; ++r) {
      square[r] = load_raw<Vec<T>>(in);
      if (r + 1 < rows) in += pitch;
    }
    transpose(square);
    DILCONV_UNROLL
    for (int r = 0; r < kLanes<T>; ++r) {
      store_raw(static_cast<T*>(target) + (c + r) * kLanes<T>, square[r]);
    }
  }
}

// Goes backwards, so that what the last square spills into the next row is overwritten.
template <class T>
void lanes_to_rows(void* target, const void* source, int rows, Index width) {
  for (Index c = (width - 1) / kLanes<T> * kLanes<T>; c >= 0; c -= kLanes<T>) {
    Vec<T> square[kLanes<T>];
    DILCONV_UNROLL
    for (int r = 0; r < kLanes<T>; ++r) {
      square[r] = load_raw<Vec<T>>(static_cast<const T*>(source) + (c + r) * kLanes<T>);
    }
    transpose(square);
    DILCONV_UNROLL
    for (int r = 0; r < kLanes<T>; ++r) {
      if (r < rows) store_raw(static_cast<T*>(target) + r * width + c, square[r]);
    }
  }
}

// In place, so nothing may spill. A true division keeps the average of equal values exact.
template <class T>
void divide(void* scratch, const std::int32_t* counts, Index runs, Index inner, double factor) {
  T* data = static_cast<T*>(scratch);
  if (inner == 1) {
    for (Index j = 0; j < runs; j += kLanes<T>) {
      const int count = lanes_left<T>(runs, j);
      const Vec<T> divisors = __builtin_convertvector(
          load_raw<Vec<std::int32_t, kLanes<T>>>(counts + j, count), Vec<T>);
      write<T>(data + j, load(data + j) / (divisors * static_cast<T>(factor)), count);
    }
    return;
  }
  for (Index r = 0; r < runs; ++r, data += inner) {
    const Vec<T> divisor = splat(static_cast<T>(factor * counts[r]));
    for (Index j = 0; j < inner; j += kLanes<T>) {
      write<T>(data + j, load(data + j) / divisor, lanes_left<T>(inner, j));
    }
  }
}

// Floats are carried as doubles, since a running float32 sum stalls at 2^24 times its terms.
template <class T, class Op>
void scan(void* scratch, const void* factors, void* carry, bool first, const ScanBlock& given) {
  using Carry = std::conditional_t<std::is_same_v<T, float>, double, T>;
  using Raw = Vec<T, kLanes<Carry>>;
  const ScanBlock block = given;
  T* data = static_cast<T*>(scratch);
  const T* scales = static_cast<const T*>(factors);
  Carry* totals = static_cast<Carry*>(carry);
  for (Index c = 0; first && c < block.columns; ++c) totals[c] = Op::template identity<Carry>();
  if (block.columns == 1) {
    Carry total = *totals;
    for (Index r = 0; r < block.rows; ++r) {
      const Index at = block.reverse ? block.rows - 1 - r : r;
      const Carry before = scales ? total * scales[at] : total;
      total = Op::combine(before, Carry(data[at]));
      data[at] = static_cast<T>(block.exclusive ? before : total);
    }
    *totals = total;
    return;
  }
  for (Index r = 0; r < block.rows; ++r) {
    const Index row = (block.reverse ? block.rows - 1 - r : r) * block.columns;
    for (Index c = 0; c < block.columns; c += kLanes<Carry>) {
      auto before = load_raw<Vec<Carry>>(totals + c);
      if (scales) before *= __builtin_convertvector(load_raw<Raw>(scales + row + c), Vec<Carry>);
      const Vec<Carry> total =
          Op::combine(before, __builtin_convertvector(load_raw<Raw>(data + row + c), Vec<Carry>));
      store_raw(totals + c, total);
      const Raw result = __builtin_convertvector(block.exclusive ? before : total, Raw);
      const int count = lanes_left<Carry>(block.columns, c);
      count == kLanes<Carry> ? store_raw(data + row + c, result)
                             : store_raw(data + row + c, result, count);
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::window
