// The direct weight gradient, which accepts every problem.
//
// Vectors run along output channels, and each tap sums over just the outputs for which it is live.
// Inputs are staged as [cell][channel], output gradients as [panel][cell][output], and sums are
// [panel][tap][input][output].
#include "cpu/conv/driver.h"
#include "cpu/conv/live_taps.h"
#include "cpu/conv/product/multiplier.h"
#include "cpu/conv/product/panels.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/staging.h"

namespace dilconv::cpu {
namespace {

template <class Real>
class DirectWeightGrad : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::cache_room;

 public:
  using Base::workspace;

  DirectWeightGrad(const Conv& problem, const Settings& settings)
      : Base(problem, settings),
        multiplier_(multiplier_for(kernels, conv, settings)),
        paired_(multiplier_.channels == 2),
        seen_(with_row_taps_as_channels(conv)),
        row_taps_(seen_.in_channels / conv.in_channels) {
    // The larger a part, the fewer times each tensor is staged.
    const double most_sums = cache_room(0.64) / conv.taps();
    panels_ = channel_sets(conv.out_channels, 256 / sizeof(Real), kernels.lanes);
    const Index ins = std::clamp<double>(
        std::min<double>(std::sqrt(most_sums), conv.taps() < 4 ? 256 : 64), 16, 256);
    ins_ = Chunks(conv.in_channels, std::min(round_up(ins, 64), ins * 3 / 2), kernels.lanes);
    const double panels = most_sums / ins_[0].size() / panels_.width;
    bundles_ = Chunks(panels_.count, std::clamp<double>(panels, 1, 4), 1);
    // Workers that share a part each hold and add up its sums, which takes many outputs to repay.
    const auto too_few_parts = [&] {
      const double sharers =
          workspace.workers() / (1.0 * conv.groups * ins_.count * bundles_.count);
      return sharers > 1 && conv.outputs() * conv.live_share() < 8 * kDepth * sharers;
    };
    while (too_few_parts() && bundles_.width > 1) {
      bundles_ = Chunks(panels_.count, bundles_.width / 2, 1);
    }
    while (too_few_parts() && ins_.width > 32) {
      ins_ = Chunks(conv.in_channels, ceil_div(ins_.width, 2), kernels.lanes);
    }
    if (row_taps_ > 1) ins_ = Chunks(conv.in_channels, conv.in_channels, 1);
    pitch_ = row_taps_ > 1 ? conv.in_channels : spread_pitch<Real>(ins_.width);
    views_inputs_ = row_taps_ == 1 && spreads(conv.input, ins_.width);
    // A panel of them has to stay in the nearest cache, which has few sets.
    views_grads_ =
        conv.out_channels % kernels.lanes == 0 && spreads(conv.output, panels_.width / 2);

    const Index bundle_width = bundles_.width * panels_.width;
    const Index parts = conv.groups * ins_.count * bundles_.count;
    const int copies = paired_ ? 2 : 1;
    const double share = std::max<double>(this->share_of_outputs(parts), kDepth);
    blocking =
        Blocking(conv, {.inputs = cache_room(0.285, pitch_),
                        .outputs = std::min({cache_room(0.285, bundle_width), share, 1024.0}),
                        .run_overhead = run_overhead(conv)});
    // Pairing reads one output's worth past the last cell.
    input_size_ = round_up((blocking.input_cells() + blocking.row_jump()) * pitch_, kernels.lanes) +
                  kernels.lanes;
    grad_size_ = blocking.output_cells() * bundle_width + panels_.width;
    inputs_ = workspace.template per_worker<Real>(copies * input_size_);
    grads_ = workspace.template per_worker<Real>(copies * grad_size_);
    const double blocks = blocking.count();
    const double stages = std::ceil(conv.outputs() / blocks / kDepth / copies);
    sums_ =
        SplitSums<Real>({parts, blocking.count(), bundles_.width, panel_size(), stages}, workspace);

    const double depth = conv.outputs() / blocks / stages * conv.live_share();
    const double products =
        blocks * stages * seen_.taps() *
        product_cycles(kernels, row_taps_ * ins_[0].size(), panels_.width, depth / copies,
                       copies * std::ceil(depth / blocking.output_traffic().run));
    const double inputs =
        viewed_share(conv, conv.input, views_inputs_) *
        copy_cycles(kernels, conv, conv.input, blocking.input_traffic(), ins_[0].size(), false);
    const double grads = viewed_share(conv, conv.output, views_grads_) *
                         copy_cycles(kernels, conv, conv.output, blocking.output_traffic(),
                                     panels_[0].size(), false);
    const double staging = paired_ ? 1.4 : 1;
    const double work = parts * (staging * inputs + blocks * kBlockCycles) +
                        conv.groups * ins_.count * panels_.count * (products + staging * grads) +
                        sums_.splits() * weight_cycles(kernels, conv);
    this->cycles = elapsed(work * sums_.imbalance(), workspace.workers(), workspace.workers());
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    sums_.run(
        kernels, workspace, launch,
        [&](Index part, Index block, Real* sums, int worker) {
          add(buffers, launch, worker, locate(part), block, sums);
        },
        [&](Index index, Index piece, Real* sums, int) {
          const Part part = locate(index);
          if (piece >= part.panels.size()) return;
          StagedWeights<Real>::of(conv, part.group, panels_[part.panels.begin + piece], part.ins,
                                  sums, panels_.width, tap_pitch())
              .store(kernels, conv, buffers[kWeight]);
        });
  }

