// The direct forward pass, which accepts every problem.
//
// Vectors run along output channels. Inputs are staged as [cell][channel] and sums as
// [panel][cell][output], unless the tensors already lie that way. A block's outputs are sorted by
// their live taps, so no tap in the padding is ever multiplied.
#include "cpu/conv/direct/packed_weights.h"
#include "cpu/conv/driver.h"
#include "cpu/conv/live_taps.h"
#include "cpu/conv/product/multiplier.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

// Outputs with the same live taps.
struct OutputClass {
  std::array<Range, kAxes> taps;
  Range rows;  // in the list of RowPairs
};

void classify(const Conv& conv, const Block& block, std::vector<OutputClass>& classes,
              std::vector<RowPair>& rows) {
  const std::vector<Span> spans[] = {live_spans(conv, block, 0), live_spans(conv, block, 1),
                                     live_spans(conv, block, 2)};
  rows.resize(block.output.cells());
  Index count = 0;
  for (const Span& zs : spans[0]) {
    for (const Span& ys : spans[1]) {
      for (const Span& xs : spans[2]) {
        const Index first = count;
        for (Index n = 0; n < block.output.batch.size(); ++n) {
          for (Index z = zs.slots.begin; z < zs.slots.end; ++z) {
            for (Index y = ys.slots.begin; y < ys.slots.end; ++y) {
              const Index input =
                  block.input.cell(n, block.input_slot(0, z), block.input_slot(1, y), 0);
              const Index output = block.output.cell(n, z, y, 0);
              for (Index x = xs.slots.begin; x < xs.slots.end; ++x) {
                rows[count++] = {input + x * block.jumps[2], output + x};
              }
            }
          }
        }
        classes.push_back({{zs.taps, ys.taps, xs.taps}, {first, count}});
      }
    }
  }
}

