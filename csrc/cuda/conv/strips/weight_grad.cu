// The weight gradient on strips (see strips.cuh). Any strides.
//
// A thread keeps kWeights x kCrossTaps x kTaps sums for one input channel while it walks over many
// strips, so a depthwise kernel of up to 7x7 or 3x3x3 taps reads its data once. The blocks for the
// further taps and channels of larger ones are neighbours, and find the same data in the cache.
// Each block's sums are one part.
#include "cuda/conv/reduction.cuh"
#include "cuda/conv/strips/strips.cuh"

namespace dilconv::cuda {
namespace {

// Bounds the rounding error of a thread's running sums.
constexpr Index kMostSteps = 1024;

struct Schedule {
  Divisor starts, pieces, cross_blocks, channels, inner_taps;
  int splits, steps;  // a thread takes `steps` strips
  Index blocks;
};

template <class T, class Shape>
struct StripWeightGrad {
  static constexpr int kThreads = kStripThreads;
  using Sum = Accumulator<T>;
  using Sums = Sum[Shape::kCrossTaps][Shape::kWeights][Shape::kTaps];
  static constexpr int kTileSums = Shape::kWeights * Shape::kTaps;
  static constexpr int kSharedBytes = kTileSums * kThreads * sizeof(Sum);

  struct Task {
    Piece piece;
    int first_cross_tap, channel, first_output, group;
  };

  StripGrid grid;
  Schedule schedule;
  const T *input, *grad;
  Sum* parts;

  // Calls body(j, t0, t2) for the task's taps of the other two axes.
  template <class Body>
  DILCONV_DEVICE void each_cross_tap(const Task& task, Body body) const {
    int t0 = task.first_cross_tap, t2 = schedule.inner_taps.peel(t0);
    DILCONV_UNROLL
    for (int j = 0; j < Shape::kCrossTaps; ++j) {
      if (t0 >= grid.g.axes[0].taps) break;
      body(j, t0, t2);
      if (++t2 == grid.g.axes[2].taps) t2 = 0, ++t0;
    }
  }

  DILCONV_DEVICE void accumulate(Sums& sums, const Task& task, const Strip& strip) const {
    const Geometry& g = grid.g;
    if (strip.cells == 0) return;
    const Offset first_grad =
        g.output.cell_offset(strip.n, strip.at) + task.group * g.out_channels * g.output.channel;
    // Past either end the last cell or channel is read again, and then not used.
    Sum grads[Shape::kCells][Shape::kOutputs];
    DILCONV_UNROLL
    for (int i = 0; i < Shape::kCells; ++i) {
      const T* cell =
          grad + (first_grad + std::min(i, strip.cells - 1) * grid.spacing * g.output.spatial[1]);
      if constexpr (Shape::kAcross == Across::outputs) {
        DILCONV_UNROLL
        for (int k = 0; k < Shape::kOutputs; ++k) {
          const int output = std::min(task.first_output + k, g.out_channels - 1);
          grads[i][k] = widen(load_scaled(cell, output * g.output.channel, sizeof(T)));
        }
      } else {
        load_strips<Shape::kWidth>(grads[i], cell, 0, g.output.channel, sizeof(T));
      }
    }
    const Window<T, Shape> window(grid, strip, task.piece, input);
    const Offset channel = (task.group * g.in_channels + task.channel) * g.input.channel;
    each_cross_tap(task, [&](int j, int t0, int t2) {
      const int at[kAxes] = {g.axes[0].source(strip.at[0], t0), 0,
                             g.axes[2].source(strip.at[2], t2)};
      if (!g.axes[0].holds(at[0]) || !g.axes[2].holds(at[2])) return;
      typename Window<T, Shape>::Values inputs;
      window.load(inputs, channel + g.input.cell_offset(strip.n, at));
      DILCONV_UNROLL
      for (int i = 0; i < Shape::kCells; ++i) {
        // A zero gradient in place of a missing output would spread NaN.
        if (i >= strip.cells) break;
        DILCONV_UNROLL
        for (int k = 0; k < Shape::kOutputs; ++k) {
          DILCONV_UNROLL
          for (int t = 0; t < Shape::kTaps; ++t)
            sums[j][k % Shape::kWeights][t] += grads[i][k] * inputs[i + t][k % Shape::kInputs];
        }
      }
    });
  }

  // Leaves each group's totals with its first thread.
  DILCONV_DEVICE void sum_over_block(Sum (&sums)[Shape::kWeights][Shape::kTaps]) const {
    sum_over_lanes(sums, grid.group_bits);
    Sum* mine = shared_memory<Sum>() + thread_index();
    DILCONV_UNROLL
    for (int i = 0; i < kTileSums; ++i)
      mine[i * kThreads] = sums[i / Shape::kTaps][i % Shape::kTaps];
    sync_block();
    DILCONV_NO_UNROLL
    for (int other = kWarp; thread_index() < kWarp && other < kThreads; other += kWarp) {
      DILCONV_UNROLL
      for (int i = 0; i < kTileSums; ++i)
        sums[i / Shape::kTaps][i % Shape::kTaps] += mine[i * kThreads + other];
    }
    sync_block();
  }

