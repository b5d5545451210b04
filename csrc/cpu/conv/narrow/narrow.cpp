// The algorithm for few or odd channels: vectors run along a row, so no channel count wastes lanes.
//
// Both tensors are staged as [channel][cell], with rows padded to whole vectors. The forward pass
// broadcasts weights held as [group][tap][input][output]. The weight gradient keeps a vector of
// sums for each [group][tap][input][output], and adds up its lanes at the end.
#include <numeric>

#include "cpu/conv/driver.h"
#include "cpu/conv/live_taps.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

constexpr Index kMostChannels = 256;
constexpr double kMostWeightGradSums = 1 << 15;

// The blocking and the staging buffers, which both passes share.
template <class Real>
struct Narrow : Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::cache_room, Base::workspace;

  Narrow(const Conv& problem, const Settings& settings) : Base(problem, settings) {
    // Groups go together where one alone would leave a transpose, or a task, nearly empty.
    const Index fewest = std::min(conv.in_channels, conv.out_channels);
    const bool planar = is_planar(conv.input) && is_planar(conv.output);
    const double wanted = planar ? 8192 / (conv.outputs() * fewest) : 16.0 / fewest;
    bundles = Chunks(conv.groups, std::clamp<double>(wanted, 1, 16), 1);
    const Index ins = bundles.width * conv.in_channels, outs = bundles.width * conv.out_channels;
    const double share = std::max(this->share_of_outputs(bundles.count), 256.0);
    blocking = Blocking(conv, {.inputs = cache_room(0.356, ins),
                               .outputs = std::min({cache_room(0.178, outs), share, 32768.0}),
                               .row_jump = 1,
                               .row_alignment = kernels.lanes,
                               .run_overhead = 48});
    input_pitch = spread_pitch<Real>(blocking.input_cells() + kernels.lanes);
    output_pitch = spread_pitch<Real>(blocking.output_cells() + kernels.lanes);
    inputs = workspace.template per_worker<Real>(ins * input_pitch);
    outputs = workspace.template per_worker<Real>(outs * output_pitch);
    row = blocking.block(0).outputs[2];
    copying = bundles.count *
              (copy_cycles(kernels, conv, conv.input, blocking.input_traffic(), ins, true) +
               copy_cycles(kernels, conv, conv.output, blocking.output_traffic(), outs, true) +
               blocking.count() * 2 * kBlockCycles);
  }

  Staged<Real> stage_inputs(const Buffers& buffers, const Launch& launch, int worker,
                            const Block& block, Range groups, Zeros zeros) const {
    const Staged<Real> staged{workspace.at(inputs, launch, worker), input_pitch, true};
    Region::input(conv, block, zeros)
        .load_input(kernels, buffers, channels_of(groups, conv.in_channels), staged);
    return staged;
  }
  static Range channels_of(Range groups, Index each) {
    return {groups.begin * each, groups.end * each};
  }
  // In vector multiply-adds.
  double work_of(const Block& block, Range groups) const {
    return live_taps * block.output.cells() / kernels.lanes * groups.size() * conv.in_channels *
           conv.out_channels;
  }
  Index weight_width() const { return round_up(conv.out_channels, kernels.lanes); }
  Index tap_pitch() const { return conv.in_channels * weight_width(); }
  StagedWeights<Real> weights_of(Index group, Real* data) const {
    return StagedWeights<Real>::of(conv, group, {0, conv.out_channels}, {0, conv.in_channels}, data,
                                   weight_width(), tap_pitch());
  }

  Chunks bundles;
  Index input_pitch, output_pitch, row;
  Slot<Real> inputs, outputs;
  double copying;
  double live_taps = conv.taps() * conv.live_share();
};

template <class Real>
class NarrowForward : public Narrow<Real> {
  using Base = Narrow<Real>;
  using Base::blocking, Base::bundles, Base::conv, Base::kernels, Base::tap_pitch;

 public:
  using Base::workspace;

