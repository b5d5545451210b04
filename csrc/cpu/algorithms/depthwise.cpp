// Depthwise convolution: one input and one output channel per group, with vectors across groups.
//
// Both tensors are staged as [vector of channels][cell], and weights as [vector][tap]. A task takes
// one vector of a channels-first tensor, which staging transposes, and several of a channels-last
// one, whose cells then arrive as whole stretches of memory.
#include "cpu/algorithms/algorithms.h"
#include "cpu/live_taps.h"
#include "cpu/output_writer.h"
#include "cpu/split_sums.h"

namespace dilconv::cpu {
namespace {

constexpr Index kMostTaps = 4096;

template <class Real>
class Depthwise : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::room;

 public:
  using Base::workspace;

  Depthwise(const Conv& problem, const Settings& settings, Index channels)
      : Base(problem, settings) {
    const bool planar = is_planar(conv.input) && is_planar(conv.output);
    chunks_ = Chunks(conv.groups, channels, kernels.lanes);
    const Index width = chunks_.width;
    const double share = std::max(this->share_of_outputs(chunks_.count), 256.0);
    blocking = Blocking(conv, {.inputs = room(512 * kKiB, width),
                               .outputs = std::min(room(192 * kKiB, width), share),
                               .row_jump = 2,
                               .run_overhead = planar ? 16.0 : 4.0});
    input_slice_ = spread_pitch<Real>(blocking.input_cells() * kernels.lanes);
    output_slice_ = spread_pitch<Real>(blocking.output_cells() * kernels.lanes);
    const Index vectors = width / kernels.lanes;
    inputs_ = workspace.template per_worker<Real>(vectors * input_slice_);
    outputs_ = workspace.template per_worker<Real>(vectors * output_slice_);

    const Block block = blocking.block(0);
    const double row = block.outputs[2], rows = conv.outputs() / row;
    const double outer_taps =
        conv.axes[0].taps * conv.axes[1].taps * conv.live_share(0) * conv.live_share(1);
    // Cycles for a row of outputs and a row of taps, in either form.
    const double taps = conv.axes[2].taps, residues = block.tap_slots(2);
    double tiles = std::ceil(row / kDepthwiseCells);
    double row_cycles = tiles * (3 + 7 * taps * std::min(1.0, conv.live_share(2) + 4 / row));
    form_ = block.jumps[2] == 1 ? kAdjacent : kAlternate;
    if (form_ == kAdjacent && (taps == 3 || taps == 5 || taps == 7)) {
      const double sliding_tiles = residues * std::ceil(row / residues / kDepthwiseCells);
      const double sliding_cycles =
          sliding_tiles * (3 + taps * std::max(row / sliding_tiles / 2, 3.0));
      if (sliding_cycles + 20 * sliding_tiles / outer_taps < row_cycles + 20 * tiles / outer_taps) {
        form_ = static_cast<DepthwiseForm>(kSliding3 + (conv.axes[2].taps - 3) / 2);
        tiles = sliding_tiles;
        row_cycles = sliding_cycles;
      }
    }
    const double work =
        chunks_.count * (vectors * rows * (30 + 20 * tiles + outer_taps * row_cycles) +
                         copy_cycles(kernels, conv, conv.input, blocking.input_traffic(),
                                     chunks_[0].size(), false) +
                         copy_cycles(kernels, conv, conv.output, blocking.output_traffic(),
                                     chunks_[0].size(), false) +
                         blocking.count() * kBlockCycles);
    const int workers = workspace.workers();
    if (conv.pass == Pass::forward) {
      weights_ = workspace.template per_worker<Real>(conv.taps() * width);
      spare_ = workspace.template per_worker<Real>(vectors * output_slice_);
      this->cycles = elapsed(work, chunks_.count * blocking.count(), workers);
    } else {
      sums_ = SplitSums<Real>({chunks_.count, blocking.count(), 1, conv.taps() * width,
                               rows * tiles / blocking.count()},
                              workspace);
      this->cycles = elapsed(work * sums_.imbalance(), workers, workers);
    }
  }

