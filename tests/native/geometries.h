// Seeded convolution geometries, in families that reach each kind of kernel and its tile edges.
#pragma once

#include "tensor.h"

namespace dilconv::test {

constexpr int kFamilies = 8;

// Sets the rank, batch, groups, channels and axes.
ConvProblem draw_geometry(int family, Random& random);

// A small one whose groups and last axis go by fours, as vector loads need.
ConvProblem draw_aligned_depthwise(Random& random);

// An undilated one: pointwise and deep, a stem, a filter bank, an upsampling or small groups.
ConvProblem draw_ordinary(Random& random);

// One for FFT tiles: a long filter of few channels, a depthwise one, or a wide layer of many taps.
ConvProblem draw_long_kernel(Random& random);

}  // namespace dilconv::test
