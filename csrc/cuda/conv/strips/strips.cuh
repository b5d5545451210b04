// What "depthwise" and "narrow" share: register tiles on dilation sub-grids.
//
// A thread owns a strip: kCells outputs along one axis, a dilation apart, for kOutputs channels of
// one group. Neighbouring taps of that axis then read the same inputs one place on, so a piece of
// kTaps taps needs only kCells + kTaps - 1 loads. Lanes run along whatever is contiguous in memory:
// the last axis, or in channels-last the groups.
//
// With one channel a group, a thread may instead own the strips of four groups, or of four cells of
// the last axis, which share all of its index arithmetic. Where memory allows, each load and store
// then moves all four.
#pragma once

#include "cuda/conv/geometry.h"
#include "cuda/conv/pipeline.h"
#include "cuda/divisor.cuh"

namespace dilconv::cuda {

// What a thread's kOutputs strips are. Packed ones lie side by side in memory.
enum class Across { outputs, groups, packed_groups, packed_cells };

// The weight gradient also keeps sums for kCrossTaps taps of the other two axes.
template <int kOutputsT, int kCellsT, int kTapsT, int kCrossTapsT,
          Across kAcrossT = Across::outputs>
struct StripShape {
  static constexpr int kOutputs = kOutputsT, kCells = kCellsT, kTaps = kTapsT;
  static constexpr int kCrossTaps = kCrossTapsT;
  static constexpr int kWindow = kCells + kTaps - 1;
  static constexpr Across kAcross = kAcrossT;
  // Strip k reads input k % kInputs and weight k % kWeights, and kWidth of them move at once.
  static constexpr int kInputs = kAcross == Across::outputs ? 1 : kOutputs;
  static constexpr int kWeights = kAcross == Across::packed_cells ? 1 : kOutputs;
  static constexpr int kWidth = kAcross >= Across::packed_groups ? kOutputs : 1;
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
    visit(StripShape<4, 8, 3, 3, Across::groups>{});
    visit(StripShape<4, 4, 3, 3, Across::packed_groups>{});
    visit(StripShape<4, 8, 3, 3, Across::packed_groups>{});
    visit(StripShape<4, 4, 3, 3, Across::packed_cells>{});
    visit(StripShape<4, 8, 3, 3, Across::packed_cells>{});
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
    // `remainders` is the spacing, unless that is so long that no strip has a second cell.
    const int ahead = std::max(g.axes[1].output - s.at[1] + remainders.value() - 1, 0);
    s.cells = std::min(remainders.quotient(ahead), +Shape::kCells);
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

// Reads the values of N strips, which start `line` elements past `start` and lie `step` apart.
// `bytes` is an element's size, or 0 to read `start` itself for all.
template <int kWidth, int N, class T>
DILCONV_DEVICE void load_strips(Accumulator<T> (&values)[N], const T* start, Offset line,
                                Offset step, std::uint32_t bytes) {
  if constexpr (kWidth > 1 && std::is_same_v<T, BFloat16>) {
    // From whole words each takes one instruction.
    using Words = Pack<std::uint32_t, N / 2>;
    const Words run = load_scaled(reinterpret_cast<const Words*>(start), line, bytes);
    DILCONV_UNROLL
    for (int k = 0; k < N; ++k) {
      values[k] = std::bit_cast<float>(k % 2 ? run.at[k / 2] & 0xffff0000 : run.at[k / 2] << 16);
    }
  } else if constexpr (kWidth > 1) {
    const auto run = load_scaled(reinterpret_cast<const Pack<T, N>*>(start), line, bytes);
    DILCONV_UNROLL
    for (int k = 0; k < N; ++k) values[k] = widen(run.at[k]);
  } else {
    DILCONV_UNROLL
    for (int k = 0; k < N; ++k) values[k] = widen(load_scaled(start, line + k * step, bytes));
  }
}

// The inputs that one piece of a strip reads along any line of the strips' axis. A place in the
// padding points at a zero and ignores the line, so that loads need no test.
template <class T, class Shape>
class Window {
 public:
  using Values = Accumulator<T>[Shape::kWindow][Shape::kInputs];

  DILCONV_DEVICE Window(const StripGrid& grid, const Strip& strip, const Piece& piece,
                        const T* input)
      : strip_step_(grid.g.input.channel / Shape::kInputs) {
    const CompactAxis& axis = grid.g.axes[1];
    const int first = axis.source(strip.at[1], piece.first), step = grid.spacing * axis.stride;
    const Offset pitch = grid.g.input.spatial[1];
    DILCONV_UNROLL
    for (int i = 0; i < Shape::kWindow; ++i) {
      const bool live = axis.holds(first + i * step);
      scales_[i] = live ? sizeof(T) : 0;
      starts_[i] = scaled(live ? input : zero<T>(), first * pitch + i * (step * pitch), scales_[i]);
    }
  }

  DILCONV_DEVICE void load(Values& values, Offset line) const {
    DILCONV_UNROLL
    for (int i = 0; i < Shape::kWindow; ++i)
      load_strips<Shape::kWidth>(values[i], starts_[i], line, strip_step_, scales_[i]);
  }

 private:
  const T* starts_[Shape::kWindow];
  std::uint32_t scales_[Shape::kWindow];
  Offset strip_step_;
};

// A depthwise geometry in which `count` groups, or cells of the last axis, count as one. Merged
// groups have `count` output channels, but one input channel that strides over them all.
Geometry merged(Geometry geometry, Across across, int count);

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

  bool suits(Across across, int outputs) const;
  Plan finish(const Pipeline& completed, Across across, int outputs, int cells, int taps) const;

  // Appends plan(shape) for each shape that suits.
  template <class T, class Planner>
  void add_plans(std::vector<Plan>& plans, Planner plan) const {
    const std::size_t first = plans.size();
    for_each_strip_shape<T>([&]<class Shape>(Shape shape) {
      if (!suits(Shape::kAcross, Shape::kOutputs)) return;
      plans.push_back(
          finish(plan(shape), Shape::kAcross, Shape::kOutputs, Shape::kCells, Shape::kTaps));
      if (Shape::kWidth > 1)
        packing(Shape::kAcross, Shape::kWidth).guard(plans.back(), plans[first]);
    });
  }

  RunCondition packing(Across across, int width) const;
};

// The grid for which `load` promises the least time.
template <class Shape, class Estimate>
StripGrid fastest_grid(const Pipeline& pipeline, const Geometry& geometry, Estimate load) {
  const Geometry seen = merged(geometry, Shape::kAcross, Shape::kOutputs);
  return std::ranges::min(strip_grids(seen, Shape::kWeights, Shape::kCells), {},
                          [&](const StripGrid& grid) { return pipeline.seconds(load(grid)); });
}

void add_forward_plans(std::vector<Plan>& plans, const StripRequest& request);
void add_weight_grad_plans(std::vector<Plan>& plans, const StripRequest& request);

}  // namespace dilconv::cuda