  void run(const Buffers& buffers, const Launch& launch) const {
    conv.pass == Pass::forward ? forward(buffers, launch) : weight_grad(buffers, launch);
  }

 private:
  void forward(const Buffers& buffers, const Launch& launch) const {
    const Index blocks = blocking.count();
    for_each_task(launch, workspace.workers(), chunks_.count * blocks, [&](Index task, int worker) {
      const auto [chunk, index] = this->split(task, chunks_.count);
      const auto [next_chunk, next_index] = this->split(task + 1, chunks_.count);
      const Range channels = chunks_[chunk];
      const Block block = blocking.block(index);
      if (block.empty()) return;
      const OutputWriter<Real> writer(kernels, conv, buffers, block,
                                      workspace.at(spare_, launch, worker));
      Lookahead lookahead = this->new_lookahead(launch, worker);
      writer.anticipate(lookahead, channels);

      this->anticipate(lookahead, buffers, next_index, chunks_[next_chunk]);
      Real* const weights = workspace.at(weights_, launch, worker);
      for (Index c = 0; c < channels.size(); c += kernels.lanes) {
        weights_of(channels, c, weights).load(kernels, conv, buffers[kWeight]);
      }
      const Staged<Real> sums = staged(outputs_, output_slice_, launch, worker);
      sweep(buffers, launch, worker, block, channels, weights, sums, lookahead);
      writer.write(channels, sums);
    });
  }

  void weight_grad(const Buffers& buffers, const Launch& launch) const {
    sums_.run(
        kernels, workspace, launch,
        [&](Index chunk, Index index, Real* sums, int worker) {
          const Block block = blocking.block(index);
          if (block.empty()) return;
          const Staged<Real> grads = staged(outputs_, output_slice_, launch, worker);
          Region::output(conv, conv.output, block)
              .load(kernels, buffers[kOutput], chunks_[chunk], grads);
          Lookahead lookahead = this->new_lookahead(launch, worker);
          const bool last = index + 1 == blocking.count() && chunk + 1 < chunks_.count;
          this->anticipate(lookahead, buffers, last ? 0 : index + 1, chunks_[chunk + last],
                           chunks_[chunk + last]);
          sweep(buffers, launch, worker, block, chunks_[chunk], sums, grads, lookahead);
        },
        [&](Index chunk, Index, Real* sums, int) {
          for (Index c = 0; c < chunks_[chunk].size(); c += kernels.lanes) {
            weights_of(chunks_[chunk], c, sums).store(kernels, conv, buffers[kWeight]);
          }
        });
  }

  Staged<Real> staged(Slot<Real> slot, Index slice_stride, const Launch& launch, int worker) const {
    return {workspace.at(slot, launch, worker), kernels.lanes, false, kernels.lanes, slice_stride};
  }

  // The vector that starts `c` channels into `channels`.
  StagedWeights<Real> weights_of(Range channels, Index c, Real* data) const {
    auto part = StagedWeights<Real>::of(conv, channels.begin + c, {0, 1}, {0, 1},
                                        data + c * conv.taps(), 0, kernels.lanes);
    part.lanes = std::min<Index>(kernels.lanes, channels.size() - c);
    part.lane_stride = conv.weight_group;
    return part;
  }

  std::vector<DepthwiseTile> tiles_of(const Block& block) const {
    std::vector<DepthwiseTile> tiles;
    if (form_ < kSliding3) {
      for (const Span& tile : row_tiles(conv, block, kDepthwiseCells, 1))
        tiles.push_back({tile.slots.begin, tile.slots.size(), tile.taps});
      return tiles;
    }
    const Index residues = block.tap_slots(2);
    for (Index residue = 0; residue < std::min(residues, block.outputs[2]); ++residue) {
      const Chunks steps(ceil_div(block.outputs[2] - residue, residues), kDepthwiseCells, 1);
      for (Index t = 0; t < steps.count; ++t)
        tiles.push_back({residue + steps[t].begin * residues, steps[t].size(), {}});
    }
    return tiles;
  }

