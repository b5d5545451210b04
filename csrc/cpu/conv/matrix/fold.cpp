// The matrix algorithm's input gradient, for any stride.
//
// Positions of the output gradient, held, times the weight, streamed, give each position's whole
// window: a column for every channel and tap, whatever its residue. The windows are then added up
// in a staged block of the result. A task owns its block, so it also multiplies the positions
// around it whose windows reach in, unless all were multiplied beforehand.
#include "cpu/conv/matrix/passes.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

// A block of the result, the positions whose windows reach it, and a Box that holds both.
struct FoldedBlock {
  Range owned[kAxes];
  Box positions, reach;

  FoldedBlock(const Conv& conv, const Block& windows) : positions(windows.input), reach(positions) {
    const Block block = upsampled(conv, windows);
    for (int a = 0; a < kAxes; ++a) {
      const Axis& axis = (*conv.transposes)[a];
      const Lattice& all = windows.input.axes[a];
      const Range inside = steps_inside(all.origin, 1, all.size(), axis.output);
      const Range some = shifted(inside, all.origin);
      Range cells = owned[a] = shifted({0, block.outputs[a]}, block.output.axes[a].origin);
      if (!some.empty()) {
        cells = {std::min(cells.begin, axis.source(some.begin, 0)),
                 std::max(cells.end, axis.source(some.end - 1, axis.taps))};
      }
      positions.axes[a] = {some.begin, 1, 1, some.size(), 1};
      reach.axes[a] = {cells.begin, 1, 1, cells.size(), 1};
    }
    positions.row = positions.axes[2].size();
    reach.row = reach.axes[2].size();
  }
};

// Cuts columns that land at these offsets wherever they stop being adjacent, and into vectors.
void list_pieces(const Offsets& columns, int lanes, std::vector<ScatterPiece>& pieces) {
  pieces.clear();
  for (Index j = 0; j < columns.count; j += pieces.back().count) {
    ScatterPiece piece{j, columns[j], 1};
    const Index most = std::min<Index>(lanes, columns.count - j);
    if (columns[j + most - 1] == piece.offset + most - 1) piece.count = most;
    while (piece.count < most && columns[j + piece.count] == piece.offset + piece.count)
      ++piece.count;
    pieces.push_back(piece);
  }
}

Conv reading_positions(Conv conv) {
  conv.transposes.reset();
  for (Axis& axis : conv.axes) axis = {axis.input, axis.input};
  return conv;
}

