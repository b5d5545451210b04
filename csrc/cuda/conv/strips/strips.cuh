// What "depthwise" and "narrow" share: register tiles on dilation sub-grids.
//
// A thread owns a strip: kCells outputs along one axis, a dilation apart, for kOutputs channels of
// one group. Neighbouring taps of that axis then read the same inputs one place on, so a piece of
// kTaps taps needs only kCells + kTaps - 1 loads. Lanes run along whatever is contiguous in memory:
// the last axis, or in channels-last the groups.
#pragma once

#include "cuda/conv/geometry.h"
#include "cuda/conv/pipeline.h"
#include "cuda/divisor.cuh"

namespace dilconv::cuda {

// The weight gradient also keeps sums for kCrossTaps taps of the other two axes.
template <int kOutputsT, int kCellsT, int kTapsT, int kCrossTapsT>
struct StripShape {
  static constexpr int kOutputs = kOutputsT, kCells = kCellsT, kTaps = kTapsT;
  static constexpr int kCrossTaps = kCrossTapsT;
  static constexpr int kWindow = kCells + kTaps - 1;
};

// Calls visit(StripShape<...>{}) for each one that is compiled for T.
template <class T, class Visit>
void for_each_strip_shape(Visit visit) {
  visit(StripShape<1, 4, 3, 9>{});
  visit(StripShape<sizeof(T) == 8 ? 4 : 8, 4, 3, 3>{});
  if constexpr (std::is_same_v<Accumulator<T>, float>) {
    visit(StripShape<1, 8, 3, 9>{});
    visit(StripShape<1, 8, 7, 7>{});
    visit(StripShape<4, 8, 3, 3>{});
  }
}

constexpr int kStripThreads = 128;

struct Strip {
  int n;
  int at[kAxes];  // its first output
  int cells;      // those inside the output; may be 0
};

// Taps first, first + tap_step, ... of the strip's axis.
struct Piece {
  int first, taps;
};

struct StripGrid {
  Geometry g;    // with its axes reordered so that strips lie along axes[1]
  int spacing;   // between the outputs of a strip
  int tap_step;  // between the taps of a piece, which move the input as far as `spacing` does
  int count;
  int group_bits;  // the low bits of a thread's index pick its group, the others its strip
  Divisor inner, remainders, runs, outer, output_blocks, group_blocks;

  DILCONV_HOST_DEVICE int strips_per_block() const { return kStripThreads >> group_bits; }

  // A chain of pieces starts at each of the first taps.
  DILCONV_HOST_DEVICE int piece_starts() const { return std::min(tap_step, g.axes[1].taps); }
  int pieces_per_start(int piece_taps) const {
    return static_cast<int>(ceil_div(g.axes[1].taps, piece_taps * tap_step));
  }

  DILCONV_DEVICE int group(int group_block) const {
    return (group_block << group_bits) + (thread_index() & ((1 << group_bits) - 1));
  }

  template <class Shape>
  DILCONV_DEVICE Strip strip(int index) const {
    Strip s;
    s.at[2] = inner.peel(index);
    s.at[1] = remainders.peel(index);
    s.at[1] += runs.peel(index) * spacing * Shape::kCells;
    s.at[0] = outer.peel(index);
    s.n = index;
    s.cells = 0;
    DILCONV_UNROLL
    for (int i = 0; i < Shape::kCells; ++i) s.cells += s.at[1] + i * spacing < g.axes[1].output;
    return s;
  }

  template <class Shape>
  DILCONV_DEVICE Piece piece(int first) const {
    int taps = 0;
    DILCONV_UNROLL
    for (int t = 0; t < Shape::kTaps; ++t) taps += first + t * tap_step < g.axes[1].taps;
    return {first, taps};
  }
};

// The inputs that one piece of a strip reads along any line of the strips' axis. A place in the
// padding points at a zero and ignores the line, so that loads need no test.
template <class T, class Shape>
class Window {
 public:
  DILCONV_DEVICE Window(const StripGrid& grid, const Strip& strip, const Piece& piece,
                        const T* input) {
    const CompactAxis& axis = grid.g.axes[1];
    const int first = axis.source(strip.at[1], piece.first), step = grid.spacing * axis.stride;
    DILCONV_UNROLL
    for (int i = 0; i < Shape::kWindow; ++i) {
      const bool live = axis.holds(first + i * step);
      starts_[i] = live ? input + (first + i * step) * grid.g.input.spatial[1] : zero<T>();
      scales_[i] = live ? sizeof(T) : 0;
    }
  }

  DILCONV_DEVICE void load(Accumulator<T> (&values)[Shape::kWindow], Offset line) const {
    DILCONV_UNROLL
    for (int i = 0; i < Shape::kWindow; ++i)
      values[i] = widen(load_scaled(starts_[i], line, scales_[i]));
  }

 private:
  const T* starts_[Shape::kWindow];
  std::uint32_t scales_[Shape::kWindow];
};

// The grids that differ in the axis of their strips.
std::vector<StripGrid> strip_grids(const Geometry& geometry, int outputs, int cells);

// How many 128-byte lines a warp's load of one element a lane touches, roughly.
double lines_per_load(const StripGrid& grid, const Layout& layout, int channels, int stride,
                      int cells, int element_bytes);

// A plan to be completed with each shape that suits its algorithm.
struct StripRequest {
  bool depthwise;
  ConvProblem problem;
  Pipeline pipeline;
  std::string note;

  template <class Shape>
  bool suits() const {
    return depthwise == (Shape::kOutputs == 1);
  }

  template <class Shape>
  Plan finish(const Pipeline& completed) const {
    using std::to_string;
    return completed.finish(depthwise ? "depthwise" : "narrow", to_string(Shape::kOutputs) + "x" +
                                                                    to_string(Shape::kCells) + "x" +
                                                                    to_string(Shape::kTaps) + note);
  }
};

// The grid for which `load` promises the least time.
template <class Shape, class Estimate>
StripGrid fastest_grid(const Pipeline& pipeline, const Geometry& geometry, Estimate load) {
  return std::ranges::min(strip_grids(geometry, Shape::kOutputs, Shape::kCells), {},
                          [&](const StripGrid& grid) { return pipeline.seconds(load(grid)); });
}

void add_forward_plans(std::vector<Plan>& plans, const StripRequest& request);
void add_weight_grad_plans(std::vector<Plan>& plans, const StripRequest& request);

}  // namespace dilconv::cuda