  // Stages the block's inputs and runs a row kernel over all its rows.
  void sweep(const Buffers& buffers, const Launch& launch, int worker, const Block& block,
             Range channels, Real* weights, const Staged<Real>& outputs,
             Lookahead& lookahead) const {
    const Staged<Real> inputs = staged(inputs_, input_slice_, launch, worker);
    Region::input(conv, block, Zeros::in_live_rows)
        .load(kernels, buffers[kInput], channels, inputs);
    // The row kernels count their work in cells.
    lookahead.spread_over(block.output.cells() * ceil_div(channels.size(), kernels.lanes));
    const std::vector<DepthwiseTile> tiles = tiles_of(block);
    const auto row_kernel = kernels.depthwise[conv.pass == Pass::weight_grad][form_];
    const std::vector<Span> spans[] = {live_spans(conv, block, 0), live_spans(conv, block, 1)};
    const Index cell = kernels.lanes;
    DepthwiseRow<Real> row{};
    for (Index a = kAxes - 1, step = cell; a >= 0; step *= conv.axes[a--].taps) {
      row.input_step[a] = block.tap_cells(a) * cell;
      row.weight_step[a] = step;
    }
    row.tiles = tiles.data();
    row.tile_count = tiles.size();
    row.lookahead = &lookahead;

    const auto run_rows = [&](Index c, Index n, const Span& zs, const Span& ys) {
      row.outer_taps[0] = zs.taps.size();
      row.outer_taps[1] = ys.taps.size();
      const Index z_tap = zs.taps.empty() ? 0 : zs.taps.begin;
      const Index y_tap = ys.taps.empty() ? 0 : ys.taps.begin;
      row.weight =
          weights + c * conv.taps() + z_tap * row.weight_step[0] + y_tap * row.weight_step[1];
      const Real* const input =
          inputs.at(0, c) + z_tap * row.input_step[0] + y_tap * row.input_step[1];
      Real* const output = outputs.at(0, c);
      for (Index z = zs.slots.begin; z < zs.slots.end; ++z) {
        for (Index y = ys.slots.begin; y < ys.slots.end; ++y) {
          row.input =
              input + block.input.cell(n, block.input_slot(0, z), block.input_slot(1, y), 0) * cell;
          row.output = output + block.output.cell(n, z, y, 0) * cell;
          row_kernel(row);
        }
      }
    };
    for (Index c = 0; c < channels.size(); c += cell) {
      for (Index n = 0; n < block.output.batch.size(); ++n) {
        for (const Span& zs : spans[0]) {
          for (const Span& ys : spans[1]) run_rows(c, n, zs, ys);
        }
      }
    }
  }

  DepthwiseForm form_;
  Chunks chunks_;
  Index input_slice_, output_slice_;
  Slot<Real> inputs_, outputs_, weights_, spare_;
  SplitSums<Real> sums_;
};

}  // namespace

std::vector<Plan> plan_depthwise(const Conv& conv, const Settings& settings) {
  if (conv.in_channels != 1 || conv.out_channels != 1) {
    return {declined("depthwise", "more than one input or output channel per group")};
  }
  const Index most = conv.dtype == DType::int8 ? kExactInt8Terms : kMostTaps;
  if (conv.taps() > most) {
    return {declined("depthwise", "more than " + std::to_string(most) + " taps")};
  }
  // Wider tasks read longer stretches of a channels-last tensor, but their blocks are smaller.
  const Index lanes =
      kernels_for<float>(settings.isa).lanes / (conv.dtype == DType::float64 ? 2 : 1);

  Plan best = make_plan<Depthwise>("depthwise", conv, settings, lanes);
  for (Index width = 2 * lanes; !is_planar(conv.output) && width <= 256; width *= 2) {
    Plan wider = make_plan<Depthwise>("depthwise", conv, settings, width);
    if (wider.cost < best.cost) best = std::move(wider);
  }
  return {best};
}

}  // namespace dilconv::cpu