template <class Real>
class MatrixFold : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels;
  using Multiply = Multiplication<Real>;

 public:
  using Base::packed, Base::workspace;

  MatrixFold(const Conv& problem, const Settings& settings, const MatrixSchedule& schedule)
      : Base(problem, settings),
        schedule_(schedule),
        planar_(!schedule.order.taps_outer || conv.out_channels == 1),
        positions_(reading_positions(conv), kInput, {true, 1}, false) {
    const Conv windows = conv.windows();
    // Few channels a task allow large blocks, which have few positions around them.
    const double fewest = planar_ ? ceil_div(kColumns, conv.taps()) : kColumns / 4;
    const double outs =
        std::min<double>(std::max(fewest, level2_room<Real>(conv, 0.3) / conv.outputs()),
                         ceil_div(conv.out_channels, schedule.splits));
    outs_ = Chunks(conv.out_channels, outs, planar_ ? 1 : kernels.lanes);
    const Index channels = outs_[0].size(), sets = conv.groups * outs_.count;
    const double cells =
        std::min(level2_room<Real>(conv, 0.4, channels), this->share_of_outputs(sets));
    double with_padding = 1;  // which Blocking counts, but is never staged
    for (const Axis& axis : windows.axes)
      with_padding *= (axis.output + axis.taps - 1.0) / axis.input;
    blocking =
        Blocking(windows, {.inputs = schedule.multiplied ? HUGE_VAL
                                                         : staged_cells<Real>(conv.in_channels) *
                                                               std::max(with_padding, 1.0),
                           .outputs = std::max(cells / conv.upsampling(), 16.0),
                           .run_overhead = 2 * run_overhead(conv)});
    // The first block's windows, as if none of its positions were outside the tensor.
    Block largest = blocking.block(0);
    Index reach = largest.input.batch.size();
    for (int a = 0; a < kAxes; ++a) {
      const Axis& axis = (*conv.transposes)[a];
      Lattice& all = largest.input.axes[a];
      reach *= all.size() * axis.stride + axis.taps;
      all = {0, 1, 1, std::min(all.size(), axis.output), 1};
    }
    largest.input.row = largest.input.axes[2].size();
    largest = pointwise_block(largest.input);
    const Index size = planar_ ? channels * pitch_of(reach, channels, false)
                               : reach * pitch_of(reach, channels, false) + kernels.lanes;
    sums_ = workspace.template per_worker<Real>(size);
    spare_ = workspace.template per_worker<Real>(size);

    double multiplied = conv.batch;  // positions, over all blocks
    for (int a = 0; a < kAxes; ++a) {
      const Axis& axis = windows.axes[a];
      const Index cuts = ceil_div(axis.output, blocking.block(0).outputs[a]) - 1;
      multiplied *= axis.input + cuts * std::min(axis.taps - 1, axis.input);
    }
    width_ = stretch_length(outs_[0]);
    const double columns = all_columns();
    const double run = planar_ ? conv.axes[2].taps : channels;
    const double pieces = columns / run * std::ceil(run / kernels.lanes), blocks = blocking.count();
    const double multiplying = schedule.multiplied
                                   ? sets * slabs() * multiplied * (4 + 40.0 / largest.input.row) +
                                         multiplied * columns * sizeof(Real) * kCrossingCycles
                                   : plan_products(settings, largest, multiplied);
    const double work =
        multiplying +
        multiplied * std::max((conv.axes[2].output < kernels.lanes ? 9 : 3) * pieces,
                              14.0 * sets * slabs()) +
        blocks * 5 * columns +
        sets * (2 * blocks * kBlockCycles + 1.3 * copy_cycles(kernels, conv, conv.output,
                                                              upsampled_traffic(conv, blocking),
                                                              channels, planar_));
    this->cycles += elapsed(work, sets * blocks, workspace.workers());
  }

  void pack_weights(const Buffers& buffers, const Launch& launch) const {
    this->for_each_packed_part(launch, conv.groups * outs_.count * slabs(), [&](Index part, int) {
      const Operand stored = stored_weights(buffers[kWeight], part / slabs(), part % slabs());
      if (stored.lines.count <= 0) return;
      Multiply::pack(kernels, stored, panel_,
                     packed.at(buffers, workspace, launch) + part * slab_size());
    });
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    const Index blocks = blocking.count();
    for_each_task(launch, workspace.workers(), conv.groups * outs_.count * blocks,
                  [&](Index task, int worker) {
                    compute(buffers, launch, worker, task / blocks,
                            FoldedBlock(conv, blocking.block(task % blocks)));
                  });
  }

 private:
  static constexpr Index kColumns = 256;  // enough to repay making the positions ready

  // For blocks like `largest`, with so many positions in all. Returns the cycles of one thread.
  double plan_products(const Settings& settings, const Block& largest, double multiplied) {
    const Index sets = conv.groups * outs_.count;
    positions_.reserve(workspace, largest, conv.in_channels);
    const Index count = largest.input.cells(), length = stretch_length(outs_[0]);
    const double held = Multiply::most_held(*this, schedule_.form, conv.in_channels);
    strip_ = std::min(count, Chunks(count, std::min(held, 192.0), kProductRows).width);
    panel_ = Multiply::panel_width(kernels, length);
    width_ =
        Chunks(length,
               std::max<double>(std::min(level2_room<Real>(conv, 0.2, strip_), 2048.0), panel_),
               panel_)
            .width;
    products_pitch_ = width_ <= 32 ? width_ : spread_pitch<Real>(width_);
    products_ = workspace.template per_worker<Real>(strip_ * products_pitch_ + kernels.lanes);
    if (schedule_.packs_ahead) {
      packed.reserve(sets * slabs() * slab_size(), settings, workspace,
                     {conv.groups, outs_.width, width_, panel_, schedule_.order.taps_outer, -1});
    }
    typename Unfolding<Real>::Tables tables;
    const Range ins{0, conv.in_channels};
    multiplication_ =
        Multiply(*this, schedule_.form, positions_.describe(largest, ins, tables).part({0, strip_}),
                 weights(nullptr, nullptr, 0, 0));

    if (schedule_.packs_ahead) {
      this->cycles =
          this->packing_cycles(2.0 * packed.bytes() / sizeof(Real) / kernels.lanes, sets * slabs());
    }
    const double columns = all_columns();
    const double strips = std::max<double>(multiplied / strip_, blocking.count());
    return strips * (columns / std::min(width_, length) * multiplication_.cycles() +
                     weight_reading_cycles(conv, weight_bytes(), strip_)) +
           sets *
               positions_.cycles(kernels, largest, ins, {multiplied, 1.0 * largest.input.row, 1});
  }

  // A set of channels is one stretch of the weight's columns or, if taps are outermost and the set
  // is not all channels, one for each tap. A slab is `width_` columns of a stretch.
  Index stretches() const { return !planar_ && outs_.count > 1 ? conv.taps() : 1; }
  Index stretch_length(Range outs) const { return outs.size() * conv.taps() / stretches(); }
  Index slabs_per_stretch() const { return ceil_div(stretch_length(outs_[0]), width_); }
  Index slabs() const { return stretches() * slabs_per_stretch(); }
  Index slab_size() const { return width_ * conv.in_channels; }
  // In its stretch. The last set's may be empty.
  Range slab_columns(Index set, Index slab) const {
    return Chunks::part(slab % slabs_per_stretch(), width_,
                        stretch_length(outs_[set % outs_.count]));
  }

  // Among its group's.
  Index first_column(Index set, Index slab) const {
    const Index first = outs_[set % outs_.count].begin;
    return first * (schedule_.order.taps_outer ? 1 : conv.taps()) +
           slab / slabs_per_stretch() * conv.out_channels + slab_columns(set, slab).begin;
  }

  Index all_columns() const { return conv.groups * conv.out_channels * conv.taps(); }
  double weight_bytes() const { return 1.0 * sizeof(Real) * all_columns() * conv.in_channels; }
  bool far_weights() const { return is_far(conv.caches, weight_bytes()); }
  Operand stored_weights(const void* weight, Index set, Index slab) const {
    const Index step = schedule_.order.step;
    const Index first = set / outs_.count * conv.weight_group + first_column(set, slab) * step;
    return {weight,
            conv.dtype,
            {slab_columns(set, slab).size(), first, step},
            {conv.in_channels, 0, conv.weight.channel},
            far_weights()};
  }
  Operand weights(const void* weight, const Real* packed_weight, Index set, Index slab) const {
    if (!schedule_.packs_ahead) return stored_weights(weight, set, slab);
    Operand operand = Multiply::packed(packed_weight, slab_columns(set, slab).size(),
                                       conv.in_channels, panel_, far_weights());
    operand.lines.origin = (set * slabs() + slab) * slab_size();
    return operand;
  }

  // Unpadded cells let a row of taps be added as one stretch.
  Index pitch_of(Index cells, Index channels, bool unpadded) const {
    if (planar_) return spread_pitch<Real>(cells + kernels.lanes);
    return unpadded ? channels : round_up(channels, kernels.lanes);
  }

  void compute(const Buffers& buffers, const Launch& launch, int worker, Index set,
               const FoldedBlock& block) const {
    const Range outs = shifted(outs_[set % outs_.count], set / outs_.count * conv.out_channels);
    const bool unpadded = !has_epilogue(conv, buffers) || can_finish(conv, buffers);
    const Index cells = block.reach.cells();
    const Staged<Real> sums{workspace.at(sums_, launch, worker),
                            pitch_of(cells, outs.size(), unpadded), planar_};
    kernels.zero(sums.data, 1, 0,
                 planar_ ? outs.size() * sums.pitch : cells * sums.pitch + kernels.lanes);
    if (block.positions.cells() > 0) add_windows(buffers, launch, worker, set, block, sums);

    // To the writer, the owned cells are a whole tensor, and the rest of the reach its padding.
    Conv owned = conv;
    Box reach = block.reach;
    Index output = 0, side = 0;
    for (int a = 0; a < kAxes; ++a) {
      owned.axes[a].output = block.owned[a].size();
      reach.axes[a].origin -= block.owned[a].begin;
      output += block.owned[a].begin * conv.output.spatial[a];
      side += block.owned[a].begin * conv.side.spatial[a];
    }
    Buffers moved = buffers;
    for (const auto& [buffer, offset] :
         {std::pair{kOutput, output}, {kPreactivation, output}, {kSide, side}}) {
      if (buffers[buffer])
        moved.set(buffer, static_cast<char*>(buffers[buffer]) + offset * element_size(conv.dtype));
    }
    OutputWriter<Real>(kernels, owned, moved, pointwise_block(reach),
                       workspace.at(spare_, launch, worker))
        .write(outs, sums);
  }

  void add_windows(const Buffers& buffers, const Launch& launch, int worker, Index set,
                   const FoldedBlock& block, const Staged<Real>& sums) const {
    const Range outs = outs_[set % outs_.count];
    const Index cell = planar_ ? 1 : sums.pitch;
    Index origin = 0, strides[kAxes];
    for (int a = 0; a < kAxes; ++a) {
      strides[a] = block.reach.stride(a) * cell;
      const Index first = (*conv.transposes)[a].source(block.positions.axes[a].origin, 0);
      origin += (first - block.reach.axes[a].origin) * strides[a];
    }
    NestedOffsets corners(origin);
    for (int a = kAxes - 1; a >= 0; --a)
      corners.add_loop(block.positions.axes[a].size(), strides[a], conv.upsampling(a));
    corners.add_loop(block.reach.batch.size(), block.reach.cell(1, 0, 0, 0) * cell);
    typename Unfolding<Real>::Tables landing, tables;
    const Offsets windows = corners.offsets(landing.positions);
    const Offsets terms =
        schedule_.order.term_offsets(conv, outs.size(), planar_ ? sums.pitch : 1, strides)
            .offsets(landing.terms);

    std::vector<ScatterPiece> pieces;
    // False for a slab without columns.
    const auto list_slab = [&](Index slab) {
      const Range columns =
          shifted(slab_columns(set, slab), slab / slabs_per_stretch() * outs.size());
      if (!columns.empty()) list_pieces(terms.part(columns), kernels.lanes, pieces);
      return !columns.empty();
    };
    if (schedule_.multiplied) {
      for (Index slab = 0; slab < slabs() && list_slab(slab); ++slab) {
        const Index column =
            set / outs_.count * conv.out_channels * conv.taps() + first_column(set, slab);
        add_products(static_cast<const Real*>(buffers[kInput]) + column, block.positions, windows,
                     pieces, sums.data);
      }
      return;
    }

    const Range ins = shifted({0, conv.in_channels}, set / outs_.count * conv.in_channels);
    const Operand positions = positions_.fetch(*this, buffers, launch, worker,
                                               pointwise_block(block.positions), ins, tables);
    const Real* const packed_weight = packed.at(buffers, workspace, launch);
    Real* const products = workspace.at(products_, launch, worker);
    const Chunks strips(windows.count, strip_, 1);
    for (Index slab = 0; slab < slabs(); ++slab) {
      if (!list_slab(slab)) continue;
      for (Index s = 0; s < strips.count; ++s) {
        Lookahead later = this->new_lookahead(launch, worker);
        const Index next = set * slabs() + slab + 1;
        if (s + 1 < strips.count) {
          positions.part(strips[s + 1], {0, multiplication_.depth_chunk()}).anticipate(later);
        } else if (next < conv.groups * outs_.count * slabs()) {
          multiplication_.anticipate(
              later, weights(buffers[kWeight], packed_weight, next / slabs(), next % slabs()));
        }
        multiplication_.run(*this, launch, worker, positions.part(strips[s]),
                            weights(buffers[kWeight], packed_weight, set, slab),
                            {products, products_pitch_}, later);
        kernels.scatter_add({products, products_pitch_, sums.data, windows.part(strips[s]),
                             pieces.data(), static_cast<Index>(pieces.size())});
      }
    }
  }

  // Adds windows that were multiplied beforehand, a row of positions at a time.
  void add_products(const Real* products, const Box& positions, const Offsets& windows,
                    const std::vector<ScatterPiece>& pieces, Real* sums) const {
    const Index pitch = all_columns();
    const auto& [zs, ys, xs] = positions.axes;
    Range row{0, xs.size()};
    for (Index n = positions.batch.begin; n < positions.batch.end; ++n) {
      for (Index z = zs.origin; z < zs.origin + zs.size(); ++z) {
        for (Index y = ys.origin; y < ys.origin + ys.size(); ++y, row = shifted(row, xs.size())) {
          const Index line = (n * conv.axes[0].input + z) * conv.axes[1].input + y;
          kernels.scatter_add({products + (line * conv.axes[2].input + xs.origin) * pitch, pitch,
                               sums, windows.part(row), pieces.data(), std::ssize(pieces)});
        }
      }
    }
  }

  MatrixSchedule schedule_;
  bool planar_;  // the sums
  Unfolding<Real> positions_;
  Chunks outs_;
  Index strip_, panel_, width_, products_pitch_;
  Multiply multiplication_;
  Slot<Real> sums_, spare_, products_;
};

}  // namespace

Conv multiplying_positions(const Conv& conv, TermOrder order) {
  Conv pointwise = reading_positions(conv);
  pointwise.epilogue = {};
  pointwise.out_channels *= conv.taps();
  pointwise.weight = {order.step, conv.weight.channel};
  pointwise.output = {pointwise.groups * pointwise.out_channels, 1};
  for (int a = kAxes - 1; a >= 0; --a) {
    pointwise.output.spatial[a] = pointwise.output.batch;
    pointwise.output.batch *= pointwise.axes[a].output;
  }
  return pointwise;
}

Plan plan_matrix_fold(const Conv& conv, const Settings& settings, const MatrixSchedule& schedule) {
  return make_plan<MatrixFold>("matrix", conv, settings, schedule);
}

}  // namespace dilconv::cpu
