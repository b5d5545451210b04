// The direct forward pass, which accepts every problem, upsamplings included.
//
// Vectors run along output channels. Inputs are staged as [cell][channel] and sums as
// [panel][cell][output], unless the tensors already lie that way. Each of a block's OutputClasses
// is one product.
#include "cpu/conv/direct/packed_weights.h"
#include "cpu/conv/driver.h"
#include "cpu/conv/live_taps.h"
#include "cpu/conv/output_classes.h"
#include "cpu/conv/product/multiplier.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

template <class Real>
class DirectForward : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::cache_room;

 public:
  using Base::workspace;

  DirectForward(const Conv& problem, const Settings& settings, Packing packing)
      : Base(problem, settings),
        multiplier_(multiplier_for(kernels, conv, settings)),
        windows_(conv.windows()),
        seen_(multiplier_.channels == 1 ? with_row_taps_as_channels(conv) : conv),
        row_taps_(seen_.in_channels / conv.in_channels),
        input_words_(as_words(conv, &Conv::input, multiplier_.channels)),
        weights_(*this, settings, multiplier_, most_inputs() * per_value(), packing),
        panels_(weights_.panels),
        ins_(weights_.ins) {
    const Index words = weights_.words, residues = conv.upsampling();
    // Short cells that touch in the tensor are copied as one stretch.
    const bool touching = (input_words_ || multiplier_.channels == 1) &&
                          words < 2 * kernels.lanes && source().input.channel == 1 &&
                          source().input.spatial[2] == words;
    pitch_ = row_taps_ > 1 || touching ? words : spread_pitch<Real>(ins_.width / per_value());
    const bool may_view = multiplier_.channels == 1 && !conv.dilated();
    views_input_ = may_view && row_taps_ == 1 && windows_.addresses_in_place() &&
                   spreads(conv.input, ins_.width);
    views_output_ = may_view && conv.holds_vectors(conv.output) &&
                    (ins_.count == 1 || spreads(conv.output, panels_.width));
    // A task takes several panels, unless that leaves too few tasks of a useful size.
    Index panels = few_taps() ? 8 : 4;
    const double fewest = kFewestWindows * residues;
    const auto tasks_per_block = [&] { return conv.groups * ceil_div(panels_.count, panels); };
    while (panels > 1 && this->share_of_outputs(tasks_per_block()) < fewest) panels /= 2;
    const double sums_share = weights_.ahead ? 0.427 : 0.57;
    // Weights that are packed late are packed again for every block.
    const double wanted = std::min(conv.outputs(), weights_.ahead ? 48.0 * residues : HUGE_VAL);
    while (panels > 1 && cache_room(sums_share, panels * panels_.width) < wanted) panels /= 2;
    bundles_ = Chunks(panels_.count, panels, 1);

    const Index bundle_width = bundles_.width * panels_.width;
    const double share = std::max(this->share_of_outputs(tasks_per_block()), fewest / 2);
    const double outputs = std::min(cache_room(sums_share, bundle_width), share);
    // Cells in the padding are never touched, so they take no room in the cache.
    const double live = windows_.live_share();
    blocking = Blocking(windows_,
                        {.inputs = cache_room(0.356, pitch_) / std::max(live, 0.4),
                         .outputs = std::min(std::max(outputs / residues, residues > 1 ? 8.0 : 1.0),
                                             weights_.ahead ? 1024.0 : 2048.0),
                         .run_overhead = run_overhead(conv)});
    const Index cells = blocking.output_cells() * residues;
    const Index bundle_weights = bundles_.width * ins_.count * weights_.part_size();
    fetches_weights_ =
        !weights_.ahead || (row_taps_ == 1 && is_far(conv.caches, bundle_weights * sizeof(Real)));
    inputs_ = workspace.template per_worker<Real>(blocking.input_cells() * pitch_ + kernels.lanes);
    sums_ = workspace.template per_worker<Real>(cells * bundle_width);
    spare_ = workspace.template per_worker<Real>(cells * panels_.width);
    this->cycles = estimate();
  }

  void pack_weights(const Buffers& buffers, const Launch& launch) const {
    this->for_each_packed_part(launch, weights_.parts(), [&](Index part, int worker) {
      weights_.pack(weights_.access(*this, buffers, launch, worker), part);
    });
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    for_each_task(launch, workspace.workers(), sets() * blocking.count(),
                  [&](Index task, int worker) { compute(buffers, launch, worker, task); });
  }

 private:
  static constexpr double kFewestWindows = 256;

  Index sets() const { return conv.groups * bundles_.count; }
  bool few_taps() const { return conv.taps() < 4; }
  // Of a chunk: enough for a long sum even if each output has few taps.
  Index most_inputs() const {
    const double taps = 1.0 * conv.taps() / conv.upsampling();
    const double fit = cache_room(0.3, conv.taps() * PackedWeights<Real>::kPanelWidth);
    return std::clamp<double>(std::min(1024 / taps, fit), 64, 256);
  }
  // The input as it is staged, and the channels in each of its values.
  const Conv& source() const { return input_words_ ? *input_words_ : conv; }
  Index per_value() const { return input_words_ ? multiplier_.channels : 1; }

  double estimate() const {
    const double taps = conv.taps() * conv.live_share(), residues = conv.upsampling();
    const double blocks = blocking.count(), tasks = blocks * conv.groups * bundles_.count;
    // The few classes along a border cost little. Many small ones leave the register tile empty.
    const double classes = std::max(residues, class_count(seen_, blocking) / 2);
    const double weight_byte = cycles_per_byte(conv.caches, weights_.bytes());
    const double products =
        classes * product_cycles(kernels, conv.outputs() / blocks / classes, panels_.width,
                                 taps * weights_.words, taps / row_taps_) +
        (weights_.ahead ? taps * residues : conv.taps()) * weights_.words * panels_.width *
            sizeof(Real) * weight_byte * 0.32;
    const double staging =
        (views_input_ ? kInPlaceShare : 1) * copy_cycles(kernels, source(), source().input,
                                                         unpadded_traffic(windows_, blocking),
                                                         ins_[0].size() / per_value(), false);
    const double storing = (views_output_ ? kInPlaceShare : 1) *
                           copy_cycles(kernels, conv, conv.output,
                                       upsampled_traffic(conv, blocking), panels_[0].size(), false);
    const double per_group =
        ins_.count * (blocks * panels_.count * products +
                      bundles_.count * staging * (multiplier_.pack_rows ? 1.3 : 1)) +
        panels_.count * storing + bundles_.count * 2.4 * conv.outputs();
    const double work = conv.groups * per_group + tasks * (2 * kBlockCycles + 200 * classes);
    const double packing = weight_cycles(kernels, conv);
    const int workers = workspace.workers();
    if (!weights_.ahead) return elapsed(work + 0.6 * blocks * packing, tasks, workers);
    return elapsed(work, tasks, workers) + this->packing_cycles(packing, weights_.parts());
  }

  // The taps that some output of the block needs.
  std::array<Range, kAxes> used_taps(const OutputClasses& sorted) const {
    std::array<Range, kAxes> taps;
    for (int a = 0; a < kAxes; ++a) {
      // Later outputs use earlier taps.
      taps[a] = conv.transposes ? Range{0, conv.axes[a].taps}
                                : Range{sorted.classes.back().taps[a].begin,
                                        sorted.classes.front().taps[a].end};
    }
    return taps;
  }

  // One segment for each live tap, or for each row of taps whose inputs and weights touch.
  void list_segments(const OutputClasses& sorted, const OutputClasses::Class& outputs, Index depth,
                     std::vector<Segment>& segments) const {
    const Index tap_pitch = row_taps_ * weights_.tap_pitch(), row = outputs.taps[2].size();
    segments.resize(outputs.tap_count());
    Segment* next = segments.data();
    sorted.for_each_tap(outputs,
                        [&](Index input, Index tap) { *next++ = {input, tap * tap_pitch, depth}; });
    if (segments.empty() || row == 1 || multiplier_.unsigned_a || row * depth > kLongestReduction ||
        segments[1].a - segments[0].a != depth ||
        segments[1].b - segments[0].b != depth * weights_.layout.width) {
      return;
    }
    const std::size_t rows = segments.size() / row;
    for (std::size_t i = 0; i < rows; ++i) {
      segments[i] = {segments[i * row].a, segments[i * row].b, row * depth};
    }
    segments.resize(rows);
  }

  void stage(const Region& region, const Buffers& buffers, Range channels, Index count,
             const Staged<Real>& staged) const {
    region.load_input(kernels, buffers, channels, staged);
    if (input_words_ ? !multiplier_.unsigned_a : multiplier_.channels == 1) return;
    region.for_each_run([&](Index cell, Index cells) {
      input_words_ ? multiplier_.make_unsigned(staged.at(cell, 0), cells * pitch_)
                   : multiplier_.pack_columns(staged.at(cell, 0), cells, count, pitch_);
    });
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, Index task) const {
    const auto [set, index] = this->split(task, sets(), weights_.bytes());
    const auto [next_set, next_index] = this->split(task + 1, sets(), weights_.bytes());
    const Index group = set / bundles_.count;
    const Range panels = bundles_[set % bundles_.count];
    const Block windows = blocking.block(index);
    if (windows.empty()) return;
    const Block block = upsampled(conv, row_taps_ > 1 ? windows : without_padding(conv, windows));
    const OutputWriter<Real> writer(kernels, conv, buffers, block,
                                    workspace.at(spare_, launch, worker));
    const auto outs = [&](Index panel) {
      return shifted(panels_[panel], group * conv.out_channels);
    };
    const auto sums = [&](Index panel) {
      const Index offset = (panel - panels.begin) * block.output.cells() * panels_.width;
      return Staged<Real>{workspace.at(sums_, launch, worker) + offset, panels_.width};
    };

    std::optional<TileScaling<Real>> in_place;
    if (views_output_)
      in_place = tile_scaling<Real>(conv, buffers, conv.out_channels, kernels.lanes);
    std::optional<TileScaling<Real>> scaling = in_place;
    if (!in_place && conv.out_channels % kernels.lanes == 0) {
      scaling = staged_scaling<Real>(conv, buffers);
    }
    const OutputClasses sorted(seen_, conv.transposes ? windows_ : seen_, windows,
                               views_input_
                                   ? CellOffsets::in_tensor(windows.input, conv.input)
                                   : CellOffsets::staged(windows.input, block.input, pitch_),
                               in_place ? CellOffsets::in_tensor(block.output, conv.output)
                                        : CellOffsets::staged(block.output, panels_.width));
    const Region region =
        Region::input(source(), block, row_taps_ > 1 ? Zeros::in_live_rows : Zeros::none);
    const Region following = next_index < blocking.count() && lies_far(conv, kInput)
                                 ? Region::input(source(), blocking.block(next_index), Zeros::none)
                                 : Region();
    const Staged<Real> staged{workspace.at(inputs_, launch, worker), pitch_};
    const auto channels = [&](Index chunk, Index of_group) {
      const Range ins = shifted(ins_[chunk], of_group * conv.in_channels);
      return Range{ins.begin / per_value(), ins.end / per_value()};
    };
    const auto weights = weights_.access(*this, buffers, launch, worker);
    Lookahead lookahead = this->new_lookahead(launch, worker);
    std::vector<Segment> segments;
    for (Index chunk = 0; chunk < ins_.count; ++chunk) {
      const Index depth = row_taps_ * ceil_div(ins_[chunk].size(), multiplier_.channels);
      const bool last_chunk = chunk + 1 == ins_.count;
      const Index next_chunk = last_chunk ? 0 : chunk + 1;
      if (!views_input_) stage(region, buffers, channels(chunk, group), ins_[chunk].size(), staged);
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        // What comes next: weights, this panel's outputs, and its share of the next inputs.
        const Index part = weights_.part_of(group, panel, chunk);
        const Index next = panel + 1 < panels.end
                               ? part + ins_.count
                               : weights_.part_of(group, panels.begin, next_chunk);
        const Range all = channels(next_chunk, last_chunk ? next_set / bundles_.count : group);
        const Range some =
            shifted(Chunks::part(panel - panels.begin,
                                 round_up(ceil_div(all.size(), panels.size()), 32), all.size()),
                    all.begin);
        lookahead.clear();
        if (fetches_weights_) weights_.anticipate(lookahead, weights, next, used_taps(sorted));
        if (last_chunk) writer.anticipate(lookahead, outs(panel));
        if (!some.empty()) {
          (last_chunk ? following : region).anticipate(lookahead, buffers[kInput], some);
        }
        if (scaling) scaling->first_channel = outs(panel).begin;
        Product<Real> product = weights_.layout.template read_by<Real>(
            {.a = views_input_
                      ? static_cast<const Real*>(buffers[kInput]) + channels(chunk, group).begin
                      : staged.data,
             .b = weights_.get(weights, part),
             .c = in_place ? static_cast<Real*>(buffers[kOutput]) + outs(panel).begin
                           : sums(panel).data,
             .vectors = ceil_div(panels_[panel].size(), kernels.lanes),
             .a_step = 1,
             .b_step = 1,
             .accumulate = chunk > 0,
             .lookahead = &lookahead,
             .scaling = last_chunk && scaling ? &*scaling : nullptr,
             .missing_lanes = in_place ? -outs(panel).size() & (kernels.lanes - 1) : 0});
        lookahead.spread_over(sorted.live_taps * depth * product.vectors);
        for (const OutputClasses::Class& outputs : sorted.classes) {
          list_segments(sorted, outputs, depth, segments);
          Real offset[PackedWeights<Real>::kPanelWidth];
          product.start = chunk == 0 && multiplier_.unsigned_a ? offset : nullptr;
          if (product.start) weights_.find_offset(weights, part, segments, offset);
          product.rows = outputs.rows.size();
          product.row_pairs = sorted.rows.get() + outputs.rows.begin;
          multiply_in_stages(multiplier_, product, segments, kLongestReduction);
        }
        if (!last_chunk) continue;
        in_place  ? writer.activate_in_place(outs(panel))
        : scaling ? writer.write_scaled(outs(panel), sums(panel))
                  : writer.write(outs(panel), sums(panel), multiplier_.integer_sums);
      }
    }
  }

  const Multiplier<Real>& multiplier_;
  bool fetches_weights_, views_input_, views_output_;
  Conv windows_;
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
  std::vector plans{make_plan<DirectForward>("direct", conv, settings, Packing::ahead)};
  // The offsets of int8 need every part.
  if (conv.dtype == DType::int8 || plans[0].packing.bytes > 0) return plans;
  plans.push_back(make_plan<DirectForward>("direct", conv, settings, Packing::in_task));
  plans.back().variant = "packing late";
  std::ranges::stable_sort(plans, {}, &Plan::cost);
  return plans;
}

}  // namespace dilconv::cpu
