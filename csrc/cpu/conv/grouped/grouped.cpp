// The algorithm for small groups: each lane of a vector is a group, so any group size fills it.
//
// A task takes some sets, each one vector of groups. Cells are staged as [set][channel][group] and
// weights as [tap][input][set][output][group]. A tensor with one adjacent channel per group lies
// that way already, and is used in place. The forward pass multiplies each of the OutputClasses,
// with outputs for rows and taps for steps. The weight gradient swaps those two.
#include <bit>

#include "cpu/conv/driver.h"
#include "cpu/conv/grouped/arguments.h"
#include "cpu/conv/output_classes.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

constexpr Index kMostGroupWeights = 4096;
constexpr Index kWidestTask = 256;  // in channels

// The blocking and the staging, which both passes share.
template <class Real>
struct Grouped : Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::cache_room, Base::conv, Base::kernels, Base::workspace;

  Grouped(const Conv& problem, const Settings& settings, Index sets)
      : Base(problem, settings),
        windows(conv.windows()),
        chunks(conv.groups, sets * kernels.lanes, kernels.lanes),
        input_pitch(pitch_of(conv.in_channels)),
        output_pitch(pitch_of(conv.out_channels)) {
    // Cells a multiple of 2 KiB apart would all compete for two sets of the nearest cache, unless
    // a tile takes each of them whole lines at a time.
    const bool may_view = conv.groups % kernels.lanes == 0 &&
                          (conv.groups * sizeof(Real) % 2048 != 0 || is_depthwise()) &&
                          !conv.dilated();
    views_input = may_view && conv.in_channels == 1 && windows.addresses_in_place();
    views_output = may_view && conv.out_channels == 1 && conv.holds_vectors(conv.output);
    const double input_bytes = 1.0 * sizeof(Real) * conv.batch * conv.groups * conv.input_cells();
    fetches_ahead = views_input && is_past_near_caches(conv.caches, input_bytes);
    const double share = std::max(this->share_of_written_outputs(chunks.count), 128.0);
    const double outputs = std::min({cache_room(0.25, output_pitch), share, 2048.0});
    blocking = Blocking(
        windows, {.inputs = cache_room(0.35, input_pitch) / std::max(windows.live_share(), 0.4),
                  .outputs = outputs / conv.upsampling(),
                  .run_overhead = run_overhead(conv)});
    output_size = blocking.output_cells() * conv.upsampling() * output_pitch;
    inputs =
        workspace.template per_worker<Real>(views_input ? 0 : blocking.input_cells() * input_pitch);
    sums = workspace.template per_worker<Real>(output_size);
  }

  bool is_depthwise() const { return conv.in_channels * conv.out_channels == 1; }
  Index pitch_of(Index channels) const {
    const Index width = chunks.width * channels;
    return width * sizeof(Real) <= 128 ? width : spread_pitch<Real>(width);
  }
  static Range channels_of(Range groups, Index each) {
    return {groups.begin * each, groups.end * each};
  }
  Index sets_in(Range groups) const { return ceil_div(groups.size(), kernels.lanes); }
  Index terms() const { return conv.taps() * conv.in_channels; }
  Index chunk_weights() const { return terms() * output_pitch; }

  // Calls visit(StagedWeights) for the parts of a chunk's weights at `data`.
  template <class Visit>
  void for_each_weight_part(Range groups, Real* data, const Visit& visit) const {
    const Index step = conv.out_channels == 1 ? groups.size() : kernels.lanes;
    for (Index g = 0; g < groups.size(); g += step) {
      for (Index o = 0; o < conv.out_channels; ++o) {
        auto part =
            StagedWeights<Real>::of(conv, groups.begin + g, {o, o + 1}, {0, conv.in_channels},
                                    data + g * conv.out_channels + o * kernels.lanes, output_pitch,
                                    conv.in_channels * output_pitch);
        part.lanes = std::min(step, groups.size() - g);
        part.lane_stride = conv.weight_group;
        visit(part);
      }
    }
  }

  void regroup(const Region& region, const Staged<Real>& staged, Range groups, Index channels,
               bool to_lanes) const {
    if (channels == 1) return;
    region.for_each_run([&](Index cell, Index count) {
      Real* const values = staged.at(cell, 0);
      kernels.regroup(
          {values, values, count, staged.pitch, staged.pitch, sets_in(groups), channels, to_lanes});
    });
  }

  // Whether regrouping can be the copy from a tensor, or to it.
  bool regroups_directly(const Strides& strides, Range groups, Index channels) const {
    return channels > 1 && conv.holds_vectors(strides) && groups.size() % kernels.lanes == 0;
  }

  // kInput or kOutput, as a LaneProduct takes it.
  void stage(const Region& region, const Buffers& buffers, ConvBuffer tensor, Range groups,
             const Staged<Real>& staged) const {
    const bool is_input = tensor == kInput;
    const Index each = is_input ? conv.in_channels : conv.out_channels;
    if (!regroups_directly(is_input ? conv.input : conv.output, groups, each) ||
        (is_input && conv.prologue.any())) {
      region.fetch(kernels, buffers, tensor, channels_of(groups, each), staged, false);
      return regroup(region, staged, groups, each, true);
    }
    const Real* const first = static_cast<const Real*>(buffers[tensor]) + groups.begin * each;
    region.for_each_stretch([&](Index cell, Cells cells) {
      kernels.regroup({first + cells.offset, staged.at(cell, 0), cells.count, cells.step,
                       staged.pitch, sets_in(groups), each, true});
    });
  }

  // `block` is without_padding(). The result goes with input_offsets().
  const Real* fetch_inputs(const Buffers& buffers, const Launch& launch, int worker,
                           const Block& block, Range groups) const {
    if (views_input) return static_cast<const Real*>(buffers[kInput]) + groups.begin;
    const Staged<Real> staged{workspace.at(inputs, launch, worker), input_pitch};
    stage(Region::input(conv, block, Zeros::none), buffers, kInput, groups, staged);
    return staged.data;
  }

  OutputClasses classify(const Block& whole, const Block& block, bool output_in_place) const {
    return {conv, windows, whole,
            views_input ? CellOffsets::in_tensor(whole.input, conv.input)
                        : CellOffsets::staged(whole.input, block.input, input_pitch),
            output_in_place ? CellOffsets::in_tensor(block.output, conv.output)
                            : CellOffsets::staged(block.output, output_pitch)};
  }

  // For each live tap and input channel: its offset from an output's window, and its weights'.
  void list_terms(const OutputClasses& sorted, const OutputClasses::Class& outputs,
                  std::vector<RowPair>& list) const {
    list.resize(outputs.tap_count() * conv.in_channels);
    RowPair* next = list.data();
    sorted.for_each_tap(outputs, [&](Index input, Index tap) {
      for (Index i = 0; i < conv.in_channels; ++i) {
        *next++ = {input + i * kernels.lanes, (tap * conv.in_channels + i) * output_pitch};
      }
    });
  }

  // Lists what a task reads and writes of sub-grids. The processor foresees other memory better
  // than so little arithmetic could hide it.
  void anticipate_task(Lookahead& lookahead, const Buffers& buffers, Index index,
                       Index chunk) const {
    if (!conv.dilated() || index >= blocking.count() || chunk >= chunks.count) return;
    const Block block = upsampled(conv, without_padding(conv, blocking.block(index)));
    Region::input(conv, block, Zeros::none)
        .anticipate(lookahead, buffers[kInput], channels_of(chunks[chunk], conv.in_channels));
    Region::output(conv, conv.output, block)
        .anticipate(lookahead, buffers[kOutput], channels_of(chunks[chunk], conv.out_channels));
  }

  // One thread's cycles for all but the weights, if a product has `rows` by `steps` on average.
  double work(double classes, double rows, double steps) const {
    const double sets = ceil_div(conv.groups, kernels.lanes), blocks = blocking.count();
    const double column_tiles = ceil_div(conv.out_channels, 4);
    const double columns = conv.out_channels / column_tiles;
    const double row_tiles = std::ceil(rows / std::min(8.0, std::floor(12 / std::ceil(columns))));
    const double tile = rows / row_tiles;
    // Cells of a tensor, or of many sub-grids, lie far apart, and few of them stay in the nearest
    // cache.
    const double load =
        (views_input || conv.dilated() ? 1.5 : 0.85) * (0.5 + multiply_add_cycles(kernels));
    const double step = std::max(
        {(multiply_add_cycles(kernels) + 0.12) * tile * columns, load * (tile + columns + 1), 3.5});
    const double products =
        classes * row_tiles * column_tiles * (steps * step + 14 + tile * (1 + columns));
    const auto moving = [&](const Strides& strides, Traffic traffic, Index channels, bool views) {
      const bool shuffled = channels <= 8 && std::has_single_bit<std::size_t>(channels);
      const double regrouping =
          shuffled ? 1.3 * std::log2(channels) / kernels.lanes : 1.1;  // per value
      const Index width = chunks[0].size() * channels;
      // A cell that ends within a vector takes masked loads and stores.
      const double share = views ? kInPlaceShare : width % kernels.lanes != 0 ? 1.5 : 1;
      return share * copy_cycles(kernels, conv, strides, traffic, width, false) +
             regrouping * traffic.cells * width;
    };
    return sets * blocks * products +
           chunks.count * (moving(conv.input, unpadded_traffic(windows, blocking), conv.in_channels,
                                  views_input) +
                           moving(conv.output, upsampled_traffic(conv, blocking), conv.out_channels,
                                  views_output) +
                           2.4 * conv.outputs() +
                           blocks * (1.5 * kBlockCycles + classes * (150 + 5 * live_terms())));
  }
  double live_terms() const { return terms() * conv.live_share(); }
  double weight_work() const {
    const double sets = ceil_div(conv.groups, kernels.lanes);
    return sets * conv.out_channels * (5.0 * terms() + (conv.out_channels > 1 ? 150 : 0));
  }

  Conv windows;
  Chunks chunks;  // of groups
  Index input_pitch, output_pitch, output_size;
  bool views_input, views_output, fetches_ahead;
  Slot<Real> inputs, sums;
};

