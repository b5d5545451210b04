// The matrix algorithm's weight gradient: output gradients, held, times unfolded windows, streamed,
// summed over positions. A part is some outputs by all taps of some inputs, in the weight's order.
// If all positions make one block, the sums may go straight to the weight.
#include "cpu/conv/matrix/passes.h"
#include "cpu/conv/split_sums.h"

namespace dilconv::cpu {
namespace {

template <class Real>
class MatrixWeightGrad : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels;
  using Multiply = Multiplication<Real>;

 public:
  using Base::workspace;

  MatrixWeightGrad(const Conv& problem, const Settings& settings, const MatrixSchedule& schedule)
      : Base(problem, settings),
        schedule_(schedule),
        windows_(conv, kInput, schedule.order, schedule.form.inner_products),
        grads_(output_grad_as_input(conv), kOutput, {true, 1}, schedule.form.inner_products) {
    schedule.in_place ? choose_rows() : choose_parts();
    const Index parts = conv.groups * ins_.count * outs_.count;
    const Range ins = ins_[0], outs = outs_[0];
    const double share =
        schedule.in_place ? HUGE_VAL : std::max(this->share_of_outputs(parts), 256.0);
    blocking = Blocking(
        as_undilated(conv),
        {.inputs = std::min(schedule.in_place ? HUGE_VAL : this->cache_room(0.6, ins.size()),
                            staged_cells<Real>(ins.size())),
         .outputs = std::min({staged_cells<Real>(2 * outs.size()), share, 2048.0}),
         .run_overhead = 2 * run_overhead(conv),
         .row_multiple = schedule.form.inner_products ? kernels.lanes : 1});
    const Block block = blocking.block(0);
    windows_.reserve(workspace, block, ins.size());
    grads_.reserve(workspace, pointwise_block(block.output), outs.size());
    typename Unfolding<Real>::Tables tables, more_tables;
    multiplication_ =
        Multiply(*this, schedule.form,
                 grads_.describe(pointwise_block(block.output), outs, more_tables).transposed(),
                 windows_.describe(block, ins, tables).transposed());
    const Index terms = ins.size() * conv.taps();
    const auto [rows, columns] =
        schedule.form.held_rows ? std::pair(outs.size(), terms) : std::pair(terms, outs.size());
    pitch_ = columns <= 16 ? round_up(columns, kernels.lanes) : spread_pitch<Real>(columns);
    const double stages = ceil_div(block.output.cells(), multiplication_.depth_chunk());
    if (schedule.in_place) {
      pitch_ = conv.weight.batch;
    } else if (blocking.count() == 1) {
      only_sums_ = workspace.template per_worker<Real>(rows * pitch_);
    } else {
      sums_ = SplitSums<Real>({parts, blocking.count(), 1, rows * pitch_, stages}, workspace);
    }

    const double blocks = blocking.count();
    const double fill = conv.outputs() / (blocks * block.output.cells()) * conv.out_channels /
                        (outs_.count * outs.size()) * conv.in_channels / (ins_.count * ins.size());
    const double weight_bytes = 1.0 * sizeof(Real) * parts * rows * columns;
    const double writing = weight_bytes / parts * cycles_per_byte(conv.caches, weight_bytes);
    const double storing = schedule.in_place ? stages * writing / 2
                                             : writing + sums_.splits() * rows * pitch_ *
                                                             (schedule.form.held_rows ? 3.0 : 6.0) /
                                                             kernels.lanes;
    const double work =
        parts * (blocks * (fill * multiplication_.cycles() + kBlockCycles) + storing +
                 windows_.cycles(kernels, blocks > 2 ? blocking.block(1) : block, ins,
                                 blocking.input_traffic()) +
                 grads_.cycles(kernels, pointwise_block(block.output), outs,
                               joined_outputs(conv, blocking)));
    const int workers = workspace.workers();
    this->cycles = blocks == 1         ? elapsed(work, parts, workers)
                   : schedule.in_place ? HUGE_VAL
                                       : elapsed(work * sums_.imbalance(), workers, workers);
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    if (blocking.count() == 1) {
      const Index parts = conv.groups * ins_.count * outs_.count;
      return for_each_task(launch, workspace.workers(), parts, [&](Index part, int worker) {
        Real* const sums = schedule_.in_place
                               ? static_cast<Real*>(buffers[kWeight]) + offset_of(locate(part))
                               : workspace.at(only_sums_, launch, worker);
        add(buffers, launch, worker, part, 0, sums);
        if (!schedule_.in_place) store(buffers, locate(part), sums);
      });
    }
    sums_.run(
        kernels, workspace, launch,
        [&](Index part, Index block, Real* sums, int worker) {
          add(buffers, launch, worker, part, block, sums);
        },
        [&](Index part, Index, const Real* sums, int) { store(buffers, locate(part), sums); });
  }

 private:
  struct Part {
    Index group;
    Range ins, outs;  // of the group
  };

