// The matrix algorithm's forward pass: a block's unfolded windows times the weight.
//
// A task is one block of positions and one chunk of a group's output channels. The block's windows
// stay in cache, as the Multiplication's held operand, while the weight streams past them.
//
//   vectors run along    the sums are     the weight is
//   positions            planar           read in place, unless it is frozen
//   output channels      channels-last    packed in panels
//   terms                either           read in place, unless it is frozen
//
// The last form, inner products, suits very few positions. The other two store their sums straight
// in the output if it has their layout. Otherwise the sums are staged for an OutputWriter.
#include "cpu/conv/matrix/passes.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

// The room for a task's sums, as a share of the level 2 cache. Sums that go straight to the output
// are not read again for a copy, so they may overflow it.
constexpr double kCacheShareOfStagedSums = 0.4, kCacheShareOfSumsInPlace = 1.2;
// They also stay within this share of what a block may stage.
constexpr double kStagingShareOfSums = 0.6;
// A block this long reuses each weight well enough, so any further room goes to more channels.
constexpr double kEnoughPositions = 192;
// A block is not cut below so many register tiles of positions just to even out the threads' work.
constexpr Index kFewestTiles = 2;
// Starting a run of cells costs this algorithm so many times what it costs the others.
constexpr double kRunOverheadFactor = 2;
// Samples up to this size are expected to share a block, whose planar outputs then lie apart.
constexpr Index kSmallSampleCells = 256;
constexpr Index kChannelsPerPackingTask = 64;

// Fitted to timings, as in cost.h.
constexpr double kPackingCyclesPerVector = 3.2;
// Each separate stretch of a weight costs as much as reading so many more values. Stretches that
// are shorter still than the second figure get no slower.
constexpr double kStretchOverheadValues = 1024;
constexpr Index kShortStretchValues = 256;

