// "direct": any problem, with 64-bit offsets and no reuse beyond the caches.
//
// Forward and input gradient: a thread per result element, in the result's memory order.
// Weight gradient: a warp per weight and part, over just the outputs whose tap misses the padding.
#include "cuda/conv/algorithms.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/reduction.cuh"
#include "cuda/divisor.cuh"

namespace dilconv::cuda {
namespace {

constexpr int kBlock = 128;
// A warp's two scattered loads for each product.
constexpr double kCyclesPerProduct = 6;

template <class T>
struct DirectGather {
  static constexpr int kThreads = kBlock;
  using Sum = Accumulator<T>;

  ConvProblem p;
  Activations from, to;
  bool channels_innermost;
  const T *source, *weight;
  FusedStore<T> store;

  // The source cell that `tap` joins to result cell `i`, or -1.
  DILCONV_DEVICE Index source_cell(const Axis& axis, Index i, Index tap) const {
    if (p.pass == Pass::forward) {
      const Index cell = axis.source(i, tap);
      return cell < axis.input ? cell : -1;
    }
    Index cell = i + axis.pad - tap * axis.dilation;
    if (axis.stride > 1 && peel(cell, axis.stride) != 0) return -1;
    return cell < axis.output ? cell : -1;
  }

  DILCONV_DEVICE Sum gather(Index n, Index channel, const Index (&at)[kAxes]) const {
    const bool forward = p.pass == Pass::forward;
    const Index group = channel / to.channels, first_channel = group * from.channels;
    const Index weight_step = forward ? p.weight.channel : p.weight.batch;
    const Index first_weight =
        forward ? channel * p.weight.batch
                : first_channel * p.weight.batch + channel % to.channels * p.weight.channel;
    LongSum<Sum> sum;
    for (Index t0 = 0; t0 < p.axes[0].taps; ++t0) {
      const Index i0 = source_cell(p.axes[0], at[0], t0);
      for (Index t1 = 0; i0 >= 0 && t1 < p.axes[1].taps; ++t1) {
        const Index i1 = source_cell(p.axes[1], at[1], t1);
        for (Index t2 = 0; i1 >= 0 && t2 < p.axes[2].taps; ++t2) {
          const Index i2 = source_cell(p.axes[2], at[2], t2);
          if (i2 < 0) continue;
          const T* x = source + n * from.strides.batch + i0 * from.strides.spatial[0] +
                       i1 * from.strides.spatial[1] + i2 * from.strides.spatial[2];
          const T* w = weight + first_weight + t0 * p.weight.spatial[0] + t1 * p.weight.spatial[1] +
                       t2 * p.weight.spatial[2];
          for (Index c = 0; c < from.channels; ++c) {
            sum.add(widen(x[from.strides.channel_offset(first_channel + c)]) *
                    widen(w[c * weight_step]));
          }
        }
      }
    }
    return sum.total();
  }

  DILCONV_DEVICE void operator()(Index block) const {
    const Index channels = p.groups * to.channels;
    Index n = block * kThreads + thread_index(), channel = 0, at[kAxes];
    if (channels_innermost) channel = peel(n, channels);
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) at[a] = peel(n, to.size[a]);
    if (!channels_innermost) channel = peel(n, channels);
    if (n >= p.batch) return;
    const auto offset = [&](const Strides& s) {
      return n * s.batch + s.channel_offset(channel) + at[0] * s.spatial[0] + at[1] * s.spatial[1] +
             at[2] * s.spatial[2];
    };
    const Sum sums[] = {gather(n, channel, at)};
    const Site<Index> site{true, channel, offset(to.strides), offset(p.side)};
    store(sums, [&](int) { return site; });
  }
};

template <class T>
struct DirectWeightGrad {
  static constexpr int kThreads = kBlock;
  using Sum = Accumulator<T>;

  ConvProblem p;
  Index weights, parts;
  const T *input, *grad;
  Sum* sums;

