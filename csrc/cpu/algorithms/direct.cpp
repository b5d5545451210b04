// The direct forward pass, which accepts every problem.
//
// Vectors run along output channels. Inputs are staged as [cell][channel], weights are packed as
// [group][panel of outputs][chunk of inputs][tap][input][output], and sums are
// [panel][cell][output]. A block's outputs are sorted by their live taps, so no tap in the padding
// is ever multiplied.
#include <cstring>

#include "cpu/algorithms/algorithms.h"
#include "cpu/live_taps.h"
#include "cpu/multiplier.h"
#include "cpu/output_writer.h"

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

// Packing all weights ahead sends them through memory three times. With few outputs it is cheaper
// for each task to pack a part just before it uses it.
enum class Packing { ahead, in_task };

template <class Real>
class DirectForward : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::room;

 public:
  using Base::workspace;

  DirectForward(const Conv& problem, const Settings& settings, Packing packing, bool repairs)
      : Base(problem, settings),
        multiplier_(multiplier_for(kernels, conv.dtype, settings)),
        packs_ahead_(packing == Packing::ahead),
        repairs_(repairs),
        seen_(multiplier_.channels == 1 ? with_row_taps_as_channels(conv) : conv),
        row_taps_(seen_.in_channels / conv.in_channels),
        input_words_(as_words(conv, &Conv::input, multiplier_.channels)),
        weight_words_(as_words(conv, &Conv::weight, multiplier_.channels)) {
    const int workers = workspace.workers();
    const bool few_taps = conv.taps() < 4;
    panels_ = Chunks(conv.out_channels, kPanelWidth, kernels.lanes);
    const Index per_value = input_words_ ? multiplier_.channels : 1;
    ins_ = Chunks(conv.in_channels, (few_taps ? 256 : 64) * per_value, kPackedInputs);
    words_ = ceil_div(ins_[0].size(), multiplier_.channels);
    // Short cells that touch in the tensor are copied as one stretch.
    const bool touching = (input_words_ || multiplier_.channels == 1) &&
                          words_ < 2 * kernels.lanes && source().input.channel == 1 &&
                          source().input.spatial[2] == words_;
    pitch_ = row_taps_ > 1 || touching ? words_ : spread_pitch<Real>(ins_.width / per_value);
    views_input_ = multiplier_.channels == 1 && row_taps_ == 1 && spreads(conv.input, ins_.width);
    views_output_ = conv.out_channels % kernels.lanes == 0 &&
                    (ins_.count == 1 || spreads(conv.output, panels_.width));
    // A task takes several panels, unless that leaves too few tasks of a useful size.
    Index panels = few_taps ? 8 : 4;
    const auto tasks_per_block = [&] { return conv.groups * ceil_div(panels_.count, panels); };
    while (panels > 1 && this->share_of_outputs(tasks_per_block()) < kFewestOutputs) panels /= 2;
    const double sums_bytes = (packs_ahead_ ? 384 : 512) * kKiB;
    while (!packs_ahead_ && panels > 1 &&
           room(sums_bytes, panels * panels_.width) < conv.outputs()) {
      panels /= 2;
    }
    bundles_ = Chunks(panels_.count, panels, 1);

    const Index bundle_width = bundles_.width * panels_.width;
    const double share = std::max(this->share_of_outputs(tasks_per_block()), kFewestOutputs / 2);
    // Cells in the padding are never touched, so they take no room in the cache.
    const double live = conv.live_share();
    blocking = Blocking(conv, {.inputs = room(320 * kKiB, pitch_) / std::max(live, 0.4),
                               .outputs = std::min({room(sums_bytes, bundle_width), share,
                                                    packs_ahead_ ? 1024.0 : 2048.0}),
                               .run_overhead = run_overhead(conv)});
    const Index cells = blocking.output_cells();
    const Index parts = conv.groups * panels_.count * ins_.count;
    packed_ = packs_ahead_ ? workspace.template shared<Real>(parts * part_size())
                           : workspace.template per_worker<Real>(part_size());
    far_weights_ =
        row_taps_ == 1 && bundles_.width * ins_.count * part_size() * sizeof(Real) > 256 * kKiB;
    if (multiplier_.unsigned_a) {
      offsets_ = workspace.template shared<Real>(parts * conv.taps() * kPanelWidth);
    }
    if (multiplier_.pack_rows) {
      unpacked_ = workspace.template per_worker<Real>(conv.taps() * kPackedInputs * panels_.width);
    }
    inputs_ = workspace.template per_worker<Real>(blocking.input_cells() * pitch_ + kernels.lanes);
    sums_ = workspace.template per_worker<Real>(cells * bundle_width);
    spare_ = workspace.template per_worker<Real>(cells * panels_.width);

    const double taps = conv.taps() * live;
    const double blocks = blocking.count(), tasks = blocks * conv.groups * bundles_.count;
    const double weight_byte = cycles_per_byte(parts * part_size() * sizeof(Real));
    const double products = product_cycles(kernels, conv.outputs() / blocks, panels_.width,
                                           taps * words_, taps / row_taps_) +
                            (packs_ahead_ ? taps : conv.taps()) * words_ * panels_.width *
                                sizeof(Real) * weight_byte * 0.32;
    const double staging = viewed_share(conv, conv.input, views_input_) *
                           copy_cycles(kernels, source(), source().input, blocking.input_traffic(),
                                       ins_[0].size() / per_value, false);
    const double storing = viewed_share(conv, conv.output, views_output_) *
                           copy_cycles(kernels, conv, conv.output, blocking.output_traffic(),
                                       panels_[0].size(), false);
    const double per_group =
        ins_.count * (blocks * panels_.count * products +
                      bundles_.count * staging * (multiplier_.pack_rows ? 1.3 : 1)) +
        panels_.count * storing + bundles_.count * 2.4 * conv.outputs();
    const double work = conv.groups * per_group + tasks * kBlockCycles;
    const double weights = weight_cycles(kernels, conv);
    this->cycles = packs_ahead_
                       ? elapsed(work, tasks, workers) +
                             elapsed(weights + parts * part_size() * sizeof(Real) * weight_byte,
                                     parts, workers)
                       : elapsed(work + blocks * weights * 0.6, tasks, workers);
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    const int workers = workspace.workers();
    for_each_task(launch, workers, packs_ahead_ ? conv.groups * panels_.count * ins_.count : 0,
                  [&](Index part, int worker) { pack(buffers, launch, worker, part); });
    for_each_task(launch, workers, conv.groups * bundles_.count * blocking.count(),
                  [&](Index task, int worker) {
                    const Index set = task / blocking.count();
                    compute(buffers, launch, worker, task % blocking.count(), set / bundles_.count,
                            bundles_[set % bundles_.count]);
                  });
  }

 private:
  static constexpr Index kPanelBytes = 256, kPanelWidth = kPanelBytes / sizeof(Real);
  static constexpr Index kPackedInputs = 16;  // whole vectors and whole words on every target
  static constexpr double kFewestOutputs = 256;

  Index tap_pitch() const { return words_ * panels_.width; }
  Index part_size() const { return conv.taps() * tap_pitch(); }
  Index part_of(Index group, Index panel, Index chunk) const {
    return (group * panels_.count + panel) * ins_.count + chunk;
  }

  // The input as it is staged.
  const Conv& source() const { return input_words_ ? *input_words_ : conv; }

  void pack_words(const Buffers& buffers, Real* unpacked, Index group, Range outs, Range ins,
                  Real* packed) const {
    const Index channels = multiplier_.channels, width = panels_.width;
    for (Index first = 0; first < ins.size(); first += kPackedInputs) {
      const Range some{ins.begin + first, std::min(ins.end, ins.begin + first + kPackedInputs)};
      StagedWeights<Real>::of(conv, group, outs, some, unpacked, width, kPackedInputs * width)
          .load(kernels, conv, buffers[kWeight]);
      for (Index tap = 0; tap < conv.taps(); ++tap) {
        for (Index i = 0, word = first / channels; i < some.size(); i += channels, ++word) {
          multiplier_.pack_rows(unpacked + (tap * kPackedInputs + i) * width, some.size() - i,
                                width, packed + tap * tap_pitch() + word * width,
                                round_up(outs.size(), kernels.lanes));
        }
      }
    }
  }

  struct Part {
    Index group;
    Range outs, ins;
  };
  Part locate(Index part) const {
    return {part / ins_.count / panels_.count, panels_[part / ins_.count % panels_.count],
            ins_[part % ins_.count]};
  }
  Real* packed_part(const Launch& launch, int worker, Index part) const {
    return workspace.at(packed_, launch, worker) + (packs_ahead_ ? part * part_size() : 0);
  }

  void pack(const Buffers& buffers, const Launch& launch, int worker, Index part) const {
    const auto [group, outs, ins] = locate(part);
    const Index width = panels_.width;
    Real* const packed = packed_part(launch, worker, part);
    const int channels = multiplier_.channels;
    if (channels == 1 || weight_words_) {
      const Conv& stored = weight_words_ ? *weight_words_ : conv;
      StagedWeights<Real>::of(stored, group, outs, {ins.begin / channels, ins.end / channels},
                              packed, width, tap_pitch())
          .load(kernels, stored, buffers[kWeight]);
    } else {
      pack_words(buffers, workspace.at(unpacked_, launch, worker), group, outs, ins, packed);
    }
    if (!multiplier_.unsigned_a) return;
    // What each tap would sum to on zeros, which are held as 128.
    Real zeros;
    std::memset(&zeros, 128, sizeof zeros);
    for (Index tap = 0; tap < conv.taps(); ++tap) {
      const Segment segment{0, tap * tap_pitch(), ceil_div(ins.size(), channels)};
      multiplier_.multiply(
          {.a = &zeros,
           .b = packed,
           .c = workspace.at(offsets_, launch) + (part * conv.taps() + tap) * kPanelWidth,
           .rows = 1,
           .vectors = ceil_div(outs.size(), kernels.lanes),
           .b_step = width,
           .segments = &segment,
           .segment_count = 1});
    }
  }

  // Minus what a panel's live taps will add for holding `a` unsigned.
  void find_offset(const Launch& launch, Index first_part, const std::vector<Segment>& segments,
                   Real* row) const {
    using Words = std::array<std::uint32_t, kPanelBytes / 4>;
    Words total{}, offsets;
    for (const Segment& segment : segments) {
      const Real* from = workspace.at(offsets_, launch) +
                         (first_part * conv.taps() + segment.b / tap_pitch()) * kPanelWidth;
      for (Index chunk = 0; chunk < ins_.count; ++chunk, from += conv.taps() * kPanelWidth) {
        std::memcpy(&offsets, from, kPanelBytes);
        for (std::size_t i = 0; i < total.size(); ++i) total[i] -= offsets[i];
      }
    }
    std::memcpy(row, &total, kPanelBytes);
  }

  // The taps of a packed part that some output of the block uses.
  void anticipate_weights(Lookahead& lookahead, const Real* part,
                          const std::vector<OutputClass>& classes) const {
    // Later outputs use earlier taps.
    const auto &first = classes.back().taps, &last = classes.front().taps;
    for (Index z = first[0].begin; z < last[0].end; ++z) {
      for (Index y = first[1].begin; y < last[1].end; ++y) {
        const Index tap = (z * conv.axes[1].taps + y) * conv.axes[2].taps + first[2].begin;
        lookahead.add(part + tap * tap_pitch(),
                      (last[2].end - first[2].begin) * tap_pitch() * sizeof(Real));
      }
    }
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
      return input_words_ ? Range{ins.begin / multiplier_.channels, ins.end / multiplier_.channels}
                          : ins;
    };
    double live_taps = 0;
    for (const OutputClass& outputs : classes) {
      const auto& [z, y, x] = outputs.taps;
      live_taps += outputs.rows.size() * z.size() * y.size() * x.size();
    }
    const Region following = index + 1 < blocking.count()
                                 ? Region::input(source(), blocking.block(index + 1), Zeros::none)
                                 : Region();
    Lookahead lookahead = this->new_lookahead(launch, worker);
    for (Index chunk = 0; chunk < ins_.count; ++chunk) {
      const Range ins = ins_[chunk];
      const bool last_chunk = chunk + 1 == ins_.count;
      const Staged<Real> inputs =
          region.fetch(kernels, buffers[kInput], channels(chunk), staged, views_input_);
      if (input_words_ ? multiplier_.unsigned_a : multiplier_.channels > 1) {
        region.for_each_run([&](Index cell, Index count) {
          input_words_ ? multiplier_.make_unsigned(inputs.at(cell, 0), count * pitch_)
                       : multiplier_.pack_columns(inputs.at(cell, 0), count, ins.size(), pitch_);
        });
      }
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Index part = part_of(group, panel, chunk);
        const Index vectors = ceil_div(panels_[panel].size(), kernels.lanes);
        // What comes next: weights, this panel's outputs, and its share of the next inputs.
        const Index next = panel + 1 < panels.end
                               ? part + ins_.count
                               : part_of(group, panels.begin, last_chunk ? 0 : chunk + 1);
        const Index next_chunk = last_chunk ? 0 : chunk + 1;
        const Range all = channels(next_chunk);
        const Range some =
            shifted(Chunks::part(panel - panels.begin,
                                 round_up(ceil_div(all.size(), panels.size()), 32), all.size()),
                    all.begin);
        lookahead.clear();
        if (!packs_ahead_) {
          pack(buffers, launch, worker, part);
          const auto [_, next_outs, next_ins] = locate(next);
          StagedWeights<Real>::of(conv, group, next_outs, next_ins, nullptr, 0, 0)
              .anticipate(lookahead, conv, buffers[kWeight]);
        } else if (far_weights_) {
          anticipate_weights(lookahead, packed_part(launch, worker, next), classes);
        }
        if (last_chunk) writer.anticipate(lookahead, outs(panel));
        if (!some.empty()) {
          (last_chunk ? following : region).anticipate(lookahead, buffers[kInput], some);
        }
        const auto in_place = views_output_ ? writer.in_place(outs(panel)) : std::nullopt;
        const Staged<Real> target = in_place.value_or(sums(panel));
        lookahead.spread_over(live_taps * row_taps_ * words_ * vectors);
        for (const OutputClass& outputs : classes) {
          tap_segments(seen_, block, outputs.taps, inputs.pitch, row_taps_ * tap_pitch(),
                       row_taps_ * ceil_div(ins.size(), multiplier_.channels), segments);

          Real offset[kPanelWidth];
          const bool offsets = chunk == 0 && multiplier_.unsigned_a;
          if (offsets) find_offset(launch, part, segments, offset);
          const Product<Real> product{.a = inputs.data,
                                      .b = packed_part(launch, worker, part),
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
        if (last_chunk && !in_place)
          writer.write(outs(panel), sums(panel), multiplier_.integer_sums);
      }
    }
  }

  const Multiplier<Real>& multiplier_;
  bool packs_ahead_, repairs_, far_weights_, views_input_, views_output_;
  Conv seen_;       // by the products
  Index row_taps_;  // that they take for channels
  std::optional<Conv> input_words_, weight_words_;
  Chunks panels_, ins_, bundles_;
  Index words_, pitch_;
  Slot<Real> packed_, offsets_, unpacked_, inputs_, sums_, spare_;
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
