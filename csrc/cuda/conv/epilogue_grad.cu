// The activation's gradient and the bias's, in one pass. Any strides; 64-bit offsets.
//
// Axes that all three tensors can walk as one are merged. A warp keeps to a few channels, as many
// as lie side by side in memory, and takes runs of kRun cells a lane along the last axis.
#include "cuda/conv/activations.cuh"
#include "cuda/conv/backend.h"
#include "cuda/conv/geometry.h"
#include "cuda/conv/reduction.cuh"
#include "cuda/divisor.cuh"

namespace dilconv::cuda {
namespace {

constexpr int kBlock = 128;
constexpr int kRun = 8;

struct Offsets {
  Index grad = 0, saved = 0, result = 0;

  DILCONV_HOST_DEVICE Offsets plus(Index count, const Offsets& step) const {
    return {grad + count * step.grad, saved + count * step.saved, result + count * step.result};
  }
  bool operator==(const Offsets&) const = default;
};

struct Walk {
  int rank = 1;
  Index size[kAxes + 1] = {1};  // innermost first, ending with the batch
  Offsets step[kAxes + 1];

  void append(Index count, const Offsets& stride) {
    if (count == 1) return;
    Index& last = size[rank - 1];
    if (last == 1) step[rank - 1] = stride;
    if (Offsets{}.plus(last, step[rank - 1]) == stride) {
      last *= count;
    } else {
      size[rank] = count;
      step[rank++] = stride;
    }
  }
};

struct Tiling {
  Walk walk;
  Offsets channel_step;
  int channel_bits;
  Index channels, channel_blocks, runs_per_row, runs, parts;
};

template <class T>
struct EpilogueGrad {
  static constexpr int kThreads = kBlock;
  using Sum = Accumulator<T>;

  Tiling t;
  Activation activation;
  Sum negative_slope;
  const T *grad, *saved;
  T* result;
  Sum* sums;

  DILCONV_DEVICE Sum take_run(Index run, Index channel, int cell_lane) const {
    const int cell_lanes = kWarp >> t.channel_bits;
    const Index first = peel(run, t.runs_per_row) * kRun * cell_lanes + cell_lane;
    Offsets start = Offsets{}.plus(channel, t.channel_step).plus(first, t.walk.step[0]);
    for (int a = 1; a < t.walk.rank; ++a)
      start = start.plus(peel(run, t.walk.size[a]), t.walk.step[a]);
    const auto live = [&](int i) { return first + i * cell_lanes < t.walk.size[0]; };
    const auto at = [&](int i) { return start.plus(i * cell_lanes, t.walk.step[0]); };
    const bool activated = activation != Activation::none;
    T grads[kRun], saves[kRun];
    DILCONV_UNROLL
    for (int i = 0; i < kRun; ++i) {
      grads[i] = live(i) ? grad[at(i).grad] : T{};
      saves[i] = live(i) && activated ? saved[at(i).saved] : T{};
    }
    Sum sum = 0;
    DILCONV_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const Sum value = backpropagate(activation, negative_slope, widen(saves[i]), widen(grads[i]));
      if (live(i) && result) result[at(i).result] = narrow<T>(value);
      sum += value;
    }
    return sum;
  }

  DILCONV_DEVICE void operator()(Index block) const {
    Index part = block * (kThreads / kWarp) + thread_index() / kWarp;
    Index cell_lane = thread_index() % kWarp;
    const Index channel =
        (peel(part, t.channel_blocks) << t.channel_bits) + peel(cell_lane, 1 << t.channel_bits);
    const bool live = part < t.parts && channel < t.channels;
    LongSum<Sum> sum;
    for (Index run = part; live && run < t.runs; run += t.parts) {
      sum.add(take_run(run, channel, static_cast<int>(cell_lane)));
    }
    const Sum total = sum_over_lanes(sum.total(), t.channel_bits);
    if (live && cell_lane == 0) sums[part * t.channels + channel] = total;
  }
};

Tiling tile(const EpilogueGradProblem& p, const Pipeline& pipeline) {
  Tiling t;
  for (int a = kAxes - 1; a >= 0; --a) {
    t.walk.append(p.size[a], {p.grad.spatial[a], p.saved.spatial[a], p.result.spatial[a]});
  }
  t.walk.append(p.batch, {p.grad.batch, p.saved.batch, p.result.batch});
  t.channel_step = {p.grad.channel, p.saved.channel, p.result.channel};
  const Strides& leading = p.activation == Activation::none ? p.grad : p.result;
  t.channel_bits =
      channels_are_innermost(leading, p.channels, p.size) ? shift_to_hold(p.channels, kWarp) : 0;
  t.channels = p.channels;
  t.channel_blocks = ceil_div(p.channels, 1 << t.channel_bits);
  t.runs = t.runs_per_row = ceil_div(t.walk.size[0], kRun * kWarp >> t.channel_bits);
  for (int a = 1; a < t.walk.rank; ++a) t.runs *= t.walk.size[a];
  t.parts = split_count(pipeline, t.channel_blocks, 128, t.runs, 1);
  return t;
}

}  // namespace

std::vector<Plan> plan_epilogue_grad(const EpilogueGradProblem& p, const Settings& settings) {
  Pipeline pipeline(settings);
  const Tiling t = tile(p, pipeline);
  const Index blocks = ceil_div(t.parts * t.channel_blocks, kBlock / kWarp);
  const double bytes =
      3.0 * p.batch * p.channels * p.size[0] * p.size[1] * p.size[2] * element_size(p.dtype);
  with_float_type(p.dtype, [&]<class T>(T) {
    using Sum = Accumulator<T>;
    const auto sums = pipeline.reserve<Sum>(t.parts * p.channels);
    pipeline.add({1.0 * blocks, 300, bytes}, [=](Buffers& buffers, const Launch& on) {
      launch(EpilogueGrad<T>{t, p.activation, static_cast<Sum>(p.negative_slope),
                             static_cast<const T*>(buffers[kGrad]),
                             static_cast<const T*>(buffers[kSaved]),
                             static_cast<T*>(buffers[kResult]), sums.in(on)},
             blocks, 0, on.stream);
    });
    const DType bias_type = p.dtype == DType::float64 ? p.dtype : DType::float32;
    add_totals(pipeline, {t.parts, p.channels, 1, {1, 1, 1}, {.batch = 1}, bias_type}, sums.offset,
               kBiasGrad);
  });
  return {pipeline.finish("direct")};
}

}  // namespace dilconv::cuda