  DILCONV_DEVICE void operator()(Index block) const {
    const int lane = thread_index() % kWarp;
    const Index warp = block * (kThreads / kWarp) + thread_index() / kWarp;
    Index part = warp, k = peel(part, weights), tap[kAxes], count = p.batch;
    const Index c = peel(k, p.in_channels);
    Range live[kAxes];
    DILCONV_UNROLL
    for (int a = kAxes - 1; a >= 0; --a) {
      tap[a] = peel(k, p.axes[a].taps);
      live[a] = p.axes[a].live_outputs(tap[a]);
      count *= live[a].size();
    }
    LongSum<Sum> sum;
    for (Index i = part * kWarp + lane; part < parts && i < count; i += parts * kWarp) {
      Index n = i, y = k * p.output.channel;
      Index x = (k / p.out_channels * p.in_channels + c) * p.input.channel;
      DILCONV_UNROLL
      for (int a = kAxes - 1; a >= 0; --a) {
        const Index o = live[a].begin + peel(n, live[a].size());
        x += p.axes[a].source(o, tap[a]) * p.input.spatial[a];
        y += o * p.output.spatial[a];
      }
      sum.add(widen(input[x + n * p.input.batch]) * widen(grad[y + n * p.output.batch]));
    }
    const Sum total = sum_over_lanes(sum.total(), 0);
    if (lane == 0 && part < parts) sums[warp] = total;
  }
};

template <class T>
void add_gather(Pipeline& pipeline, const ConvProblem& p) {
  const ConvBuffer source = source_buffer(p.pass), result = result_buffer(p.pass);
  const Activations from = activations(p, source), to = activations(p, result);
  const Index elements = p.batch * p.groups * to.channels * to.cells();
  const Index blocks = ceil_div(elements, kBlock);
  const double cycles = 300 + kCyclesPerProduct * (kBlock / kWarp) * p.taps() * (from.channels + 1);
  const bool channels_innermost = channels_are_innermost(p, result);
  pipeline.add({1.0 * blocks, cycles, 2.0 * elements * sizeof(T)},
               [=](Buffers& buffers, const Launch& on) {
                 launch(DirectGather<T>{p,
                                        from,
                                        to,
                                        channels_innermost,
                                        static_cast<const T*>(buffers[source]),
                                        static_cast<const T*>(buffers[kWeight]),
                                        {p, buffers}},
                        blocks, 0, on.stream);
               });
}

template <class T>
void add_weight_grad(Pipeline& pipeline, const ConvProblem& p) {
  const Index weights = weight_sums(p, 1).size();
  const Index steps = ceil_div(p.batch * p.output_cells(), kWarp);
  const Index parts = split_count(pipeline, weights, 128, steps, 4);
  const auto sums = pipeline.reserve<Accumulator<T>>(parts * weights);
  const Index blocks = ceil_div(parts * weights, kBlock / kWarp);
  // Finding a cell takes three divisions.
  const double cycles = 300 + 5 * kCyclesPerProduct * (kBlock / kWarp) * steps / parts;
  pipeline.add({1.0 * blocks, cycles, 0}, [=](Buffers& buffers, const Launch& on) {
    launch(DirectWeightGrad<T>{p, weights, parts, static_cast<const T*>(buffers[kInput]),
                               static_cast<const T*>(buffers[kOutput]), sums.in(on)},
           blocks, 0, on.stream);
  });
  add_totals(pipeline, weight_sums(p, parts), sums.offset, kWeight);
}

}  // namespace

Plan plan_direct(const ConvProblem& p, const Settings& settings) {
  Pipeline pipeline(settings);
  if (p.pass == Pass::weight_grad) {
    with_float_type(p.dtype, [&]<class T>(T) { add_weight_grad<T>(pipeline, p); });
  } else {
    with_float_or_int8_type(p.dtype, [&]<class T>(T) { add_gather<T>(pipeline, p); });
  }
  return pipeline.finish("direct");
}

}  // namespace dilconv::cuda