template <class Real>
class GroupedForward : public Grouped<Real> {
  using Base = Grouped<Real>;
  using Base::blocking, Base::chunks, Base::conv, Base::kernels;

 public:
  using Base::workspace;

  GroupedForward(const Conv& problem, const Settings& settings, Index sets)
      : Base(problem, settings, sets) {
    this->packed.reserve(chunks.count * this->chunk_weights(), settings, workspace,
                         {conv.groups, kernels.lanes, chunks.width});
    spare_ = workspace.template per_worker<Real>(this->output_size);
    const double classes = class_count(conv, blocking);
    const double work =
        this->work(classes, conv.outputs() / blocking.count() / classes, this->live_terms());
    this->cycles = elapsed(work, chunks.count * blocking.count(), workspace.workers()) +
                   this->packing_cycles(this->weight_work(), chunks.count);
  }

  void pack_weights(const Buffers& buffers, const Launch& launch) const {
    this->for_each_packed_part(launch, chunks.count, [&](Index chunk, int) {
      this->for_each_weight_part(chunks[chunk], weights(buffers, launch, chunk),
                                 [&](auto& part) { part.load(kernels, conv, buffers[kWeight]); });
    });
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    for_each_task(launch, workspace.workers(), chunks.count * blocking.count(),
                  [&](Index task, int worker) { compute(buffers, launch, worker, task); });
  }