  NarrowForward(const Conv& problem, const Settings& settings) : Base(problem, settings) {
    this->packed.reserve(conv.groups * conv.taps() * tap_pitch(), settings, workspace,
                         {conv.groups, this->weight_width()});
    spare_ =
        workspace.template per_worker<Real>(bundles.width * conv.out_channels * this->output_pitch);
    // Along the row, a tap is skipped only where a whole tile can do without it.
    const double along = std::min(1.0, conv.live_share(2) + 0.5 * tile() / conv.axes[2].output);
    const double taps = conv.taps() * conv.live_share(0) * conv.live_share(1) * along;
    const double products =
        product_cycles(kernels, conv.out_channels, this->row, taps * conv.in_channels,
                       steps_over_taps() ? taps * conv.in_channels / conv.axes[2].taps : taps);
    // Every row reads all of a group's weights, and waits for those that the cache cannot keep.
    const double spilled = std::max(0.0, 1 - this->cache_room(0.5) / (conv.taps() * tap_pitch()));
    const double per_row = products * (1 + 0.6 * spilled) + 40;
    const int workers = workspace.workers();
    this->cycles = elapsed(conv.groups * conv.outputs() / this->row * per_row + this->copying,
                           bundles.count * blocking.count(), workers) +
                   this->packing_cycles(weight_cycles(kernels, conv), conv.groups);
  }

  void pack_weights(const Buffers& buffers, const Launch& launch) const {
    this->for_each_packed_part(launch, conv.groups, [&](Index group, int) {
      this->weights_of(group, weights(buffers, launch, group))
          .load(kernels, conv, buffers[kWeight]);
    });
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    const int workers = workspace.workers();
    for_each_task(launch, workers, bundles.count * blocking.count(), [&](Index task, int worker) {
      const auto [bundle, block] = this->split(task, bundles.count);
      const auto [next_bundle, next_block] = this->split(task + 1, bundles.count);
      Lookahead lookahead = this->new_lookahead(launch, worker);
      anticipate_block(lookahead, conv, buffers, blocking, next_block,
                       Base::channels_of(bundles[next_bundle], conv.in_channels));
      compute(buffers, launch, worker, blocking.block(block), bundles[bundle], lookahead);
    });
  }

 private:
  Index tile() const { return kernels.product_vectors * kernels.lanes; }
  Real* weights(const Buffers& buffers, const Launch& launch, Index group) const {
    return this->packed.at(buffers, workspace, launch) + group * conv.taps() * tap_pitch();
  }

  // A segment runs over the input channels or, if they are fewer, over a row's taps.
  bool steps_over_taps() const {
    return conv.axes[2].taps > conv.in_channels && conv.axes[2].taps <= kLongestReduction;
  }

  // Here the weights are what is broadcast.
  void list_segments(const Block& block, const std::array<Range, kAxes>& taps, Index input_pitch,
                     std::vector<Segment>& segments) const {
    const bool of_taps = steps_over_taps();
    segments.clear();
    for (Index z = taps[0].begin; z < taps[0].end; ++z) {
      for (Index y = taps[1].begin; y < taps[1].end && !taps[2].empty(); ++y) {
        const Index tap = (z * conv.axes[1].taps + y) * conv.axes[2].taps + taps[2].begin;
        Segment next{
            tap * tap_pitch(),
            z * block.tap_cells(0) + y * block.tap_cells(1) + taps[2].begin * block.tap_cells(2),
            of_taps ? taps[2].size() : conv.in_channels};
        for (Index i = of_taps ? conv.in_channels : taps[2].size(); i > 0; --i) {
          segments.push_back(next);
          next.a += of_taps ? this->weight_width() : tap_pitch();
          next.b += of_taps ? input_pitch : block.tap_cells(2);
        }
      }
    }
  }

