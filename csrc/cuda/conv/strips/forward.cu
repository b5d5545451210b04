// The forward pass, and so the input gradient, on strips (see strips.cuh).
//
// Activations have any strides; weights are packed as [tap][input][group][output]. A thread keeps
// kOutputs x kCells sums. There is no shared memory and no barrier.
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/packing.h"
#include "cuda/conv/strips/strips.cuh"

namespace dilconv::cuda {
namespace {

template <class T, class Shape>
struct StripForward {
  static constexpr int kThreads = kStripThreads;
  static constexpr bool kMerged = Shape::kAcross != Across::outputs;
  using Sum = Accumulator<T>;
  using Sums = Sum[Shape::kOutputs][Shape::kCells];
  using Weights = Pack<Sum, Shape::kWeights>;

  StripGrid grid;
  std::array<Offset, kAxes> weight_steps;  // from one tap of each axis to the next
  const T* input;
  const Weights* weights;
  FusedStore<T> store;

  // Only int8 comes in quads.
  DILCONV_DEVICE static Offset channel_offset(const Layout& layout, int channel) {
    return sizeof(T) == 1 ? layout.channel_offset(channel) : channel * layout.channel;
  }

  // The taps of the last axis, for one piece, input channel and tap of the first axis.
  DILCONV_DEVICE void accumulate_row(Sums& sums, const Window<T, Shape>& window, int piece_taps,
                                     int x, Offset row, Offset first_weight) const {
    const CompactAxis& axis = grid.g.axes[2];
    DILCONV_NO_UNROLL
    for (int tap = 0; tap < axis.taps; ++tap, x += axis.dilation, first_weight += weight_steps[2]) {
      if (!axis.holds(x)) continue;
      typename Window<T, Shape>::Values inputs;
      window.load(inputs, row + x * grid.g.input.spatial[2]);
      DILCONV_UNROLL
      for (int t = 0; t < Shape::kTaps; ++t) {
        // A zero weight in place of a missing tap would spread NaN.
        if (t > 0 && t >= piece_taps) break;
        const Weights w = weights[first_weight + t * grid.tap_step * weight_steps[1]];
        DILCONV_UNROLL
        for (int k = 0; k < Shape::kOutputs; ++k) {
          DILCONV_UNROLL
          for (int i = 0; i < Shape::kCells; ++i)
            sums[k][i] += w.at[k % Shape::kWeights] * inputs[i + t][k % Shape::kInputs];
        }
      }
    }
  }

  DILCONV_DEVICE void accumulate(Sums& sums, const Strip& strip, const Piece& piece, int group,
                                 int output_block) const {
    const Geometry& g = grid.g;
    const Window<T, Shape> window(grid, strip, piece, input);
    const int channels = kMerged ? 1 : g.in_channels;
    const Offset output_blocks = kMerged ? 1 : grid.output_blocks.value();
    const Offset per_channel = g.groups * output_blocks;
    const Offset first_weight = g.first_tap * per_channel * channels +
                                piece.first * weight_steps[1] + group * output_blocks +
                                output_block;
    DILCONV_NO_UNROLL
    for (int tap = 0; tap < g.axes[0].taps; ++tap) {
      const int z = g.axes[0].source(strip.at[0], tap);
      if (!g.axes[0].holds(z)) continue;
      DILCONV_NO_UNROLL
      for (int c = 0; c < channels; ++c) {
        const Offset row = strip.n * g.input.batch + z * g.input.spatial[0] +
                           channel_offset(g.input, group * channels + c);
        accumulate_row(sums, window, piece.taps, g.axes[2].source(strip.at[2], 0), row,
                       first_weight + tap * weight_steps[0] + c * per_channel);
      }
    }
  }

