// The vector kernels that work on runs of frames, as one table per instruction set and element
// type. Functions of single elements come from cpu/steps.
//
// Signals are time-major: a frame holds all the values of one moment. A kernel computes a run of
// rows, and is given where each of its taps finds the first of them.
#pragma once

#include <array>
#include <span>

#include "cpu/steps/step_kernels.h"

namespace dilconv::cpu::stream {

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

// Copies `count` elements of a tap's frame, which lie `step` apart there, to adjacent places.
struct Move {
  Index tap, from, to, count, step;
};

// A tensor outside the stream: cell c of frame t is at cells[c] + t * step.
struct Strided {
  void* data;
  const Index* cells;
  Index step;
};

// Saved files hold the numbers of these two.
enum class Cell { tanh, relu, gru, lstm };
enum class Extreme { max, min, argmax, argmin };
constexpr int kCells = 4;

constexpr Index gate_count(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

// One step of `rows` independent sequences. Gates are in torch's order, `hidden` values each.
struct CellUpdate {
  Rows given;      // the input's share of the gates
  Rows recurrent;  // the earlier result's share
  Rows before;     // that result
  Rows memory;     // an LSTM's cell state, which is updated
  Rows result;     // may be `before`
  Index rows, hidden;
};

constexpr int kDTypes = static_cast<int>(DType::boolean) + 1;

struct StreamKernels {
  using Transfer = void (*)(const Strided& tensor, Rows frames, Index rows, Index width);

  Index size;  // of an element, in bytes
  Index lanes, panel;
  void (*multiply)(const Product&);
  // Each column has its own elements: a segment is one row of weights, and `columns` wide.
  void (*multiply_depthwise)(const Product&);
  void (*update[kCells])(const CellUpdate&);
  void (*gather)(const Rows* taps, std::span<const Move>, Rows result, Index rows);
  void (*accumulate)(Rows terms, double* sums, Rows result, Index rows, Index width);
  void (*ramp)(double start, double slope, Index first, void* result, Index rows);
  // Each of a result's `width` elements comes from `count` adjacent values.
  void (*extreme)(Extreme, Rows values, Index count, Rows result, Index rows, Index width);
  // Whether each of these adjacent values is so small that no integer rounds to it but itself.
  bool (*are_exact)(const void* values, Index count);
  // By the tensor's dtype.
  std::array<Transfer, kDTypes> read, write;

  // `elements` further on.
  Rows shifted(Rows rows, Index elements) const {
    return {static_cast<std::byte*>(rows.data) + elements * size, rows.step};
  }
};

}  // namespace dilconv::cpu::stream

namespace dilconv::cpu {

DILCONV_IN_EACH_TARGET(const stream::StreamKernels& stream_kernels(DType dtype))

// `dtype` is float32 or float64.
inline const stream::StreamKernels& stream_kernels_for(Isa isa, DType dtype = DType::float32) {
  return DILCONV_ON_TARGET(isa, stream_kernels(dtype));
}

}  // namespace dilconv::cpu