  // The squarer a part, the fewer times each tensor is made ready.
  void choose_parts() {
    const double values = 1.0 * conv.out_channels * conv.in_channels * conv.taps();
    const double sums = std::min(level2_room<Real>(conv, 0.5), values / schedule_.splits);
    const double terms = conv.in_channels * conv.taps();
    // With taps outermost, each tap's inputs are stored on their own, so there must be enough.
    const double fewest = schedule_.order.taps_outer ? std::min<Index>(conv.in_channels, 32) : 1;
    const double side = std::clamp<double>(std::sqrt(sums), fewest * conv.taps(), terms);
    const double outs =
        std::min(sums / side, Multiply::most_held(*this, schedule_.form, conv.outputs()));
    const Index tile = kernels.product_vectors * kernels.lanes;
    outs_ = Chunks(conv.out_channels, std::max(outs, 12.0),
                   schedule_.form.held_rows ? kProductRows : tile);
    const double ins = std::max(sums / outs_[0].size() / conv.taps(), fewest);
    ins_ = Chunks(conv.in_channels, ins,
                  ins >= 2 * tile        ? tile
                  : ins >= kernels.lanes ? kernels.lanes
                                         : 1);
  }

  // Whole rows of the weight, unless its channels can be cut at whole vectors, for threads to share
  // or so that all their positions can be staged.
  void choose_rows() {
    const Index fit = Multiply::most_held(*this, schedule_.form, conv.outputs());
    const bool cuts_inputs = !schedule_.order.taps_outer || conv.taps() == 1;
    const double cells = 1.2 * conv.batch * conv.input_cells();
    const auto wanted =
        std::max<double>(schedule_.splits, std::ceil(cells / staged_cells<Real>(conv.in_channels)));
    const Index across = cuts_inputs ? std::min<double>(wanted, ceil_div(conv.in_channels, 32)) : 1;
    ins_ = Chunks(conv.in_channels, ceil_div(conv.in_channels, across), kernels.lanes);
    const Index outs = ceil_div(conv.out_channels, ceil_div(schedule_.splits, ins_.count));
    outs_ = Chunks(conv.out_channels, std::clamp<Index>(fit, 1, outs), kProductRows);
  }

  Index offset_of(const Part& part) const {
    return part.group * conv.weight_group + part.outs.begin * conv.weight.batch +
           part.ins.begin * conv.weight.channel;
  }
  Part locate(Index part) const {
    return {part / ins_.count / outs_.count, ins_[part % ins_.count],
            outs_[part / ins_.count % outs_.count]};
  }
  Range inputs_of(const Part& part) const {
    return shifted(part.ins, part.group * conv.in_channels);
  }
  Range outputs_of(const Part& part) const {
    return shifted(part.outs, part.group * conv.out_channels);
  }

  void add(const Buffers& buffers, const Launch& launch, int worker, Index part_index, Index index,
           Real* sums) const {
    Lookahead later = this->new_lookahead(launch, worker);
    const bool last = index + 1 == blocking.count();
    if (!last || part_index + 1 < conv.groups * ins_.count * outs_.count) {
      const Part next = locate(part_index + last);
      const Block block = blocking.block(last ? 0 : index + 1);
      const Index depth = multiplication_.depth_chunk();
      windows_.anticipate(later, buffers, block, inputs_of(next), depth, true);
      grads_.anticipate(later, buffers, pointwise_block(block.output), outputs_of(next), depth,
                        true);
    }
    const Part part = locate(part_index);
    const Block block = blocking.block(index);
    typename Unfolding<Real>::Tables tables, more_tables;
    const Operand grads =
        grads_.fetch(*this, buffers, launch, worker, pointwise_block(block.output),
                     outputs_of(part), more_tables);
    const Operand windows =
        windows_.fetch(*this, buffers, launch, worker, block, inputs_of(part), tables);
    multiplication_.run(*this, launch, worker, grads.transposed(), windows.transposed(),
                        {.data = sums,
                         .pitch = pitch_,
                         .accumulate = blocking.count() > 1,
                         .padded = !schedule_.in_place},
                        later);
  }

  void store(const Buffers& buffers, const Part& part, const Real* sums) const {
    // With taps outermost, a part's terms are one stretch of the weight for each tap.
    const auto [taps_outer, step] = schedule_.order;
    const Index stretches = taps_outer && ins_.count > 1 ? conv.taps() : 1;
    const Index length = part.ins.size() * conv.taps() / stretches, outs = part.outs.size();
    const bool outs_are_rows = schedule_.form.held_rows;
    const Patch patch = outs_are_rows ? Patch{outs, length, conv.weight.batch, step, pitch_, false}
                                      : Patch{length, outs, step, conv.weight.batch, pitch_, false};
    Index offset = offset_of(part);
    for (Index i = 0; i < stretches; ++i, offset += conv.in_channels * step) {
      kernels.store[static_cast<int>(conv.dtype)](
          static_cast<char*>(buffers[kWeight]) + offset * element_size(conv.dtype),
          sums + i * length * (outs_are_rows ? 1 : pitch_), patch);
    }
  }

  MatrixSchedule schedule_;
  Unfolding<Real> windows_, grads_;
  Chunks ins_, outs_;
  Index pitch_;
  Multiply multiplication_;
  SplitSums<Real> sums_;
  Slot<Real> only_sums_;  // in place of those, if there is one block
};

}  // namespace

Plan plan_matrix_weight_grad(const Conv& conv, const Settings& settings,
                             const MatrixSchedule& schedule) {
  return make_plan<MatrixWeightGrad>("matrix", conv, settings, schedule);
}

}  // namespace dilconv::cpu
