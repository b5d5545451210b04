// Moves a Patch between a tensor of any strides and type, and a staging buffer.
//
// Vectors run along whichever of the tensor's two axes has the shorter stride; when that is the
// staged rows, squares of kLanes x kLanes are transposed in registers. Nothing outside the patch
// is touched in the tensor.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/simd/step_on.h"
#include "cpu/simd/transpose.h"

namespace dilconv::cpu::DILCONV_TARGET {

template <class Stored>
constexpr int kStoredLanes = kLanes<RealOf<Stored>>;

// Elements 0, 2, 4 and so on: the commonest stride.
template <class Stored>
DILCONV_INLINE Vec<RealOf<Stored>> load_alternate(const Stored* source, int count) {
  constexpr int kCount = kStoredLanes<Stored>;
  const int span = 2 * count - 1;
  const auto low = load(source, std::min(span, kCount));
  const auto high = span > kCount ? load(source + kCount, span - kCount) : decltype(low){};
  return shuffle<Unzip<1, 0>>(low, high);
}

template <class Stored>
[[gnu::noinline]] Vec<RealOf<Stored>> gather(const Stored* source, Index stride, int count) {
  constexpr int kCount = kStoredLanes<Stored>;
  if (stride == 2) return load_alternate(source, count);
  if (stride == 0) {
    const auto value = splat(load(source, 1)[0]);
    return first_lanes<RealOf<Stored>>(count) ? value : decltype(value){};
  }
  Stored lanes[kCount] = {};
  for (int i = 0; i < count; ++i) lanes[i] = load_raw<Stored>(source + i * stride);
  return load(lanes);
}

template <class Stored>
[[gnu::noinline]] void scatter(Stored* target, Index stride, Vec<RealOf<Stored>> value, int count) {
  Stored lanes[kStoredLanes<Stored>];
  store(lanes, value);
  for (int i = 0; i < count; ++i) target[i * stride] = lanes[i];
}

template <class Stored>
DILCONV_INLINE void store_alternate(Stored* target, Vec<RealOf<Stored>> value, int count) {
#ifdef DILCONV_AVX512
  if constexpr (std::is_same_v<Stored, float>) {
    const auto mask = static_cast<unsigned>(0x55555555ull >> (32 - 2 * count));
    _mm512_mask_storeu_ps(target, mask, shuffle<Zip<16, 16, 0>>(value, value));
    if (count <= 8) return;
    return _mm512_mask_storeu_ps(target + 16, mask >> 16, shuffle<Zip<16, 16, 1>>(value, value));
  }
#endif
  scatter(target, 2, value, count);
}

// The tensor's side of a copy. Whole: adjacent elements, all lanes. Part: adjacent elements.
enum class Access { whole, part, alternate, strided };

template <Access How, class Stored>
DILCONV_INLINE Vec<RealOf<Stored>> read(const Stored* source, Index stride, int count) {
  if constexpr (How == Access::whole) return load(source);
  if constexpr (How == Access::part) return load(source, count);
  if constexpr (How == Access::alternate) return load_alternate(source, count);
  if constexpr (How == Access::strided) return gather(source, stride, count);
}

template <Access How, class Stored>
DILCONV_INLINE void write(Stored* target, Index stride, Vec<RealOf<Stored>> value, int count) {
  if constexpr (How == Access::whole) store(target, value);
  if constexpr (How == Access::part) store(target, value, count);
  if constexpr (How == Access::alternate) store_alternate(target, value, count);
  if constexpr (How == Access::strided) scatter(target, stride, value, count);
}

// Stored is const for a load, and Real for a store.
template <Access How, class Stored, class Real>
DILCONV_INLINE void copy_vector(Stored* tensor, Index stride, Real* staged, int count, bool fill) {
  const bool whole = How == Access::whole || count == kLanes<Real>;
  if constexpr (std::is_const_v<Stored>) {
    const auto value = read<How>(tensor, stride, count);
    whole || fill ? store(staged, value) : store(staged, value, count);
  } else {
    write<How>(tensor, stride, whole ? load(staged) : load(staged, count), count);
  }
}

// Rows of `count` adjacent values, at most a vector.
template <Access How, class Stored, class Real>
DILCONV_INLINE void copy_short_rows(Stored* tensor, Real* staged, const Patch& patch, int count) {
  for (Index r = patch.rows; r > 0; --r, tensor += patch.row_stride, staged += patch.pitch) {
    copy_vector<How>(tensor, 1, staged, count, patch.fill);
  }
}

template <class Stored, class Real>
void copy_along_columns(Stored* tensor, Real* staged, const Patch patch) {
  constexpr int kCount = kLanes<Real>;
  const Index stride = patch.column_stride;
  const Index whole = stride == 1 ? patch.columns / kCount * kCount : 0;
  if (stride == 1 && patch.columns <= kCount) {
    const auto count = static_cast<int>(patch.columns);
    if (count == kCount) return copy_short_rows<Access::whole>(tensor, staged, patch, kCount);
    if (count == kCount / 2)
      return copy_short_rows<Access::part>(tensor, staged, patch, kCount / 2);
    return copy_short_rows<Access::part>(tensor, staged, patch, count);
  }
  for (Index r = 0; r < patch.rows; ++r) {
    Stored* from = tensor + r * patch.row_stride;
    Real* to = staged + r * patch.pitch;
    for (Index c = 0; c < whole; c += kCount) {
      copy_vector<Access::whole>(from + c, 1, to + c, kCount, false);
    }
    Index c = whole;
    for (; stride == 2 && c + kCount <= patch.columns; c += kCount) {
      copy_vector<Access::alternate>(from + 2 * c, 2, to + c, kCount, false);
    }
    for (; c < patch.columns; c += kCount) {
      const int count = std::min<Index>(kCount, patch.columns - c);
      stride == 1
          ? copy_vector<Access::part>(from + c, 1, to + c, count, patch.fill)
          : copy_vector<Access::strided>(from + c * stride, stride, to + c, count, patch.fill);
    }
  }
}

template <Access How, class Stored, class Real>
DILCONV_INLINE void copy_square(Stored* tensor, Real* staged, const Patch& patch, int rows,
                                int columns) {
  constexpr int kCount = kLanes<Real>;
  using V = Vec<std::remove_const_t<Real>>;
  const Index stride = patch.row_stride, column_stride = patch.column_stride, pitch = patch.pitch;
  V square[kCount];
  if constexpr (std::is_const_v<Stored>) {
    DILCONV_UNROLL
    for (int c = 0; c < kCount; ++c) {
      square[c] = c < columns ? read<How>(step_on(tensor, column_stride), stride, rows) : V{};
    }
    transpose(square);
    const bool whole = columns == kCount || patch.fill;
    DILCONV_UNROLL
    for (int r = 0; r < kCount; ++r) {
      if (r >= rows) break;
      Real* const row = step_on(staged, pitch);
      whole ? store(row, square[r]) : store(row, square[r], columns);
    }
  } else {
    // Staged rows are padded to whole vectors.
    DILCONV_UNROLL
    for (int r = 0; r < kCount; ++r) square[r] = r < rows ? load(step_on(staged, pitch)) : V{};
    transpose(square);
    DILCONV_UNROLL
    for (int c = 0; c < kCount; ++c) {
      if (c >= columns) break;
      write<How>(step_on(tensor, column_stride), stride, square[c], rows);
    }
  }
}

template <class Stored, class Real>
void copy_along_rows(Stored* tensor, Real* staged, const Patch patch) {
  constexpr int kCount = kLanes<Real>;
  for (Index c = 0; c < patch.columns; c += kCount) {
    const int columns = std::min<Index>(kCount, patch.columns - c);
    for (Index r = 0; r < patch.rows; r += kCount) {
      // A last square that overlaps the one before it is quicker than a partial one.
      if (r > 0 && patch.row_stride == 1) r = std::min(r, patch.rows - kCount);
      const int rows = std::min<Index>(kCount, patch.rows - r);
      Stored* from = tensor + r * patch.row_stride + c * patch.column_stride;
      Real* to = staged + r * patch.pitch + c;
      // Hardware prefetchers follow neither this many streams nor such short ones.
      if (patch.column_stride >= 4 * kCount) {
        const Stored* next = r + kCount < patch.rows
                                 ? from + kCount * patch.row_stride
                                 : tensor + patch.next + c * patch.column_stride;
        DILCONV_UNROLL
        for (int i = 0; i < kCount; ++i)
          __builtin_prefetch(step_on(next, patch.column_stride) + kCount - 1);
      }
      if (sizeof(Stored) == 4 && patch.row_stride == 2 && rows == kCount && columns == kCount) {
        copy_square<Access::alternate>(from, to, patch, kCount, kCount);
      } else if (patch.row_stride != 1) {
        copy_square<Access::strided>(from, to, patch, rows, columns);
      } else if (rows == kCount && columns == kCount) {
        copy_square<Access::whole>(from, to, patch, kCount, kCount);
      } else {
        copy_square<Access::part>(from, to, patch, rows, columns);
      }
    }
  }
}

template <class Stored, class Real>
DILCONV_INLINE void copy_patch(Stored* tensor, Real* staged, const Patch& patch) {
  if (patch.column_stride == 1 && patch.row_stride == patch.columns &&
      patch.pitch == patch.columns) {
    return copy_along_columns(tensor, staged, {1, patch.rows * patch.columns, 0, 1, 0, patch.fill});
  }
  const bool transposes = patch.rows > 1 && patch.column_stride != 1 && patch.row_stride != 0 &&
                          std::abs(patch.row_stride) < std::abs(patch.column_stride);
  transposes ? copy_along_rows(tensor, staged, patch) : copy_along_columns(tensor, staged, patch);
}

template <class Stored>
void load_patch(const void* tensor, RealOf<Stored>* staged, const Patch& patch) {
  copy_patch(static_cast<const Stored*>(tensor), staged, patch);
}

template <class Stored>
void store_patch(void* tensor, const RealOf<Stored>* staged, const Patch& patch) {
  copy_patch(static_cast<Stored*>(tensor), staged, patch);
}

template <class Real>
void zero(Real* values, Index rows, Index pitch, Index count) {
  Vec<Real> zeros{};
  // Hides the constant: the compiler would call memset, which is slow on these short rows.
  asm("" : "+m"(zeros));
  for (Index r = 0; r < rows; ++r, values += pitch) {
    Index c = 0;
    for (; c + kLanes<Real> <= count; c += kLanes<Real>) store(values + c, zeros);
    if (c < count) store(values + c, zeros, static_cast<int>(count - c));
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
