// The forward pass, and so the input gradient, on strips (see strips.cuh).
//
// Activations have any strides; weights are packed as [tap][input][group][output]. A thread keeps
// kOutputs x kCells sums. There is no shared memory and no barrier.
#include "cuda/epilogue.cuh"
#include "cuda/packing.h"
#include "cuda/strips/strips.cuh"

namespace dilconv::cuda {
namespace {

template <class T, class Shape>
struct StripForward {
  static constexpr int kThreads = kStripThreads;
  using Sum = Accumulator<T>;
  using Sums = Sum[Shape::kOutputs][Shape::kCells];
  using Weights = Pack<Sum, Shape::kOutputs>;

  StripGrid grid;
  const T* input;
  const Weights* weights;
  FusedStore<T> store;

  // One piece, at one tap of the other axes, over all input channels.
  DILCONV_DEVICE void accumulate(Sums& sums, const Piece& piece, unsigned live, Offset cell,
                                 int group, int tap, int output_block) const {
    const Geometry& g = grid.g;
    const Offset per_channel = g.groups * grid.output_blocks.value();
    const Offset per_tap = per_channel * g.in_channels;
    const Offset per_step = per_tap * grid.tap_step * g.axes[1].tap_pitch;
    Offset first_weight = tap * per_tap + group * grid.output_blocks.value() + output_block;
    DILCONV_NO_UNROLL
    for (int c = 0; c < g.in_channels; ++c, first_weight += per_channel) {
      Sum window[Shape::kWindow];
      grid.load_window(window, input, cell + g.input.channel_offset(group * g.in_channels + c),
                       live);
      Weights w[Shape::kTaps];
      DILCONV_UNROLL
      for (int t = 0; t < Shape::kTaps; ++t) {
        w[t] = weights[first_weight + (t < piece.taps ? t * per_step : 0)];
      }
      DILCONV_UNROLL
      for (int t = 0; t < Shape::kTaps; ++t) {
        // A zero weight in place of a missing tap would spread NaN.
        if (t >= piece.taps) break;
        DILCONV_UNROLL
        for (int k = 0; k < Shape::kOutputs; ++k) {
          DILCONV_UNROLL
          for (int i = 0; i < Shape::kCells; ++i) sums[k][i] += w[t].at[k] * window[i + t];
        }
      }
    }
  }

  DILCONV_DEVICE void finish(const Sums& sums, const Strip& strip, int group,
                             int output_block) const {
    const Geometry& g = grid.g;
    const Offset result = g.first_output + g.output.cell_offset(strip.n, strip.at);
    const Offset side = g.side.cell_offset(strip.n, strip.at);
    DILCONV_UNROLL
    for (int k = 0; k < Shape::kOutputs; ++k) {
      const int output = output_block * Shape::kOutputs + k;
      if (output >= g.out_channels) break;
      const Offset channel = group * g.out_channels + output;
      store(sums[k], [&](int i) {
        return Site<Offset>{
            i < strip.cells, channel,
            result + g.output.channel_offset(channel) + i * grid.spacing * g.output.spatial[1],
            side + g.side.channel_offset(channel) + i * grid.spacing * g.side.spatial[1]};
      });
    }
  }

  DILCONV_DEVICE void operator()(Index block) const {
    const Geometry& g = grid.g;
    int rest = static_cast<int>(block);
    const int output_block = grid.output_blocks.peel(rest);
    const int group = grid.group(grid.group_blocks.peel(rest));
    const int index = rest * grid.strips_per_block() + (thread_index() >> grid.group_bits);
    const Strip strip = grid.strip<Shape>(index);
    if (group >= g.groups || index >= grid.count || strip.cells == 0) return;
    Sums sums = {};
    for (int start = 0; start < grid.piece_starts(); ++start) {
      for (int first = start; first < g.axes[1].taps; first += Shape::kTaps * grid.tap_step) {
        const Piece piece = grid.piece<Shape>(first);
        const unsigned live = grid.live_places<Shape>(strip, piece);
        int at[kAxes] = {0, g.axes[1].source(strip.at[1], first), 0};
        for (int t0 = 0; live && t0 < g.axes[0].taps; ++t0) {
          at[0] = g.axes[0].source(strip.at[0], t0);
          if (!g.axes[0].holds(at[0])) continue;
          DILCONV_NO_UNROLL
          for (int t2 = 0; t2 < g.axes[2].taps; ++t2) {
            at[2] = g.axes[2].source(strip.at[2], t2);
            if (!g.axes[2].holds(at[2])) continue;
            const int tap = g.first_tap + t0 * g.axes[0].tap_pitch + first * g.axes[1].tap_pitch +
                            t2 * g.axes[2].tap_pitch;
            accumulate(sums, piece, live, g.input.cell_offset(strip.n, at), group, tap,
                       output_block);
          }
        }
      }
    }
    finish(sums, strip, group, output_block);
  }
};

Index count_blocks(const StripGrid& grid) {
  return ceil_div(grid.count, grid.strips_per_block()) * grid.group_blocks.value() *
         grid.output_blocks.value();
}

// A multiprocessor issues an instruction for each of a block's four warps in a cycle, but serves
// only one line from its cache.
template <class T, class Shape>
Load estimate(const StripGrid& grid) {
  const Geometry& g = grid.g;
  const double pieces = grid.piece_starts() * grid.pieces_per_start(Shape::kTaps);
  const double crossings = 1.0 * g.axes[0].taps * g.axes[2].taps * g.in_channels;
  const double results = Shape::kOutputs * Shape::kCells;
  const double instructions = 100 + 10 * results +
                              crossings * (results * g.axes[1].taps +
                                           pieces * (4 * Shape::kWindow + 4 * Shape::kTaps + 20));
  const double lines =
      crossings * (Shape::kCells * pieces + g.axes[1].taps) *
          lines_per_load(grid, g.input, g.in_channels, g.axes[2].stride, Shape::kCells, sizeof(T)) +
      results * lines_per_load(grid, g.output, g.out_channels, 1, Shape::kCells, sizeof(T));
  return {1.0 * count_blocks(grid), std::max(instructions, 4 * lines), g.elements() * sizeof(T)};
}

template <class T, class Shape>
Plan plan(const StripRequest& request) {
  using Kernel = StripForward<T, Shape>;
  const ConvProblem& p = request.problem;
  Pipeline pipeline = request.pipeline;
  pack_weight(pipeline, p, WeightOrder::tap_in_group_out, Shape::kOutputs);
  for (const Geometry& geometry : as_forward_passes(p)) {
    const StripGrid grid = fastest_grid<Shape>(pipeline, geometry, estimate<T, Shape>);
    pipeline.add(estimate<T, Shape>(grid), [=](Buffers& buffers, const Launch& on) {
      launch(Kernel{grid,
                    static_cast<const T*>(buffers[source_buffer(p.pass)]),
                    static_cast<const typename Kernel::Weights*>(buffers[kWeight]),
                    {p, buffers}},
             count_blocks(grid), 0, on.stream);
    });
  }
  return request.finish<Shape>(pipeline);
}

}  // namespace

void add_forward_plans(std::vector<Plan>& plans, const StripRequest& request) {
  with_float_or_int8_type(request.problem.dtype, [&]<class T>(T) {
    for_each_strip_shape<T>([&]<class Shape>(Shape) {
      if (request.suits<Shape>()) plans.push_back(plan<T, Shape>(request));
    });
  });
}

}  // namespace dilconv::cuda
