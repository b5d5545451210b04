// The transforms of fft/twiddles.h. Each lane holds a line of its own, so there are no shuffles.
//
// A pass takes as many levels of halving as fit the registers. The first reads the line and the
// last writes it, or the reverse on the way out; between them the values wait in the scratch.
#pragma once

#include "cpu/conv/product/product_kernel.h"
#include "cpu/conv/tiled/magnitude_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET {

constexpr int kFftLevels = kVectorRegisters == 32 ? 3 : 2;

struct Complex {
  Floats real, imaginary;
};

// (u + w v, u - w v), or its transpose.
template <bool Leaves>
DILCONV_INLINE void butterfly(Complex& u, Complex& v, Floats cosine, Floats sine) {
  if constexpr (Leaves) {
    const Complex d{u.real - v.real, u.imaginary - v.imaginary};
    u = {u.real + v.real, u.imaginary + v.imaginary};
    v = {multiply_add(d.real, cosine, d.imaginary * sine),
         multiply_add(d.imaginary, cosine, -(d.real * sine))};
  } else {
    const Complex t{multiply_add(v.real, cosine, -(v.imaginary * sine)),
                    multiply_add(v.imaginary, cosine, v.real * sine)};
    v = {u.real - t.real, u.imaginary - t.imaginary};
    u = {u.real + t.real, u.imaginary + t.imaginary};
  }
}

// `Levels` levels of the tree, from the one that has `nodes` entries, on `size` complex values.
template <int Levels, bool Leaves, class Coarse, class Fine>
DILCONV_INLINE void fft_pass(const fft::Twiddle* tree, Index size, Index nodes, Coarse& coarse,
                             Fine& fine) {
  constexpr int kRadix = 1 << Levels;
  const Index span = size >> std::countr_zero(std::uint64_t(nodes)), stride = span >> Levels;
  for (Index node = 0; node < nodes; ++node) {
    for (Index at = node * span; at < node * span + stride; ++at) {
      Complex values[kRadix];
      Leaves ? fine.read(values, at, stride) : coarse.read(values, at, stride);
      DILCONV_UNROLL
      for (int step = 0; step < Levels; ++step) {
        const int level = Leaves ? Levels - 1 - step : step, half = kRadix >> (level + 1);
        DILCONV_UNROLL
        for (int pair = 0; pair < kRadix / 2; ++pair) {
          const int child = pair / half, first = child * 2 * half + pair % half;
          const fft::Twiddle& w = tree[((nodes + node) << level) + child];
          butterfly<Leaves>(values[first], values[first + half], splat(w.real), splat(w.imaginary));
        }
      }
      Leaves ? coarse.write(values, at, stride) : fine.write(values, at, stride);
    }
  }
}

// The three places where a line can be. Each reads and writes the values at + k * stride.

struct FftScratch {
  float* data;

  template <int Count>
  DILCONV_INLINE void read(Complex (&values)[Count], Index at, Index stride) const {
    const float* from = data + 2 * kLanes<float> * at;
    DILCONV_UNROLL
    for (Complex& value : values) {
      const float* pair = step_on(from, 2 * kLanes<float> * stride);
      value = {load(pair), load(pair + kLanes<float>)};
    }
  }
  template <int Count>
  DILCONV_INLINE void write(const Complex (&values)[Count], Index at, Index stride) const {
    float* to = data + 2 * kLanes<float> * at;
    DILCONV_UNROLL
    for (const Complex& value : values) {
      float* pair = step_on(to, 2 * kLanes<float> * stride);
      store(pair, value.real), store(pair + kLanes<float>, value.imaginary);
    }
  }
};

// Only the first `length` cells exist. The others are zeros on the way in, and dropped on the way
// out.
struct FftCells {
  float* data;
  Index step, half, length;
  Ints largest{};

  template <int Count>
  DILCONV_INLINE void read(Complex (&values)[Count], Index at, Index stride) const {
    const float* from = data + at * step;
    DILCONV_UNROLL
    for (Complex& value : values) {
      const float* cell = step_on(from, stride * step);
      value = {at < length ? load(cell) : Floats{},
               at + half < length ? load(cell + half * step) : Floats{}};
      at += stride;
    }
  }
  template <int Count>
  DILCONV_INLINE void write(const Complex (&values)[Count], Index at, Index stride) {
    float* to = data + at * step;
    DILCONV_UNROLL
    for (const Complex& value : values) {
      float* cell = step_on(to, stride * step);
      if (at < length) put(cell, value.real);
      if (at + half < length) put(cell + half * step, value.imaginary);
      at += stride;
    }
  }
  DILCONV_INLINE void put(float* cell, Floats value) {
    store(cell, value);
    largest = larger(largest, magnitudes(value));
  }
};

// The stride is always 1 here.
template <tiled::Transform Kind>
struct FftPoints {
  float* data;
  Index step, ahead;
  float scale;