  // Neighbouring tiles with the same taps go in one call.
  std::vector<Span> row_spans(const Block& block) const {
    std::vector<Span> spans;
    for (const Span& next : row_tiles(conv, block, tile(), kernels.lanes)) {
      if (!spans.empty() && spans.back().taps.begin == next.taps.begin &&
          spans.back().taps.end == next.taps.end) {
        spans.back().slots.end = next.slots.end;
      } else {
        spans.push_back(next);
      }
    }
    return spans;
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, const Block& block,
               Range groups, Lookahead& lookahead) const {
    if (block.empty()) return;
    const OutputWriter<Real> writer(kernels, conv, buffers, block,
                                    workspace.at(spare_, launch, worker));
    const Range outs = Base::channels_of(groups, conv.out_channels);
    writer.anticipate(lookahead, outs);
    lookahead.spread_over(this->work_of(block, groups));
    const Staged<Real> inputs =
        this->stage_inputs(buffers, launch, worker, block, groups, Zeros::in_live_rows);
    const Staged<Real> sums{workspace.at(this->outputs, launch, worker), this->output_pitch, true};
    const std::vector<Span> spans[] = {live_spans(conv, block, 0), live_spans(conv, block, 1),
                                       row_spans(block)};
    std::vector<Segment> segments;
    Product<Real> product{.rows = conv.out_channels,
                          .a_row = 1,
                          .a_step = steps_over_taps() ? tap_pitch() : this->weight_width(),
                          .b_step = steps_over_taps() ? block.tap_cells(2) : inputs.pitch,
                          .c_row = sums.pitch,
                          .lookahead = &lookahead,
                          .by_strips = conv.out_channels <= kProductRows};
    const auto multiply_rows = [&](Index g, const Span& zs, const Span& ys, const Span& xs) {
      product.a = weights(buffers, launch, groups.begin + g);
      product.vectors = ceil_div(xs.slots.size(), kernels.lanes);
      for (Index n = 0; n < block.output.batch.size(); ++n) {
        for (Index z = zs.slots.begin; z < zs.slots.end; ++z) {
          for (Index y = ys.slots.begin; y < ys.slots.end; ++y) {
            const Index x = xs.slots.begin;
            product.b =
                inputs.at(block.input.cell(n, block.input_slot(0, z), block.input_slot(1, y), x),
                          g * conv.in_channels);
            product.c = sums.at(block.output.cell(n, z, y, x), g * conv.out_channels);
            multiply_in_stages(kernels.plain, product, segments, kLongestReduction);
          }
        }
      }
    };
    for (const Span& zs : spans[0]) {
      for (const Span& ys : spans[1]) {
        for (const Span& xs : spans[2]) {
          list_segments(block, {zs.taps, ys.taps, xs.taps}, inputs.pitch, segments);
          for (Index g = 0; g < groups.size(); ++g) multiply_rows(g, zs, ys, xs);
        }
      }
    }
    writer.write(outs, sums);
  }

  Slot<Real> spare_;
};

template <class Real>
class NarrowWeightGrad : public Narrow<Real> {
  using Base = Narrow<Real>;
  using Base::blocking, Base::bundles, Base::conv, Base::kernels;

 public:
  using Base::workspace;