  DILCONV_DEVICE void finish(const Sums& sums, const Strip& strip, int group,
                             int output_block) const {
    const Geometry& g = grid.g;
    const Offset result = g.first_output + g.output.cell_offset(strip.n, strip.at);
    const Offset side = g.first_side + g.side.cell_offset(strip.n, strip.at);
    DILCONV_UNROLL
    for (int k = 0; k < Shape::kOutputs; k += Shape::kWidth) {
      const int output = output_block * Shape::kWeights + k;
      if (!kMerged && output >= g.out_channels) break;
      const Offset channel = group * g.out_channels + output;
      Sum values[Shape::kCells * Shape::kWidth];
      DILCONV_UNROLL
      for (int i = 0; i < Shape::kCells * Shape::kWidth; ++i)
        values[i] = sums[k + i % Shape::kWidth][i / Shape::kWidth];
      store.template runs<Shape::kWidth>(
          values, Shape::kAcross == Across::packed_groups, [&](int i) {
            return Site<Offset>{
                i < strip.cells, channel,
                result + channel_offset(g.output, channel) + i * grid.spacing * g.output.spatial[1],
                side + channel_offset(g.side, channel) + i * grid.spacing * g.side.spatial[1]};
          });
    }
  }

  DILCONV_DEVICE void operator()(Index block) const {
    const Geometry& g = grid.g;
    int rest = static_cast<int>(block);
    const int output_block = kMerged ? 0 : grid.output_blocks.peel(rest);
    const int group = grid.group(grid.group_blocks.peel(rest));
    const int index = rest * grid.strips_per_block() + (thread_index() >> grid.group_bits);
    const Strip strip = grid.strip<Shape>(index);
    if (group >= g.groups || index >= grid.count || strip.cells == 0) return;
    Sums sums = {};
    for (int start = 0; start < grid.piece_starts(); ++start) {
      for (int first = start; first < g.axes[1].taps; first += Shape::kTaps * grid.tap_step) {
        accumulate(sums, strip, grid.piece<Shape>(first), group, output_block);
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
Load estimate(const StripGrid& grid, double bytes) {
  const Geometry& g = grid.g;
  const double pieces = grid.piece_starts() * grid.pieces_per_start(Shape::kTaps);
  const double crossings = 1.0 * g.axes[0].taps * g.axes[2].taps * g.in_channels;
  const double results = Shape::kOutputs * Shape::kCells;
  const double loads = std::max(Shape::kInputs / Shape::kWidth, 1),
               stores = results / Shape::kWidth;
  const double instructions =
      200 + 3 * results + 7 * stores +
      crossings * (results * g.axes[1].taps +
                   pieces * (2 * loads * Shape::kWindow + 4 * Shape::kTaps + 20));
  const double lines =
      crossings * loads * (Shape::kCells * pieces + g.axes[1].taps) *
          lines_per_load(grid, g.input, g.in_channels, g.axes[2].stride, Shape::kCells, sizeof(T)) +
      stores * lines_per_load(grid, g.output, g.out_channels, 1, Shape::kCells, sizeof(T));
  return {1.0 * count_blocks(grid), std::max(instructions, 4 * lines), bytes};
}

template <class T, class Shape>
Pipeline plan(const StripRequest& request) {
  using Kernel = StripForward<T, Shape>;
  const ConvProblem& p = request.problem;
  Pipeline pipeline = request.pipeline;
  pack_weight(pipeline, p, WeightOrder::tap_in_group_out, Shape::kInputs > 1 ? 1 : Shape::kOutputs);
  for (const Geometry& geometry : as_forward_passes(p)) {
    const auto load = [&](const StripGrid& grid) {
      return estimate<T, Shape>(grid, geometry.elements() * sizeof(T));
    };
    const StripGrid grid = fastest_grid<Shape>(pipeline, geometry, load);
    std::array<Offset, kAxes> weight_steps;
    for (int a = 0; a < kAxes; ++a) {
      weight_steps[a] = Offset(grid.g.axes[a].tap_pitch) * grid.g.in_channels * grid.g.groups *
                        grid.output_blocks.value();
    }
    pipeline.add(load(grid), [=](Buffers& buffers, const Launch& on) {
      launch(Kernel{grid,
                    weight_steps,
                    static_cast<const T*>(buffers[source_buffer(p.pass)]),
                    static_cast<const typename Kernel::Weights*>(buffers[kWeight]),
                    {p, buffers}},
             count_blocks(grid), 0, on.stream);
    });
  }
  return pipeline;
}

}  // namespace

void add_forward_plans(std::vector<Plan>& plans, const StripRequest& request) {
  with_float_or_int8_type(request.problem.dtype, [&]<class T>(T) {
    request.add_plans<T>(plans, [&]<class Shape>(Shape) { return plan<T, Shape>(request); });
  });
}

}  // namespace dilconv::cuda