  template <int Count>
  DILCONV_INLINE void read(Complex (&values)[Count], Index at, Index) const {
    float* from = data + 3 * at * step;
    DILCONV_UNROLL
    for (Complex& value : values) {
      const Floats first = load(next(from)), second = load(next(from)), both = load(next(from));
      value = scaled({first + both, second + both});
    }
  }
  template <int Count>
  DILCONV_INLINE void write(const Complex (&values)[Count], Index at, Index) const {
    float* to = data + 3 * at * step;
    DILCONV_UNROLL
    for (const Complex& value : values) {
      const auto [a, b] = scaled(value);
      constexpr bool kInput = Kind == tiled::kFromInput;
      store(next(to), kInput ? a - b : a);
      store(next(to), kInput ? -(a + b) : b);
      store(next(to), kInput ? b : a + b);
    }
  }
  DILCONV_INLINE float* next(float*& point) const {
    __builtin_prefetch(point + ahead);
    return step_on(point, step);
  }
  DILCONV_INLINE Complex scaled(Complex value) const {
    if constexpr (Kind != tiled::kFromWeight && Kind != tiled::kToWeight) return value;
    return {value.real * scale, value.imaginary * scale};
  }
};

template <int Levels, bool Leaves>
[[gnu::noinline]] bool fft_outer_pass(const fft::Twiddle* tree, FftCells cells,
                                      FftScratch scratch) {
  fft_pass<Levels, Leaves>(tree, cells.half, 1, cells, scratch);
  constexpr std::int32_t kInfinity = 0x7f800000;
  return !Leaves || pick_lane(cells.largest, Larger{}) < kInfinity;
}

template <bool Leaves>
[[gnu::noinline]] void fft_middle_pass(const fft::Twiddle* tree, Index size, Index nodes,
                                       FftScratch scratch) {
  fft_pass<kFftLevels, Leaves>(tree, size, nodes, scratch, scratch);
}

template <tiled::Transform Kind>
DILCONV_INLINE bool fft_line(const fft::Twiddle* tree, FftCells cells, FftPoints<Kind> points,
                             FftScratch scratch) {
  constexpr bool kLeaves = Kind >= tiled::kToWeight;
  const Index size = cells.half, last = size >> kFftLevels;
  const int outer_levels = (std::countr_zero(std::uint64_t(size)) - 1) % kFftLevels + 1;
  const auto outer_pass = outer_levels == 1   ? fft_outer_pass<1, kLeaves>
                          : outer_levels == 2 ? fft_outer_pass<2, kLeaves>
                                              : fft_outer_pass<kFftLevels, kLeaves>;
  if constexpr (kLeaves) {
    fft_pass<kFftLevels, true>(tree, size, last, scratch, points);
    for (Index nodes = last >> kFftLevels; nodes > 1; nodes >>= kFftLevels) {
      fft_middle_pass<true>(tree, size, nodes, scratch);
    }
    return outer_pass(tree, cells, scratch);
  } else {
    outer_pass(tree, cells, scratch);
    for (Index nodes = 1 << outer_levels; nodes < last; nodes <<= kFftLevels) {
      fft_middle_pass<false>(tree, size, nodes, scratch);
    }
    fft_pass<kFftLevels, false>(tree, size, last, scratch, points);
    return true;
  }
}

template <tiled::Transform Kind>
bool fft_transform(const tiled::LineTransform& arguments) {
  constexpr bool kLeaves = Kind >= tiled::kToWeight;
  const tiled::LineTransform lines = arguments;  // A copy cannot alias the values.
  const fft::Twiddle* const tree = fft::twiddles();
  constexpr Index kTile = kProductVectors * kLanes<float>;
  const Index panel = lines.target_panel != 0 ? lines.target_panel : kTile;
  bool finite = true;
  for (Index i = 0; i < lines.lines[0]; ++i) {
    for (Index j = 0; j < lines.lines[1]; ++j) {
      for (Index c = 0; c < lines.vectors * kLanes<float>; c += kLanes<float>) {
        float* const source = const_cast<float*>(lines.source) + i * lines.source_strides[0] +
                              j * lines.source_strides[1] + c;
        float* const target = lines.target + i * lines.target_strides[0] +
                              j * lines.target_strides[1] + c / kTile * panel + c % kTile;
        finite &= fft_line<Kind>(
            tree,
            {kLeaves ? target : source, kLeaves ? lines.target_step : lines.source_step,
             lines.fft_length / 2, lines.length},
            {kLeaves ? source : target, kLeaves ? lines.source_step : lines.target_step,
             lines.ahead != 0 ? kLanes<float> : 0, 2.0f / lines.fft_length},
            {lines.fft_scratch});
      }
    }
  }
  return finite;
}

}  // namespace dilconv::cpu::DILCONV_TARGET
