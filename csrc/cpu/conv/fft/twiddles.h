// The FFT that tiles take, and its constants.
//
// A line of N reals is a polynomial, which is evaluated at the N / 2 roots of t^(N/2) = i. They are
// half of the roots of t^N = -1, and the others are their conjugates. So the line's two halves are
// the real and imaginary parts of one complex FFT, nothing is unpacked, and no point is special.
// The roots stay in the order in which halving finds them.
//
// A complex product takes three real ones. With a + bi for an input's value at a root, c + di for a
// weight's and e + fi for an output gradient's, the three points of that root hold
//   inputs    a - b   -a - b   b
//   weights   c       d        c + d     (times 2 / N)
//   outputs   e       f        e + f
// and are then multiplied as Winograd's are.
#pragma once

#include "cpu/conv/tiled/tile_kernels.h"

namespace dilconv::cpu::fft {

struct Twiddle {
  float real, imaginary;
};

// A binary tree whose root is entry 1. An entry w splits t^2n - w^2 into t^n - w and t^n + w, which
// its two children split further. Every length reads the same tree, to its own depth.
const Twiddle* twiddles();

constexpr Index points(Index length) { return length / 2 * 3; }

}  // namespace dilconv::cpu::fft
