// The matrix algorithm's forward pass: a block's unfolded windows, held, times the weight,
// streamed.
//
// With vectors of positions the sums are planar and the weight is read in place. With vectors of
// outputs they are channels-last, and the weight is packed in panels. Either way they go straight
// to the output if it lies that way. Inner products serve when there are very few positions.
#include "cpu/conv/matrix/passes.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

template <class Real>
class MatrixForward : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels;
  using Multiply = Multiplication<Real>;

 public:
  using Base::packed, Base::workspace;

  MatrixForward(const Conv& problem, const Settings& settings, const MatrixSchedule& schedule)
      : Base(problem, settings),
        schedule_(schedule),
        planar_(!schedule.form.held_rows),
        terms_(conv.in_channels * conv.taps()),
        panel_(schedule.form.vectors_of_streamed()
                   ? Multiply::panel_width(kernels, conv.out_channels)
                   : 0),
        windows_(conv, kInput, schedule.order, schedule.form.vectors_of_held()) {
    const Index tile = kernels.product_vectors * kernels.lanes;
    const bool in_place = expects_output_in_place();
    const double sums =
        std::min(near_room<Real>(conv, in_place ? 1.2 : 0.4), 0.6 * staged_cells<Real>(1));
    const double held = std::min(Multiply::most_held(*this, schedule.form, terms_), conv.outputs());
    const double outs = std::min<double>(ceil_div(conv.out_channels, schedule.splits),
                                         std::max<double>(sums / std::min(held, 192.0), tile));
    outs_ = Chunks(conv.out_channels, outs,
                   planar_      ? kProductRows
                   : panel_ > 0 ? panel_
                                : kernels.lanes);
    const double share =
        std::max<double>(this->share_of_outputs(conv.groups * outs_.count), 2 * tile);
    blocking = Blocking(spanning(conv), {.inputs = staged_cells<Real>(conv.in_channels),
                                         .outputs = std::min({held, sums / outs_.width, share}),
                                         .run_overhead = 2 * run_overhead(conv),
                                         .row_multiple = planar_ && held >= 2 * tile ? tile : 1});
    const Block block = blocking.block(0);
    const Index cells = block.output.cells();
    windows_.reserve(workspace, block, conv.in_channels);
    pitch_ = spread_pitch<Real>(planar_ ? cells + kernels.lanes : outs_.width);
    sums_ = workspace.template per_worker<Real>(pitch_ * (planar_ ? outs_.width : cells));
    spare_ = workspace.template per_worker<Real>(pitch_ * (planar_ ? outs_.width : cells));
    if (schedule.packs_ahead) {
      packed.reserve(conv.groups * group_size(), settings, workspace,
                     {conv.groups, panel_, schedule.order.taps_outer});
    }
    // A block in the middle stands for the others, as the first may touch the padding.
    const Block usual = blocking.count() > 2 ? blocking.block(1) : block;
    const Range ins{0, conv.in_channels};
    typename Unfolding<Real>::Tables tables;
    multiplication_ = Multiply(*this, schedule.form, windows_.describe(block, ins, tables),
                               weights(nullptr, nullptr, 0).part(outs_[0]));

    const double blocks = blocking.count(), sets = conv.groups * outs_.count;
    const double fill =
        conv.outputs() / (blocks * cells) * conv.out_channels / (outs_.count * outs_[0].size());
    // Sets of outputs that lie side by side in the weight each read it in short stretches.
    const bool cuts_rows = conv.weight.batch == 1 && outs_.count > 1 && !schedule.packs_ahead;
    const double stretching = cuts_rows ? 1 + 1024.0 / std::max<Index>(outs_.width, 256) : 1;
    const double storing = (in_place ? kInPlaceShare : 1) *
                           copy_cycles(kernels, conv, conv.output, joined_outputs(conv, blocking),
                                       outs_[0].size(), planar_);
    const double work =
        sets * (blocks * (fill * multiplication_.cycles() + kBlockCycles) + storing +
                windows_.cycles(kernels, usual, ins, blocking.input_traffic())) +
        blocks * stretching * weight_reading_cycles(conv, weight_bytes(), cells);
    this->cycles = elapsed(work, sets * blocks, workspace.workers());
    if (schedule.packs_ahead) {
      this->cycles += this->packing_cycles(conv.groups * group_size() * 3.2 / kernels.lanes,
                                           conv.groups * packed_parts().count);
    }
  }

  void pack_weights(const Buffers& buffers, const Launch& launch) const {
    const Chunks parts = packed_parts();
    this->for_each_packed_part(launch, conv.groups * parts.count, [&](Index task, int) {
      const Index group = task / parts.count;
      const Range outs = parts[task % parts.count];
      Multiply::pack(kernels, stored_weights(buffers[kWeight], group).part(outs), panel_,
                     packed.at(buffers, workspace, launch) + group * group_size() +
                         Multiply::packed_size(outs.begin, terms_, panel_));
    });
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    for_each_task(launch, workspace.workers(), conv.groups * outs_.count * blocking.count(),
                  [&](Index task, int worker) { compute(buffers, launch, worker, task); });
  }

 private:
  struct Task {
    Block block;
    Range ins, outs;  // of all groups
    Operand weights;
  };

  bool expects_output_in_place() const {
    if (schedule_.form.dots || !conv.holds_reals()) return false;
    if (!planar_) return conv.output.channel == 1;
    return conv.output.spatial[2] == 1 && (conv.batch == 1 || conv.output_cells() > 256);
  }

  Index group_size() const { return Multiply::packed_size(conv.out_channels, terms_, panel_); }
  Chunks packed_parts() const { return {conv.out_channels, 64, std::max<Index>(panel_, 1)}; }
  double weight_bytes() const {
    return 1.0 * sizeof(Real) * conv.groups * conv.out_channels * terms_;
  }
  bool far_weights() const { return is_far(conv.caches, weight_bytes()); }
  Operand stored_weights(const void* weight, Index group) const {
    return {weight,
            conv.dtype,
            {conv.out_channels, group * conv.weight_group, conv.weight.batch},
            {terms_, 0, schedule_.order.step},
            far_weights()};
  }
  Operand weights(const void* weight, const Real* packed_weight, Index group) const {
    if (!schedule_.packs_ahead) return stored_weights(weight, group);
    Operand operand =
        Multiply::packed(packed_weight, conv.out_channels, terms_, panel_, far_weights());
    operand.lines.origin = group * group_size();
    return operand;
  }

  Task locate(const Buffers& buffers, const Launch& launch, Index task) const {
    const auto [set, block] = this->split(task, conv.groups * outs_.count, weight_bytes());
    const Index group = set / outs_.count;
    const Range outs = outs_[set % outs_.count];
    return {blocking.block(block), shifted({0, conv.in_channels}, group * conv.in_channels),
            shifted(outs, group * conv.out_channels),
            weights(buffers[kWeight], packed.at(buffers, workspace, launch), group).part(outs)};
  }

  // The output itself, if the kernel can store its vectors there.
  std::optional<typename Multiply::Result> output_in_place(const Buffers& buffers,
                                                           const Region& region, Range outs) const {
    const std::optional<Cells> cells = region.as_one_run();
    const Index channel = conv.output.channel;
    if (schedule_.form.dots || !cells || (planar_ ? cells->step : channel) != 1) return {};
    std::optional<TileScaling<Real>> scaling =
        tile_scaling<Real>(conv, buffers, planar_ ? cells->count : outs.size(), kernels.lanes);
    if (!scaling) return {};
    scaling->first_channel = outs.begin;
    scaling->channel_per_row = planar_;
    if (!has_scaling(conv, buffers)) scaling.reset();
    const Finish<Real> finish = finish_of<Real>(conv, buffers);
    return {{static_cast<Real*>(buffers[kOutput]) + cells->offset + outs.begin * channel,
             planar_ ? channel : cells->step, false, scaling, finish.activation, finish.slope,
             false}};
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, Index index) const {
    const Task task = locate(buffers, launch, index);
    const OutputWriter<Real> writer(kernels, conv, buffers, task.block,
                                    workspace.at(spare_, launch, worker));
    const auto in_place = output_in_place(buffers, writer.region(), task.outs);
    Lookahead later = this->new_lookahead(launch, worker);
    if (!in_place) writer.anticipate(later, task.outs);
    if (index + 1 < conv.groups * outs_.count * blocking.count()) {
      const Task next = locate(buffers, launch, index + 1);
      windows_.anticipate(later, buffers, next.block, next.ins, multiplication_.depth_chunk());
      multiplication_.anticipate(later, next.weights);
    }
    typename Unfolding<Real>::Tables tables;
    const Operand windows =
        windows_.fetch(*this, buffers, launch, worker, task.block, task.ins, tables);
    const Staged<Real> sums{workspace.at(sums_, launch, worker), pitch_, planar_};
    if (in_place) {
      multiplication_.run(*this, launch, worker, windows, task.weights, *in_place, later);
      return writer.add_moments(task.outs);
    }
    typename Multiply::Result staged{sums.data, sums.pitch};
    if (planar_ && !schedule_.form.dots) staged.scaling = staged_scaling<Real>(conv, buffers);
    if (staged.scaling) {
      staged.scaling->first_channel = task.outs.begin;
      staged.scaling->channel_per_row = true;
    }
    multiplication_.run(*this, launch, worker, windows, task.weights, staged, later);
    staged.scaling ? writer.write_scaled(task.outs, sums) : writer.write(task.outs, sums);
  }

  MatrixSchedule schedule_;
  bool planar_;  // the sums
  Index terms_, panel_, pitch_;
  Unfolding<Real> windows_;
  Chunks outs_;
  Multiply multiplication_;
  Slot<Real> sums_, spare_;
};

}  // namespace

Plan plan_matrix_forward(const Conv& conv, const Settings& settings,
                         const MatrixSchedule& schedule) {
  return make_plan<MatrixForward>("matrix", conv, settings, schedule);
}

}  // namespace dilconv::cpu