 private:
  Real* weights(const Buffers& buffers, const Launch& launch, Index chunk) const {
    return this->packed.at(buffers, workspace, launch) + chunk * this->chunk_weights();
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, Index task) const {
    const auto [chunk, index] = this->split(task, chunks.count);
    const auto [next_chunk, next_index] = this->split(task + 1, chunks.count);
    const Block whole = blocking.block(index);
    if (whole.empty()) return;
    const Block block = upsampled(conv, without_padding(conv, whole));
    const Range groups = chunks[chunk], outs = Base::channels_of(groups, conv.out_channels);
    std::optional<TileScaling<Real>> in_place;
    if (this->views_output) in_place = tile_scaling<Real>(conv, buffers);
    std::optional<TileScaling<Real>> scaling = in_place;
    if (!in_place && conv.out_channels == 1 && groups.size() % kernels.lanes == 0) {
      scaling = staged_scaling<Real>(conv, buffers);
    }
    if (scaling) scaling->first_channel = outs.begin;
    const bool scales = scaling && has_scaling(conv, buffers);
    const OutputClasses sorted = this->classify(whole, block, in_place.has_value());
    const OutputWriter<Real> writer(kernels, conv, buffers, block,
                                    workspace.at(spare_, launch, worker));
    const Staged<Real> sums{workspace.at(this->sums, launch, worker), this->output_pitch};
    Lookahead lookahead = this->new_lookahead(launch, worker);
    this->anticipate_task(lookahead, buffers, next_index, next_chunk);
    LaneProduct<Real> product{
        .a = this->fetch_inputs(buffers, launch, worker, block, groups),
        .b = weights(buffers, launch, chunk),
        .c = in_place ? static_cast<Real*>(buffers[kOutput]) + outs.begin : sums.data,
        .columns = conv.out_channels,
        .sets = this->sets_in(groups),
        .a_set = conv.in_channels * kernels.lanes,
        .fetches_ahead = this->fetches_ahead,
        .lookahead = &lookahead};
    lookahead.spread_over(sorted.live_taps * conv.in_channels * conv.out_channels * product.sets);
    std::vector<RowPair> terms;
    for (const OutputClasses::Class& outputs : sorted.classes) {
      this->list_terms(sorted, outputs, terms);
      product.rows = sorted.rows.get() + outputs.rows.begin;
      product.row_count = outputs.rows.size();
      const auto count = static_cast<Index>(terms.size());
      for (Index done = 0; done == 0 || done < count; done += kLongestReduction) {
        product.steps = terms.data() + done;
        product.step_count = std::min(kLongestReduction, count - done);
        product.accumulate = done > 0;
        product.scaling = scales && done + kLongestReduction >= count ? &*scaling : nullptr;
        kernels.multiply_lanes(product);
      }
    }
    if (in_place) return writer.activate_in_place(outs);
    if (!has_epilogue(conv, buffers) &&
        this->regroups_directly(conv.output, groups, conv.out_channels)) {
      Real* const first = static_cast<Real*>(buffers[kOutput]) + outs.begin;
      return writer.region().for_each_stretch([&](Index cell, Cells cells) {
        kernels.regroup({sums.at(cell, 0), first + cells.offset, cells.count, sums.pitch,
                         cells.step, product.sets, conv.out_channels, false});
      });
    }
    this->regroup(writer.region(), sums, groups, conv.out_channels, false);
    scaling ? writer.write_scaled(outs, sums) : writer.write(outs, sums);
  }