template <class Real>
class DirectForward : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::cache_room;

 public:
  using Base::workspace;

  DirectForward(const Conv& problem, const Settings& settings, Packing packing, bool repairs)
      : Base(problem, settings),
        multiplier_(multiplier_for(kernels, conv, settings)),
        repairs_(repairs),
        seen_(multiplier_.channels == 1 ? with_row_taps_as_channels(conv) : conv),
        row_taps_(seen_.in_channels / conv.in_channels),
        input_words_(as_words(conv, &Conv::input, multiplier_.channels)),
        weights_(conv, kernels, multiplier_, (few_taps() ? 256 : 64) * per_value(), packing,
                 workspace),
        panels_(weights_.panels),
        ins_(weights_.ins) {
    const Index words = weights_.words;
    // Short cells that touch in the tensor are copied as one stretch.
    const bool touching = (input_words_ || multiplier_.channels == 1) &&
                          words < 2 * kernels.lanes && source().input.channel == 1 &&
                          source().input.spatial[2] == words;
    pitch_ = row_taps_ > 1 || touching ? words : spread_pitch<Real>(ins_.width / per_value());
    views_input_ = multiplier_.channels == 1 && row_taps_ == 1 && !conv.prologue.any() &&
                   spreads(conv.input, ins_.width);
    views_output_ = conv.out_channels % kernels.lanes == 0 &&
                    (ins_.count == 1 || spreads(conv.output, panels_.width));
    // A task takes several panels, unless that leaves too few tasks of a useful size.
    Index panels = few_taps() ? 8 : 4;
    const auto tasks_per_block = [&] { return conv.groups * ceil_div(panels_.count, panels); };
    while (panels > 1 && this->share_of_outputs(tasks_per_block()) < kFewestOutputs) panels /= 2;
    const double sums_share = weights_.ahead ? 0.427 : 0.57;
    while (!weights_.ahead && panels > 1 &&
           cache_room(sums_share, panels * panels_.width) < conv.outputs()) {
      panels /= 2;
    }
    bundles_ = Chunks(panels_.count, panels, 1);

    const Index bundle_width = bundles_.width * panels_.width;
    const double share = std::max(this->share_of_outputs(tasks_per_block()), kFewestOutputs / 2);
    // Cells in the padding are never touched, so they take no room in the cache.
    const double live = conv.live_share();
    blocking = Blocking(conv, {.inputs = cache_room(0.356, pitch_) / std::max(live, 0.4),
                               .outputs = std::min({cache_room(sums_share, bundle_width), share,
                                                    weights_.ahead ? 1024.0 : 2048.0}),
                               .run_overhead = run_overhead(conv)});
    const Index cells = blocking.output_cells();
    const Index bundle_weights = bundles_.width * ins_.count * weights_.part_size();
    fetches_weights_ =
        !weights_.ahead || (row_taps_ == 1 && is_far(conv.caches, bundle_weights * sizeof(Real)));
    inputs_ = workspace.template per_worker<Real>(blocking.input_cells() * pitch_ + kernels.lanes);
    sums_ = workspace.template per_worker<Real>(cells * bundle_width);
    spare_ = workspace.template per_worker<Real>(cells * panels_.width);
    this->cycles = estimate();
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    weights_.prepare(buffers, workspace, launch);
    for_each_task(launch, workspace.workers(), conv.groups * bundles_.count * blocking.count(),
                  [&](Index task, int worker) {
                    const Index set = task / blocking.count();
                    compute(buffers, launch, worker, task % blocking.count(), set / bundles_.count,
                            bundles_[set % bundles_.count]);
                  });
  }

 private:
  static constexpr double kFewestOutputs = 256;

  bool few_taps() const { return conv.taps() < 4; }
  // The input as it is staged, and the channels in each of its values.
  const Conv& source() const { return input_words_ ? *input_words_ : conv; }
  Index per_value() const { return input_words_ ? multiplier_.channels : 1; }

  double estimate() const {
    const double taps = conv.taps() * conv.live_share();
    const double blocks = blocking.count(), tasks = blocks * conv.groups * bundles_.count;
    const double weight_byte = cycles_per_byte(conv.caches, weights_.bytes());
    const double products = product_cycles(kernels, conv.outputs() / blocks, panels_.width,
                                           taps * weights_.words, taps / row_taps_) +
                            (weights_.ahead ? taps : conv.taps()) * weights_.words * panels_.width *
                                sizeof(Real) * weight_byte * 0.32;
    const double staging = viewed_share(conv, conv.input, views_input_) *
                           copy_cycles(kernels, source(), source().input, blocking.input_traffic(),
                                       ins_[0].size() / per_value(), false);
    const double storing = viewed_share(conv, conv.output, views_output_) *
                           copy_cycles(kernels, conv, conv.output, blocking.output_traffic(),
                                       panels_[0].size(), false);
    const double per_group =
        ins_.count * (blocks * panels_.count * products +
                      bundles_.count * staging * (multiplier_.pack_rows ? 1.3 : 1)) +
        panels_.count * storing + bundles_.count * 2.4 * conv.outputs();
    const double work = conv.groups * per_group + tasks * kBlockCycles;
    const double packing = weight_cycles(kernels, conv);
    const int workers = workspace.workers();
    if (!weights_.ahead) return elapsed(work + 0.6 * blocks * packing, tasks, workers);
    return elapsed(work, tasks, workers) +
           elapsed(packing + weights_.bytes() * weight_byte, weights_.parts(), workers);
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, Index index, Index group,
               Range panels) const {
    const Block block = blocking.block(index);
    if (block.empty()) return;
    const OutputWriter<Real> writer(kernels, conv, buffers, block,
                                    workspace.at(spare_, launch, worker), repairs_);
    const auto outs = [&](Index panel) {
      return shifted(panels_[panel], group * conv.out_channels);
    };
    const auto sums = [&](Index panel) {
      const Index offset = (panel - panels.begin) * block.output.cells() * panels_.width;
      return Staged<Real>{workspace.at(sums_, launch, worker) + offset, panels_.width};
    };
    if (repairs_) {
      while (!panels.empty() && !writer.needs_repair(outs(panels.end - 1), sums(panels.begin))) {
        --panels.end;
      }
      if (panels.empty()) return;
    }

    std::vector<OutputClass> classes;
    std::vector<RowPair> rows;
    std::vector<Segment> segments;
    classify(seen_, block, classes, rows);
    const Region region =
        Region::input(source(), block, row_taps_ > 1 ? Zeros::in_live_rows : Zeros::none);
    const Staged<Real> staged{workspace.at(inputs_, launch, worker), pitch_};
    const auto channels = [&](Index chunk) {
      const Range ins = shifted(ins_[chunk], group * conv.in_channels);
      return Range{ins.begin / per_value(), ins.end / per_value()};
    };
    double live_taps = 0;
    for (const OutputClass& outputs : classes) {
      const auto& [z, y, x] = outputs.taps;
      live_taps += outputs.rows.size() * z.size() * y.size() * x.size();
    }
    // Later outputs use earlier taps.
    std::array<Range, kAxes> used_taps = classes.back().taps;
    for (int a = 0; a < kAxes; ++a) used_taps[a].end = classes.front().taps[a].end;
    const Region following = index + 1 < blocking.count()
                                 ? Region::input(source(), blocking.block(index + 1), Zeros::none)
                                 : Region();
    Lookahead lookahead = this->new_lookahead(launch, worker);
    for (Index chunk = 0; chunk < ins_.count; ++chunk) {
      const Range ins = ins_[chunk];
      const bool last_chunk = chunk + 1 == ins_.count;
      const Staged<Real> inputs =
          region.fetch(kernels, buffers, kInput, channels(chunk), staged, views_input_);
      if (input_words_ ? multiplier_.unsigned_a : multiplier_.channels > 1) {
        region.for_each_run([&](Index cell, Index count) {
          input_words_ ? multiplier_.make_unsigned(inputs.at(cell, 0), count * pitch_)
                       : multiplier_.pack_columns(inputs.at(cell, 0), count, ins.size(), pitch_);
        });
      }
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Index part = weights_.part_of(group, panel, chunk);
        const Index vectors = ceil_div(panels_[panel].size(), kernels.lanes);
        // What comes next: weights, this panel's outputs, and its share of the next inputs.
        const Index next = panel + 1 < panels.end
                               ? part + ins_.count
                               : weights_.part_of(group, panels.begin, last_chunk ? 0 : chunk + 1);
        const Index next_chunk = last_chunk ? 0 : chunk + 1;
        const Range all = channels(next_chunk);
        const Range some =
            shifted(Chunks::part(panel - panels.begin,
                                 round_up(ceil_div(all.size(), panels.size()), 32), all.size()),
                    all.begin);
        lookahead.clear();
        if (fetches_weights_)
          weights_.anticipate(lookahead, buffers, workspace, launch, next, used_taps);
        if (last_chunk) writer.anticipate(lookahead, outs(panel));
        if (!some.empty()) {
          (last_chunk ? following : region).anticipate(lookahead, buffers[kInput], some);
        }
        const Real* const packed = weights_.get(buffers, workspace, launch, worker, part);
        const auto in_place = views_output_ ? writer.in_place(outs(panel)) : std::nullopt;
        const Staged<Real> target = in_place.value_or(sums(panel));
        lookahead.spread_over(live_taps * row_taps_ * weights_.words * vectors);
        for (const OutputClass& outputs : classes) {
          tap_segments(seen_, block, outputs.taps, inputs.pitch, row_taps_ * weights_.tap_pitch(),
                       row_taps_ * ceil_div(ins.size(), multiplier_.channels), segments);
          Real offset[PackedWeights<Real>::kPanelWidth];
          const bool offsets = chunk == 0 && multiplier_.unsigned_a;
          if (offsets) weights_.find_offset(workspace, launch, part, segments, offset);
          const Product<Real> product{.a = inputs.data,
                                      .b = packed,
                                      .c = target.data,
                                      .rows = outputs.rows.size(),
                                      .vectors = vectors,
                                      .a_row = inputs.pitch,
                                      .a_step = 1,
                                      .b_step = panels_.width,
                                      .c_row = target.pitch,
                                      .row_pairs = rows.data() + outputs.rows.begin,
                                      .accumulate = chunk > 0,
                                      .start = offsets ? offset : nullptr,
                                      .lookahead = &lookahead};
          multiply_in_stages(multiplier_, product, segments, kLongestReduction);
        }
        if (last_chunk && !in_place) writer.write(outs(panel), target, multiplier_.integer_sums);
      }
    }
  }

  const Multiplier<Real>& multiplier_;
  bool repairs_, fetches_weights_, views_input_, views_output_;
  Conv seen_;       // by the products
  Index row_taps_;  // that they take for channels
  std::optional<Conv> input_words_;
  PackedWeights<Real> weights_;
  Chunks panels_, ins_, bundles_;
  Index pitch_;
  Slot<Real> inputs_, sums_, spare_;
};

}  // namespace

std::vector<Plan> plan_direct(const Conv& conv, const Settings& settings) {
  if (conv.pass == Pass::weight_grad) return {plan_direct_weight_grad(conv, settings)};
  std::vector plans{make_plan<DirectForward>("direct", conv, settings, Packing::ahead, false)};
  if (conv.dtype == DType::int8) return plans;  // its offsets need every part
  plans.push_back(make_plan<DirectForward>("direct", conv, settings, Packing::in_task, false));
  plans.back().variant = "packing late";
  std::ranges::stable_sort(plans, {}, &Plan::cost);
  return plans;
}

Plan plan_direct_repair(const Conv& conv, const Settings& settings) {
  return make_plan<DirectForward>("direct", conv, settings, Packing::ahead, true);
}

}  // namespace dilconv::cpu
