// What window reductions and scans compute.
//
// Problems arrive validated: no size is zero, strides and base dilations are below 2^31, and every
// size, span and padding is below 2^50. Tensors are dense, with axes listed in memory order. Those
// that are written overlap nothing and start out uninitialised.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "core/types.h"

namespace dilconv {

// The last two are bitwise, and for integers only. Booleans are reduced by max and min.
enum class Reducer { sum, prod, max, min, all, any };

// The inputs first, first + WindowAxis::step, and so on.
struct Reads {
  Index first = 0;
  Index count = 0;
};

// Tap t of output o looks at position o * stride + t * dilation - pad, and input i lies at
// position i * base.
struct WindowAxis {
  Index input = 1;
  Index output = 1;
  Index taps = 1;
  Index stride = 1;
  Index dilation = 1;
  Index base = 1;
  Index pad = 0;
  // Every period-th tap meets an input, `step` inputs after the last.
  Index period = 1;
  Index step = 1;
  Index step_inverse = 0;  // modulo period

  static WindowAxis make(Index input, Index output, Index taps, Index stride, Index dilation,
                         Index base, Index pad) {
    const Index common = std::gcd(dilation, base);
    const Index period = base / common, step = dilation / common;
    // Euclid's algorithm, keeping factor * step = value modulo period.
    Index value = period, factor = 0, next_value = step % period, next_factor = 1;
    while (next_value != 0) {
      const Index quotient = value / next_value;
      value = std::exchange(next_value, value - quotient * next_value);
      factor = std::exchange(next_factor, factor - quotient * next_factor);
    }
    return {input, output, taps, stride, dilation, base, pad, period, step, factor};
  }

  // Its windows list the outputs of this axis that read each input.
  WindowAxis transposed() const {
    return make(output, input, taps, base, dilation, stride, (taps - 1) * dilation - pad);
  }

  bool is_identity() const {
    return input == output && taps == 1 && pad == 0 && (stride == base || input == 1);
  }

  DILCONV_HOST_DEVICE Index most_reads() const { return ceil_div(taps, period); }

  DILCONV_HOST_DEVICE Reads reads(Index o) const {
    Index origin = o * stride - pad, candidates = taps;
    if (base > 1) {
      const Index common = base / period;
      if (origin % common != 0) return {};
      Index tap = -(origin / common % period) * step_inverse % period;
      if (tap < 0) tap += period;
      if (tap >= taps) return {};
      origin = (origin + tap * dilation) / base;
      candidates = ceil_div(taps - tap, period);
    }
    const Range live = steps_inside(origin, step, candidates, input);
    return live.empty() ? Reads{} : Reads{origin + live.begin * step, live.size()};
  }

  // The inputs from the first to the last position that `outputs` look at.
  Range hull(Range outputs) const {
    const Index first = outputs.begin * stride - pad;
    const Index last = (outputs.end - 1) * stride - pad + (taps - 1) * dilation;
    const Index begin = std::clamp<Index>(ceil_div(first, base), 0, input);
    return {begin, std::clamp<Index>(floor_div(last, base) + 1, begin, input)};
  }

  // A long window's result from two running reductions over `length` inputs, which restart every
  // most_reads() steps: suffixes at positions [0, length) and prefixes at [length, 2 * length).
  // A whole block's last prefix must hold the identity. Returns the positions and their distance.
  DILCONV_HOST_DEVICE Reads block_reads(Reads window, Index length, Index& distance) const {
    const Index last = window.first + (window.count - 1) * step;
    distance = length + last - window.first;
    if (window.count == 0) return {};
    const Index most = most_reads(), row = window.first / step % most;
    if (window.count == most || row + window.count > most) return {window.first, 2};
    return {row == 0 ? length + last : window.first, 1};
  }
};

// One axis's factor in the divisor of an average: how many of cell i's taps lie in [0, limit).
struct Tally {
  Index origin = 0;
  Index stride = 0;
  Index dilation = 1;
  Index taps = 1;  // below 2^31
  Index limit = 1;

  // At least 1, so that an average of nothing is 0.
  DILCONV_HOST_DEVICE Index at(Index i) const {
    const Index count = steps_inside(origin + i * stride, dilation, taps, limit).size();
    return count > 0 ? count : 1;
  }
};

// An average divides its results, and its gradient its operand. Sums of floats only.
enum class Divide { nothing, operand, result };

// The index of the element at `offset` is offset / channels % cells.
struct Indexing {
  Index channels = 1;
  Index cells = 1;
};

struct WindowProblem {
  DType dtype = DType::float32;
  Reducer reducer = Reducer::sum;
  std::vector<WindowAxis> axes;  // at least one
  // Max and min can also give the index of the first extreme element, or of the last NaN, or -1
  // where no element matches the initial value. Both ends of `indexing` lie between axes.
  bool with_indices = false;
  Indexing indexing;
  Divide divide = Divide::nothing;
  double divisor = 1;          // times the tallies
  std::vector<Tally> tallies;  // one per axis when dividing; at most three have several taps

  // The windowed axes, in the order that keeps intermediate results smallest: those that shrink
  // from the outermost in, then those that grow from the innermost out.
  std::vector<int> pass_order() const {
    std::vector<int> order;
    const int rank = static_cast<int>(axes.size());
    for (int a = 0; a < rank; ++a) {
      if (!axes[a].is_identity() && axes[a].output <= axes[a].input) order.push_back(a);
    }
    for (int a = rank - 1; a >= 0; --a) {
      if (axes[a].output > axes[a].input) order.push_back(a);
    }
    return order;
  }
};

// The initial value is one element, or null for the reducer's identity. Indices are int64.
enum WindowBuffer { kWindowOperand, kWindowResult, kWindowInit, kWindowIndices };

// The gradient of max and min: adds each output's value to the input cell that its index names,
// in the order of the outputs. Tensors are (batch, axes..., channels), of a float type. An index
// outside its window may be ignored.
struct ScatterProblem {
  DType dtype = DType::float32;
  Index batch = 1;
  Index channels = 1;
  std::vector<WindowAxis> axes;  // at least one
};

enum ScatterBuffer { kScatterValues, kScatterIndices, kScatterResult };

// A recurrence is result[i] = factors[i] * result[i - 1] + operand[i], from 0, on floats only.
enum class Scan { sum, prod, recurrence };

// Along the middle axis of (outer, length, inner).
struct ScanProblem {
  DType dtype = DType::float32;
  Scan scan = Scan::sum;
  Index outer = 1;
  Index length = 1;
  Index inner = 1;
  bool exclusive = false;
  bool reverse = false;
};

enum ScanBuffer { kScanOperand, kScanResult, kScanFactors };

}  // namespace dilconv
