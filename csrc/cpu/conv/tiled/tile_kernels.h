// The vector kernels of the algorithms that transform tiles: one table per instruction set.
#pragma once

#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu::tiled {

// Winograd's, along one axis.
constexpr int kFewestPoints = 3, kMostPoints = 8;
// The FFT's, which are powers of two.
constexpr int kShortestFft = 32, kLongestFft = 8192;

// Into the domain, where a convolution is one product at each point, and out of it. The last two
// are the two before them, transposed.
enum Transform { kFromInput, kFromWeight, kFromOutput, kToWeight, kToOutput, kTransforms };

// A one-axis transform of lines[0] x lines[1] lines, each `vectors` wide. A line's values are all
// loaded before any is stored, so it may run in place.
struct LineTransform {
  const float* source;
  float* target;
  Index source_step, target_step;  // along the line
  Index lines[2], source_strides[2], target_strides[2];
  Index vectors;
  // From the side in the domain to what the next call will touch, or 0 to fetch nothing.
  Index ahead = 0;
  // For kFromWeight and kFromOutput: if not 0, the target is cut into a Product's panels.
  Index target_panel = 0;
  // For an FFT: its length, that of a line outside the domain, and room for `fft_length` vectors.
  Index fft_length = 0, length = 0;
  float* fft_scratch = nullptr;
};

// False when a transform out of the domain produced a non-finite value.
using TransformKernel = bool (*)(const LineTransform&);

// The bits of an absolute value. As integers they order as the values do, with NaN above infinity.
using Magnitude = std::int32_t;

struct Extremes {
  Magnitude least, most;
};

constexpr int kSlidingOutputs = 8;

// c[i] (+)= the sum over k < depth of a[k] * b[i + k], for i < count. All are adjacent vectors. `b`
// counts as zero outside `live`, and must be zero for kSlidingOutputs - 1 vectors on either side.
struct SlidingProduct {
  const float *a, *b;
  float* c;
  Index count, depth;
  Range live;
  bool accumulate;
  Index repeats, a_repeat, b_repeat, c_repeat;  // so many such products, this far apart
};

struct TileKernels {
  // By kind, number of points and length outside the domain.
  TransformKernel winograd[kTransforms][kMostPoints + 1][kMostPoints + 1] = {};
  // kToOutput of F(2,2) and F(2,3) by their number of points, on int32 sums, which they halve.
  TransformKernel halving[5] = {};
  TransformKernel fft[kTransforms] = {};
  void (*slide_product)(const SlidingProduct&) = nullptr;

  // The next two write whole vectors, and read the cells or columns that go with them.
  // target[i] is the largest magnitude among `vectors` of cell i and, if it `merges`, itself.
  void (*measure_cells)(Magnitude* target, const float* cells, Index count, Index pitch,
                        Index vectors, bool merges) = nullptr;
  // target[i] is the largest magnitude in column i of floats or Magnitudes. It may be the first
  // row.
  void (*measure_columns)(Magnitude* target, const void* source, Index rows, Index pitch,
                          Index count) = nullptr;
  Extremes (*extremes)(const Magnitude*, Index rows, Index pitch, Index count) = nullptr;
};

}  // namespace dilconv::cpu::tiled

namespace dilconv::cpu {

DILCONV_IN_EACH_TARGET(const tiled::TileKernels& tile_kernels())

inline const tiled::TileKernels& tile_kernels_for(Isa isa) {
  return DILCONV_ON_TARGET(isa, tile_kernels());
}

}  // namespace dilconv::cpu
