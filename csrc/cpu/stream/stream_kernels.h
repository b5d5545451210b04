// The vector kernels of a stream, as one table per instruction set and element type.
//
// Signals are time-major: a frame holds all the values of one moment. A kernel computes a run of
// rows, and is given where each of its taps finds the first of them.
#pragma once

#include <span>

#include "core/plan.h"

namespace dilconv::cpu::stream {

// Row r starts r * step elements after `data`. A step of 0 repeats one frame.
struct Rows {
  void* data;
  Index step;
};

// `depth` consecutive elements, from `offset` on, of the rows of one tap.
struct Segment {
  Index tap, offset, depth;
};

// Weights in panels of `panel` columns, the last one rounded up to whole vectors. Each panel has a
// row of biases and then `depth` rows of weights.
struct Panels {
  const void* data;
  Index depth, columns;
};

// result = bias + the segments, end to end, times the weights + side.
struct Product {
  const Rows* taps;
  std::span<const Segment> segments;
  Panels weights;
  Rows side;  // null for none, as a depthwise product always has
  Rows result;
  Index rows;
};

// Copies `count` elements of a tap's frame, or with `repeat` its one element that many times.
struct Move {
  Index tap, from, to, count;
  bool repeat;
};

// f(a, b) for each element. Those from `abs` on ignore b.
enum class Function {
  add,
  subtract,
  subtract_from,
  multiply,
  divide,
  divide_into,
  maximum,
  minimum,
  leaky_relu,  // b is the slope
  elu,         // b scales the negative side
  keep,        // a where b is not 0, and 0 elsewhere
  power,
  abs,
  square,
  sqrt,
  exp,
  log,
  log1p,
  sin,
  cos,
  tanh,
  sigmoid,
  silu,
  gelu,
  hardswish,
};
constexpr int kFunctions = static_cast<int>(Function::hardswish) + 1;

// `result` may be `a` itself.
struct Map {
  Rows a, b, result;
  Index rows, width;
};

// A tensor outside the stream: cell c of frame t is at cells[c] + t * step.
struct Strided {
  void* data;
  const Index* cells;
  Index step;
};

struct StreamKernels {
  Index lanes, panel;
  void (*multiply)(const Product&);
  // Each column has its own elements: a segment is one row of weights, and `columns` wide.
  void (*multiply_depthwise)(const Product&);
  void (*gather)(const Rows* taps, std::span<const Move>, Rows result, Index rows);
  void (*map[kFunctions])(const Map&);
  void (*accumulate)(Rows terms, double* sums, Rows result, Index rows, Index width);
  void (*ramp)(double start, double slope, Index first, void* result, Index rows);
  void (*read)(const Strided& tensor, Rows frames, Index rows, Index width);
  void (*write)(const Strided& tensor, Rows frames, Index rows, Index width);
};

// `dtype` is float32 or float64.
StreamKernels stream_kernels(Isa isa, DType dtype);

using KernelsOf = StreamKernels(DType dtype);

}  // namespace dilconv::cpu::stream

// Each target's share of stream::stream_kernels.
namespace dilconv::cpu {
namespace generic {
stream::KernelsOf stream_kernels;
}
namespace avx2 {
stream::KernelsOf stream_kernels;
}
namespace avx512 {
stream::KernelsOf stream_kernels;
}
namespace neon {
stream::KernelsOf stream_kernels;
}
}  // namespace dilconv::cpu