  Slot<Real> spare_;
};

template <class Real>
class GroupedWeightGrad : public Grouped<Real> {
  using Base = Grouped<Real>;
  using Base::blocking, Base::chunks, Base::conv, Base::kernels;

 public:
  using Base::workspace;

  GroupedWeightGrad(const Conv& problem, const Settings& settings, Index sets)
      : Base(problem, settings, sets) {
    const double cells = conv.outputs() / blocking.count();
    const double stages = class_count(conv, blocking) + std::floor(cells / kDepth);
    totals_ = SplitSums<Real>({chunks.count, blocking.count(), 1, this->chunk_weights(), stages},
                              workspace);
    const double work = this->work(stages, std::max(this->live_terms(), 1.0), cells / stages) +
                        totals_.splits() * this->weight_work();
    this->cycles = elapsed(work * totals_.imbalance(), workspace.workers(), workspace.workers());
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    totals_.run(
        kernels, workspace, launch,
        [&](Index chunk, Index index, Real* totals, int worker) {
          add(buffers, launch, worker, chunk, index, totals);
        },
        [&](Index chunk, Index, Real* totals, int) {
          this->for_each_weight_part(chunks[chunk], totals, [&](auto& part) {
            part.store(kernels, conv, buffers[kWeight]);
          });
        });
  }