template <class Real>
class MatrixForward : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels;
  using Multiply = Multiplication<Real>;
  using Tables = typename Unfolding<Real>::Tables;

 public:
  using Base::packed, Base::workspace;

  MatrixForward(const Conv& problem, const Settings& settings, const MatrixSchedule& schedule)
      : Base(problem, settings),
        schedule_(schedule),
        planar_sums_(!schedule.form.held_rows),
        terms_(conv.in_channels * conv.taps()),
        panel_width_(schedule.form.vectors_of_streamed()
                         ? Multiply::panel_width(kernels, conv.out_channels)
                         : 0),
        windows_(conv, kInput, schedule.order, schedule.form.vectors_of_held()) {
    cut_into_tasks();
    reserve_workspace(settings);
    Tables tables;
    multiplication_ = Multiply(*this, schedule.form,
                               windows_.describe(blocking.block(0), {0, conv.in_channels}, tables),
                               weights(nullptr, nullptr, 0).part(chunks_[0]));
    this->cycles = estimate_cycles();
  }

  void pack_weights(const Buffers& buffers, const Launch& launch) const {
    const Chunks parts = packed_parts();
    this->for_each_packed_part(launch, conv.groups * parts.count, [&](Index task, int) {
      const Index group = task / parts.count;
      const Range outputs = parts[task % parts.count];
      Multiply::pack(kernels, stored_weights(buffers[kWeight], group).part(outputs), panel_width_,
                     packed.at(buffers, workspace, launch) + group * packed_group_size() +
                         Multiply::packed_size(outputs.begin, terms_, panel_width_));
    });
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    for_each_task(launch, workspace.workers(), task_count(),
                  [&](Index task, int worker) { compute(buffers, launch, worker, task); });
  }

 private:
  struct Task {
    Block block;
    Range in_channels, out_channels;  // counted over all groups
    Operand weights;
  };

  Index tasks_per_block() const { return conv.groups * chunks_.count; }
  Index task_count() const { return tasks_per_block() * blocking.count(); }

  // Picks the chunks of output channels, and then the largest block whose sums fit their room.
  void cut_into_tasks() {
    const Index tile_width = kernels.product_vectors * kernels.lanes;
    const double cache_share =
        expects_output_in_place() ? kCacheShareOfSumsInPlace : kCacheShareOfStagedSums;
    const double most_sums =
        std::min(level2_room<Real>(conv, cache_share), kStagingShareOfSums * staged_cells<Real>(1));
    const double most_positions =
        std::min(Multiply::most_held(*this, schedule_.form, terms_), conv.outputs());

    const double most_channels = std::min<double>(
        ceil_div(conv.out_channels, schedule_.splits),
        std::max<double>(most_sums / std::min(most_positions, kEnoughPositions), tile_width));
    const Index channel_multiple = planar_sums_       ? kProductRows
                                   : panel_width_ > 0 ? panel_width_
                                                      : kernels.lanes;
    chunks_ = Chunks(conv.out_channels, most_channels, channel_multiple);

    const Index fewest_positions = kFewestTiles * tile_width;
    const double thread_share =
        std::max<double>(this->share_of_outputs(tasks_per_block()), fewest_positions);
    const bool cuts_at_tiles = planar_sums_ && most_positions >= fewest_positions;
    blocking =
        Blocking(as_undilated(conv),
                 {.inputs = staged_cells<Real>(conv.in_channels),
                  .outputs = std::min({most_positions, most_sums / chunks_.width, thread_share}),
                  .run_overhead = kRunOverheadFactor * run_overhead(conv),
                  .row_multiple = cuts_at_tiles ? tile_width : 1});
  }

  void reserve_workspace(const Settings& settings) {
    const Block largest = blocking.block(0);
    const Index cells = largest.output.cells();
    windows_.reserve(workspace, largest, conv.in_channels);
    sums_pitch_ = spread_pitch<Real>(planar_sums_ ? cells + kernels.lanes : chunks_.width);
    const Index sums_size = sums_pitch_ * (planar_sums_ ? chunks_.width : cells);
    sums_ = workspace.template per_worker<Real>(sums_size);
    side_input_ = workspace.template per_worker<Real>(sums_size);
    if (schedule_.packs_ahead) {
      packed.reserve(conv.groups * packed_group_size(), settings, workspace,
                     {conv.groups, panel_width_, schedule_.order.taps_outer});
    }
  }

  double estimate_cycles() const {
    const double blocks = blocking.count(), tasks_each = tasks_per_block();
    const Index cells = blocking.output_cells(), channels = chunks_[0].size();
    // The Multiplication was planned for the first task, which is the largest.
    const double average_share =
        conv.outputs() / (blocks * cells) * conv.out_channels / (chunks_.count * channels);
    const double multiplying = blocks * (average_share * multiplication_.cycles() + kBlockCycles);
    const double storing = (expects_output_in_place() ? kInPlaceShare : 1) *
                           copy_cycles(kernels, conv, conv.output, joined_outputs(conv, blocking),
                                       channels, planar_sums_);
    // The second block stands for those in the middle, as the first may touch the padding.
    const Block typical = blocking.block(blocking.count() > 2 ? 1 : 0);
    const double fetching =
        windows_.cycles(kernels, typical, {0, conv.in_channels}, blocking.input_traffic());
    const double reading_weights =
        blocks * weight_reading_slowdown() * weight_reading_cycles(conv, weight_bytes(), cells);

    const double work = tasks_each * (multiplying + storing + fetching) + reading_weights;
    const double computing = elapsed(work, tasks_each * blocks, workspace.workers());
    if (!schedule_.packs_ahead) return computing;
    const double packing =
        conv.groups * packed_group_size() * kPackingCyclesPerVector / kernels.lanes;
    return computing + this->packing_cycles(packing, conv.groups * packed_parts().count);
  }

  // Where output channels are adjacent in the weight, each chunk reads it in short stretches.
  double weight_reading_slowdown() const {
    if (conv.weight.batch != 1 || chunks_.count == 1 || schedule_.packs_ahead) return 1;
    return 1 + kStretchOverheadValues / std::max(chunks_.width, kShortStretchValues);
  }

  // For planning. output_in_place() has the last word for each task.
  bool expects_output_in_place() const {
    if (schedule_.form.inner_products || !conv.holds_reals()) return false;
    if (!planar_sums_) return conv.output.channel == 1;
    return conv.output.spatial[2] == 1 &&
           (conv.batch == 1 || conv.output_cells() > kSmallSampleCells);
  }

  Index packed_group_size() const {
    return Multiply::packed_size(conv.out_channels, terms_, panel_width_);
  }
  Chunks packed_parts() const {
    return {conv.out_channels, kChannelsPerPackingTask, std::max<Index>(panel_width_, 1)};
  }
  double weight_bytes() const {
    return 1.0 * sizeof(Real) * conv.groups * conv.out_channels * terms_;
  }
  bool weights_are_far() const { return is_far(conv.caches, weight_bytes()); }

  // A group's weights in the caller's tensor.
  Operand stored_weights(const void* weight, Index group) const {
    return {.data = weight,
            .dtype = conv.dtype,
            .lines = {conv.out_channels, group * conv.weight_group, conv.weight.batch},
            .depth = {terms_, 0, schedule_.order.step},
            .far = weights_are_far()};
  }
  // A group's weights where the product reads them.
  Operand weights(const void* weight, const Real* packed_weight, Index group) const {
    if (!schedule_.packs_ahead) return stored_weights(weight, group);
    Operand operand =
        Multiply::packed(packed_weight, conv.out_channels, terms_, panel_width_, weights_are_far());
    operand.lines.origin = group * packed_group_size();
    return operand;
  }

  Task task_at(const Buffers& buffers, const Launch& launch, Index index) const {
    const auto [chunk, block] = this->split(index, tasks_per_block(), weight_bytes());
    const Index group = chunk / chunks_.count;
    const Range outputs = chunks_[chunk % chunks_.count];
    return {blocking.block(block), shifted({0, conv.in_channels}, group * conv.in_channels),
            shifted(outputs, group * conv.out_channels),
            weights(buffers[kWeight], packed.at(buffers, workspace, launch), group).part(outputs)};
  }

  // The output itself, if the product can store its vectors there with the whole epilogue applied.
  std::optional<typename Multiply::Result> output_in_place(const Buffers& buffers,
                                                           const Region& region,
                                                           Range channels) const {
    const std::optional<Cells> cells = region.as_one_run();
    if (schedule_.form.inner_products || !cells) return {};
    const Index channel_step = conv.output.channel;
    if ((planar_sums_ ? cells->step : channel_step) != 1) return {};
    const Index row_length = planar_sums_ ? cells->count : channels.size();
    std::optional<TileScaling<Real>> scaling =
        tile_scaling<Real>(conv, buffers, row_length, kernels.lanes);
    if (!scaling) return {};
    scaling->first_channel = channels.begin;
    scaling->channel_per_row = planar_sums_;
    if (!has_scaling(conv, buffers)) scaling.reset();
    const Finish<Real> finish = finish_of<Real>(conv, buffers);
    Real* const output = static_cast<Real*>(buffers[kOutput]);
    return {{.data = output + cells->offset + channels.begin * channel_step,
             .pitch = planar_sums_ ? channel_step : cells->step,
             .scaling = scaling,
             .activation = finish.activation,
             .slope = finish.slope,
             .padded = false}};
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, Index index) const {
    const Task task = task_at(buffers, launch, index);
    const OutputWriter<Real> writer(kernels, conv, buffers, task.block,
                                    workspace.at(side_input_, launch, worker));
    const auto in_place = output_in_place(buffers, writer.region(), task.out_channels);

    // While it multiplies, the kernel prefetches this task's outputs and the next one's operands.
    Lookahead lookahead = this->new_lookahead(launch, worker);
    if (!in_place) writer.anticipate(lookahead, task.out_channels);
    if (index + 1 < task_count()) {
      const Task next = task_at(buffers, launch, index + 1);
      windows_.anticipate(lookahead, buffers, next.block, next.in_channels,
                          multiplication_.depth_chunk());
      multiplication_.anticipate(lookahead, next.weights);
    }

    Tables tables;
    const Operand windows =
        windows_.fetch(*this, buffers, launch, worker, task.block, task.in_channels, tables);
    if (in_place) {
      multiplication_.run(*this, launch, worker, windows, task.weights, *in_place, lookahead);
      return writer.add_moments(task.out_channels);
    }
    const Staged<Real> sums{workspace.at(sums_, launch, worker), sums_pitch_, planar_sums_};
    typename Multiply::Result result{sums.data, sums.pitch};
    if (schedule_.form.vectors_of_held()) result.scaling = staged_scaling<Real>(conv, buffers);
    if (result.scaling) {
      result.scaling->first_channel = task.out_channels.begin;
      result.scaling->channel_per_row = true;
    }
    multiplication_.run(*this, launch, worker, windows, task.weights, result, lookahead);
    result.scaling ? writer.write_scaled(task.out_channels, sums)
                   : writer.write(task.out_channels, sums);
  }

  MatrixSchedule schedule_;
  bool planar_sums_;
  Index terms_;        // of each output's sum
  Index panel_width_;  // in output channels; 0 unless vectors run along them
  Index sums_pitch_;
  Unfolding<Real> windows_;
  Chunks chunks_;  // of one group's output channels
  Multiply multiplication_;
  Slot<Real> sums_, side_input_;
};

}  // namespace

Plan plan_matrix_forward(const Conv& conv, const Settings& settings,
                         const MatrixSchedule& schedule) {
  return make_plan<MatrixForward>("matrix", conv, settings, schedule);
}

}  // namespace dilconv::cpu