  DILCONV_DEVICE void write_part(Sums& sums, const Task& task, int part) const {
    const Geometry& g = grid.g;
    const bool writes = task.group < g.groups && thread_index() >> grid.group_bits == 0;
    const Offset per_output = g.weight_taps * g.in_channels;
    const Index first =
        ((Index{part} * g.groups + task.group) * g.out_channels + task.first_output) * per_output;
    each_cross_tap(task, [&](int j, int t0, int t2) {
      sum_over_block(sums[j]);
      const Offset cross_tap = t0 * g.axes[0].tap_pitch + t2 * g.axes[2].tap_pitch;
      DILCONV_UNROLL
      for (int t = 0; t < Shape::kTaps; ++t) {
        const Offset along = task.piece.first + t * grid.tap_step;
        const Offset at = (cross_tap + along * g.axes[1].tap_pitch) * g.in_channels + task.channel;
        DILCONV_UNROLL
        for (int k = 0; k < Shape::kWeights; ++k) {
          if (writes && t < task.piece.taps && task.first_output + k < g.out_channels) {
            parts[first + (k * per_output + at)] = sums[j][k][t];
          }
        }
      }
    });
  }

  DILCONV_DEVICE void operator()(Index block) const {
    int split = static_cast<int>(block);
    Task task;
    const int start = schedule.starts.peel(split);
    task.piece =
        grid.piece<Shape>(start + schedule.pieces.peel(split) * Shape::kTaps * grid.tap_step);
    task.first_cross_tap = schedule.cross_blocks.peel(split) * Shape::kCrossTaps;
    task.channel = schedule.channels.peel(split);
    task.first_output = grid.output_blocks.peel(split) * Shape::kWeights;
    task.group = grid.group(grid.group_blocks.peel(split));
    const Index span = Index{schedule.steps} * grid.strips_per_block();
    const int end = static_cast<int>(std::min<Index>((split + 1) * span, grid.count));
    Sums sums = {};
    if (task.group < grid.g.groups && task.piece.taps > 0) {
      DILCONV_NO_UNROLL
      for (int index = static_cast<int>(split * span) + (thread_index() >> grid.group_bits);
           index < end; index += grid.strips_per_block()) {
        accumulate(sums, task, grid.strip<Shape>(index));
      }
    }
    write_part(sums, task, split);
  }
};

template <class Shape>
Schedule make_schedule(const Pipeline& pipeline, const StripGrid& grid) {
  const Geometry& g = grid.g;
  Schedule s;
  s.starts = Divisor(grid.piece_starts());
  s.pieces = Divisor(grid.pieces_per_start(Shape::kTaps));
  s.cross_blocks = Divisor(ceil_div(g.axes[0].taps * g.axes[2].taps, Shape::kCrossTaps));
  s.channels = Divisor(g.in_channels);
  s.inner_taps = Divisor(g.axes[2].taps);
  const Index tasks = Index{s.starts.value()} * s.pieces.value() * s.cross_blocks.value() *
                      g.in_channels * grid.output_blocks.value() * grid.group_blocks.value();
  const Index steps = ceil_div(grid.count, grid.strips_per_block());
  s.steps = static_cast<int>(
      std::min(ceil_div(steps, split_count(pipeline, tasks, 12, steps, 4)), kMostSteps));
  s.splits = static_cast<int>(ceil_div(steps, s.steps));
  s.blocks = tasks * s.splits;
  return s;
}

template <class T, class Shape>
Load estimate(const StripGrid& grid, const Schedule& schedule, double bytes) {
  const Geometry& g = grid.g;
  const double crossings = 1.0 * g.axes[0].taps * g.axes[2].taps / schedule.cross_blocks.value();
  const double grads = Shape::kOutputs * Shape::kCells;
  const double loads = Shape::kWindow * std::max(Shape::kInputs / Shape::kWidth, 1);
  const double instructions = 60 + 6 * Shape::kWindow + 4 * grads / Shape::kWidth +
                              crossings * (grads * Shape::kTaps + 2 * loads + 15);
  const double lines =
      crossings * loads *
          lines_per_load(grid, g.input, g.in_channels, g.axes[2].stride, Shape::kCells, sizeof(T)) +
      grads / Shape::kWidth *
          lines_per_load(grid, g.output, g.out_channels, 1, Shape::kCells, sizeof(T));
  const double shuffles = 25 * crossings * Shape::kWeights * Shape::kTaps;
  return {1.0 * schedule.blocks, schedule.steps * std::max(instructions, 4 * lines) + shuffles,
          bytes};
}

template <class T, class Shape>
Pipeline plan(const StripRequest& request) {
  using Kernel = StripWeightGrad<T, Shape>;
  Pipeline pipeline = request.pipeline;
  const Geometry geometry = compact(request.problem);
  const auto load = [&](const StripGrid& grid) {
    return estimate<T, Shape>(grid, make_schedule<Shape>(pipeline, grid),
                              geometry.elements() * sizeof(T));
  };
  const StripGrid grid = fastest_grid<Shape>(pipeline, geometry, load);
  const Schedule schedule = make_schedule<Shape>(pipeline, grid);
  const PartialSums sums = weight_sums(request.problem, schedule.splits);
  const auto parts = pipeline.reserve<Accumulator<T>>(sums.parts * sums.size());
  pipeline.add(load(grid), [=](Buffers& buffers, const Launch& on) {
    launch(Kernel{grid, schedule, static_cast<const T*>(buffers[kInput]),
                  static_cast<const T*>(buffers[kOutput]), parts.in(on)},
           schedule.blocks, Kernel::kSharedBytes, on.stream);
  });
  add_totals(pipeline, sums, parts.offset, kWeight);
  return pipeline;
}

}  // namespace

void add_weight_grad_plans(std::vector<Plan>& plans, const StripRequest& request) {
  with_float_type(request.problem.dtype, [&]<class T>(T) {
    request.add_plans<T>(plans, [&]<class Shape>(Shape) { return plan<T, Shape>(request); });
  });
}

}  // namespace dilconv::cuda