  NarrowWeightGrad(const Conv& problem, const Settings& settings) : Base(problem, settings) {
    weights_ = workspace.template per_worker<Real>(conv.taps() * this->tap_pitch());
    const double stages = std::ceil(conv.outputs() / blocking.count() / kDepth);
    sums_ = SplitSums<Real>(
        {bundles.count, blocking.count(), bundles.width, conv.taps() * tap_size(), stages},
        workspace);

    const double in_tiles = ceil_div(conv.in_channels, kernels.row_tile);
    const double out_tiles = ceil_div(conv.out_channels, kernels.row_tile);
    const double ins = conv.in_channels / in_tiles, outs = conv.out_channels / out_tiles;
    // Few sums wait for each other.
    const double step = std::max(
        {0.34 * ins * outs + 0.49 * (ins + outs), 3.3, ins * outs * multiply_add_cycles(kernels)});
    const double row = this->row * conv.live_share(2);
    const double rows = conv.outputs() / this->row * conv.live_share(0) * conv.live_share(1);
    const double per_tile = rows * (step * std::ceil(row / kernels.lanes) + 15) +
                            blocking.count() * stages * 0.72 * (30 + 2 * ins * outs);
    const double work = conv.groups * conv.taps() *
                        (in_tiles * out_tiles * per_tile + 2.5 * tap_size() + 4.9 * rows);
    this->cycles = elapsed((work + this->copying) * sums_.imbalance(), workspace.workers(),
                           workspace.workers());
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    sums_.run(
        kernels, workspace, launch,
        [&](Index bundle, Index block, Real* sums, int worker) {
          add(buffers, launch, worker, block, bundles[bundle], sums);
        },
        [&](Index bundle, Index g, const Real* sums, int worker) {
          if (g >= bundles[bundle].size()) return;
          Real* const totals = workspace.at(weights_, launch, worker);
          for (Index row = 0; row < conv.taps() * conv.in_channels; ++row) {
            for (Index out = 0; out < conv.out_channels; ++out, sums += kernels.lanes) {
              totals[row * this->weight_width() + out] =
                  std::accumulate(sums, sums + kernels.lanes, Real{});
            }
          }
          this->weights_of(bundles[bundle].begin + g, totals)
              .store(kernels, conv, buffers[kWeight]);
        });
  }

 private:
  static constexpr Index kDepth = 512;  // keeps a register tile's rows in the nearest cache

  Index tap_size() const { return conv.in_channels * conv.out_channels * kernels.lanes; }

  void add(const Buffers& buffers, const Launch& launch, int worker, Index index, Range groups,
           Real* sums) const {
    const Block block = blocking.block(index);
    if (block.empty()) return;
    const Range outs = Base::channels_of(groups, conv.out_channels);
    Lookahead lookahead = this->new_lookahead(launch, worker);
    anticipate_block(lookahead, conv, buffers, blocking, index + 1,
                     Base::channels_of(groups, conv.in_channels), outs);
    lookahead.spread_over(this->work_of(block, groups));
    const Staged<Real> inputs =
        this->stage_inputs(buffers, launch, worker, block, groups, Zeros::none);
    const Staged<Real> grads{workspace.at(this->outputs, launch, worker), this->output_pitch, true};
    Region::output(conv, conv.output, block).load(kernels, buffers[kOutput], outs, grads);
    for (Index g = 0; g < groups.size(); ++g) {
      for_each_live_stretch(conv, block, kDepth, [&](Index tap, const auto& segments) {
        kernels.row_products({inputs.at(0, g * conv.in_channels),
                              grads.at(0, g * conv.out_channels),
                              sums + (g * conv.taps() + tap) * tap_size(), conv.in_channels,
                              conv.out_channels, inputs.pitch, grads.pitch, segments.data(),
                              static_cast<Index>(segments.size()), &lookahead});
      });
    }
  }

  Slot<Real> weights_;
  SplitSums<Real> sums_;
};

}  // namespace

std::vector<Plan> plan_narrow(const Conv& conv, const Settings& settings) {
  if (std::max(conv.in_channels, conv.out_channels) > kMostChannels) {
    return {declined("narrow", "more than 256 channels per group")};
  }
  if (conv.dtype == DType::int8 && conv.taps() * conv.in_channels > kExactInt8Terms) {
    return {declined("narrow", "an int8 sum of more than 1024 products")};
  }
  if (conv.pass == Pass::forward) return {make_plan<NarrowForward>("narrow", conv, settings)};
  if (static_cast<double>(conv.taps()) * conv.in_channels * conv.out_channels >
      kMostWeightGradSums) {
    return {declined("narrow", "a weight gradient of more than 32768 values per group")};
  }
  return {make_plan<NarrowWeightGrad>("narrow", conv, settings)};
}

}  // namespace dilconv::cpu