 private:
  static constexpr Index kDepth = 128;  // keeps a panel of output gradients in the nearest cache

  struct Part {
    Index group;
    Range ins, panels;
  };

  Part locate(Index part) const {
    return {part / ins_.count / bundles_.count, ins_[part % ins_.count],
            bundles_[part / ins_.count % bundles_.count]};
  }
  Index tap_pitch() const { return ins_[0].size() * panels_.width; }
  Index panel_size() const { return conv.taps() * tap_pitch(); }

  void add(const Buffers& buffers, const Launch& launch, int worker, const Part& part, Index index,
           Real* sums) const {
    const Block block = blocking.block(index);
    if (block.empty()) return;
    const Index width = panels_.width;
    const Range ins = shifted(part.ins, part.group * conv.in_channels);
    const Range outs = shifted({panels_[part.panels.begin].begin, panels_[part.panels.end - 1].end},
                               part.group * conv.out_channels);
    const Staged<Real> inputs =
        Region::input(conv, block, row_taps_ > 1 ? Zeros::in_live_rows : Zeros::none)
            .fetch(kernels, buffers, kInput, ins, {workspace.at(inputs_, launch, worker), pitch_},
                   views_inputs_);
    const Panels layout(kernels, width, block.output.cells());
    const Staged<Real> staged{workspace.at(grads_, launch, worker), layout.width, false,
                              layout.width, layout.apart};
    const Staged<Real> grads = Region::output(conv, conv.output, block)
                                   .fetch(kernels, buffers, kOutput, outs, staged, views_grads_);
    const Index input_step = blocking.row_jump() * inputs.pitch;
    // Dot products take two outputs a word. A staged float is itself such a word, with a zero for
    // partner, so it serves for the last output of an odd stretch.
    if (paired_) {
      multiplier_.pack_rows(inputs.data, 2, input_step, inputs.data + input_size_,
                            block.input.cells() * pitch_);
      multiplier_.pack_rows(grads.data, 2, width, grads.data + grad_size_,
                            part.panels.size() * grads.slice_stride);
    }

    const int channels = multiplier_.channels;
    Lookahead lookahead = this->new_lookahead(launch, worker);
    anticipate_block(lookahead, conv, buffers, blocking, index + 1, ins, outs);
    lookahead.spread_over(block.output.cells() * live_taps_ * ins.size() * outs.size() /
                          kernels.lanes / channels);
    for_each_live_stretch(seen_, block, kDepth * channels, [&](Index tap, auto& segments) {
      for (std::size_t s = 0, count = segments.size(); s < count; ++s) {
        const Segment whole = segments[s] = {segments[s].a * inputs.pitch,
                                             segments[s].b * grads.pitch, segments[s].depth};
        if (!paired_) continue;
        segments[s] = {whole.a + input_size_, whole.b + grad_size_, whole.depth / 2};
        const Index last = whole.depth - 1;
        if (last % 2 == 0)
          segments.push_back({whole.a + last * input_step, whole.b + last * width, 1});
      }
      for (Index p = 0; p < part.panels.size(); ++p) {
        multiplier_.multiply(
            {.a = inputs.data,
             .b = grads.at(0, p * width),
             .c = sums + p * panel_size() + tap * row_taps_ * tap_pitch(),
             .rows = row_taps_ * part.ins.size(),
             .vectors = ceil_div(panels_[part.panels.begin + p].size(), kernels.lanes),
             .a_row = 1,
             .a_step = input_step * channels,
             .b_step = grads.pitch * channels,
             .c_row = width,
             .segments = segments.data(),
             .segment_count = static_cast<Index>(segments.size()),
             .accumulate = true,
             .lookahead = &lookahead,
             .b_panel = layout.count > 1 ? grads.slice_stride : 0});
      }
    });
  }

  const Multiplier<Real>& multiplier_;
  bool paired_, views_inputs_, views_grads_;
  Conv seen_;       // by the products
  Index row_taps_;  // that they take for channels
  double live_taps_ = conv.taps() * conv.live_share();
  Chunks panels_, ins_, bundles_;
  Index pitch_, input_size_, grad_size_;
  Slot<Real> inputs_, grads_;
  SplitSums<Real> sums_;
};

}  // namespace

Plan plan_direct_weight_grad(const Conv& conv, const Settings& settings) {
  return make_plan<DirectWeightGrad>("direct", conv, settings);
}

}  // namespace dilconv::cpu