 private:
  static constexpr Index kDepth = 48;  // keeps the cells of a product in the nearest cache

  void add(const Buffers& buffers, const Launch& launch, int worker, Index chunk, Index index,
           Real* totals) const {
    const Block whole = blocking.block(index);
    if (whole.empty()) return;
    const Block block = without_padding(conv, whole);
    const Range groups = chunks[chunk], outs = Base::channels_of(groups, conv.out_channels);
    const Staged<Real> grads{workspace.at(this->sums, launch, worker), this->output_pitch};
    if (!this->views_output) {
      this->stage(Region::output(conv, conv.output, block), buffers, kOutput, groups, grads);
    }
    const OutputClasses sorted = this->classify(whole, block, this->views_output);
    Lookahead lookahead = this->new_lookahead(launch, worker);
    const bool last = index + 1 == blocking.count();
    this->anticipate_task(lookahead, buffers, last ? 0 : index + 1, chunk + last);
    LaneProduct<Real> product{.a = this->fetch_inputs(buffers, launch, worker, block, groups),
                              .b = this->views_output
                                       ? static_cast<const Real*>(buffers[kOutput]) + outs.begin
                                       : grads.data,
                              .c = totals,
                              .columns = conv.out_channels,
                              .sets = this->sets_in(groups),
                              .a_set = conv.in_channels * kernels.lanes,
                              .accumulate = true,
                              .fetches_ahead = this->fetches_ahead,
                              .lookahead = &lookahead};
    lookahead.spread_over(sorted.live_taps * conv.in_channels * conv.out_channels * product.sets);
    std::vector<RowPair> terms;
    for (const OutputClasses::Class& outputs : sorted.classes) {
      if (outputs.tap_count() == 0) continue;
      this->list_terms(sorted, outputs, terms);
      product.rows = terms.data();
      product.row_count = terms.size();
      const Chunks stages(outputs.rows.size(), kDepth, 1);
      for (Index stage = 0; stage < stages.count; ++stage) {
        product.steps = sorted.rows.get() + outputs.rows.begin + stages[stage].begin;
        product.step_count = stages[stage].size();
        kernels.multiply_lanes(product);
      }
    }
  }

  SplitSums<Real> totals_;
};

const char* refusal(const Conv& conv) {
  if (conv.groups == 1) return "a single group";
  if (std::max(conv.in_channels, conv.out_channels) > kMostGroupChannels) {
    return "more than 16 channels per group";
  }
  if (conv.in_channels * conv.out_channels == 1 && conv.dilated() && !conv.strided) {
    return "a depthwise layer whose sub-grids share their loads";
  }
  if (conv.dtype == DType::int8 && conv.taps() * conv.in_channels > kExactInt8Terms) {
    return "an int8 sum of more than 1024 products";
  }
  if (conv.taps() > kMostGroupWeights / (conv.in_channels * conv.out_channels)) {
    return "more than 4096 weights per group";
  }
  return nullptr;
}

}  // namespace

std::vector<Plan> plan_grouped(const Conv& conv, const Settings& settings) {
  if (const char* reason = refusal(conv)) return {declined("grouped", reason)};
  const auto plan_with = [&](Index sets) {
    return conv.pass == Pass::forward
               ? make_plan<GroupedForward>("grouped", conv, settings, sets)
               : make_plan<GroupedWeightGrad>("grouped", conv, settings, sets);
  };
  // Wider tasks read longer stretches of a channels-last tensor, but their blocks are smaller.
  const Index lanes =
      kernels_for<float>(settings.isa).lanes / (conv.dtype == DType::float64 ? 2 : 1);
  const Index channels = lanes * std::max(conv.in_channels, conv.out_channels);
  const Index weights = conv.taps() * conv.in_channels * conv.out_channels;
  Plan best = plan_with(1);
  for (Index sets = 2; sets * channels <= kWidestTask && sets * weights <= kMostGroupWeights &&
                       sets / 2 * lanes < conv.groups;
       sets *= 2) {
    Plan wider = plan_with(sets);
    if (wider.cost < best.cost) best = std::move(wider);
  }
  return {best};
}

}  // namespace dilconv::cpu
