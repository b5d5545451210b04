// Depthwise convolution: one input and one output channel per group, with vectors across groups.
//
// Weights are staged as [vector of channels][tap]. Tensors that already hold such vectors are used
// in place; others are staged as [vector][cell]. A task takes several vectors where maps are
// small, or where that makes a channels-last tensor's cells whole stretches of memory.
#include "cpu/conv/depthwise/rows.h"
#include "cpu/conv/driver.h"
#include "cpu/conv/output_classes.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu {
namespace {

constexpr Index kMostTaps = 4096;
constexpr Index kWidestTask = 256;
constexpr double kMostOutputs = 4096;  // of a block, whose weight gradient is summed in floats

template <class Real>
class Depthwise : public Driver<Real> {
  using Base = Driver<Real>;
  using Base::blocking, Base::conv, Base::kernels, Base::cache_room;

 public:
  using Base::workspace;

  Depthwise(const Conv& problem, const Settings& settings, Index channels, bool in_place)
      : Base(problem, settings), in_place_(in_place) {
    fetches_rows_ = in_place && (lies_far(conv, kInput) || lies_far(conv, kOutput));
    chunks_ = Chunks(conv.groups, channels, kernels.lanes);
    const Index width = chunks_.width;
    const double share =
        std::max(this->share_of_written_outputs(chunks_.count), std::min(256.0, 32768.0 / width));
    blocking = Blocking(
        conv, {.inputs = in_place ? 0x1p40 : cache_room(0.57, width),
               .outputs = std::min(in_place ? kMostOutputs : cache_room(0.214, width), share),
               .row_jump = 2,
               .run_overhead = run_overhead(conv)});
    input_slice_ = spread_pitch<Real>(blocking.input_cells() * kernels.lanes);
    output_slice_ = spread_pitch<Real>(blocking.output_cells() * kernels.lanes);
    const Index vectors = width / kernels.lanes;
    const Index staged_vectors = in_place ? 0 : vectors;
    inputs_ = workspace.template per_worker<Real>(staged_vectors * input_slice_);
    outputs_ = workspace.template per_worker<Real>(staged_vectors * output_slice_);

    const Block block = blocking.block(0);
    const double row = block.outputs[2], rows = conv.outputs() / row;
    const double outer_taps =
        conv.axes[0].taps * conv.axes[1].taps * conv.live_share(0) * conv.live_share(1);
    // Cycles for a row of outputs and a row of taps, in either form.
    const double taps = conv.axes[2].taps, residues = block.tap_slots(2);
    double tiles = std::ceil(row / kDepthwiseCells);
    const double each = multiply_add_cycles(kernels), tap_cycles = 5 + 4 * each;
    double row_cycles =
        tiles * (3 + tap_cycles * taps * std::min(1.0, conv.live_share(2) + 4 / row));
    // Neighbouring slots must be evenly spaced, which in a tensor they may not be.
    const Lattice& slots = block.output.axes[2];
    if (in_place && residues > 1 && residues < slots.outer_step && slots.outer_count > 1) {
      row_cycles = HUGE_VAL;
    }
    if (block.jumps[2] == 1 && (taps == 3 || taps == 5 || taps == 7)) {
      const double sliding_tiles = residues * std::ceil(row / residues / kDepthwiseCells);
      const double sliding_cycles =
          sliding_tiles * (3 + taps * std::max(row / sliding_tiles * each, 3.0));
      if (sliding_cycles + 20 * sliding_tiles / outer_taps < row_cycles + 20 * tiles / outer_taps) {
        form_ = static_cast<DepthwiseForm>(kSliding3 + (conv.axes[2].taps - 3) / 2);
        tiles = sliding_tiles;
        row_cycles = sliding_cycles;
      }
    }
    if (in_place) {
      // Rows of taps come from the next cache, and twice if cells compete for the nearest one's
      // sets.
      const Index apart = conv.input.spatial[2] * sizeof(Real);
      const double loads =
          form_ == kNeighbours ? row * conv.axes[2].stride : row + tiles * (taps - 1);
      const bool near = outer_taps * loads * width * sizeof(Real) < conv.caches.level1 / 2;
      row_cycles += loads * conv.live_share(2) * ((apart & -apart) >= 1024 ? 2 : near ? 0 : 0.4);
    }
    const Index most = chunks_[0].size();
    const double moving = !in_place ? (is_planar(conv.output) ? 1 : 1.7) : conv.strided ? 1 : 0.55;
    const double copying =
        copy_cycles(kernels, conv, conv.input, unpadded_traffic(conv, blocking), most, false) +
        copy_cycles(kernels, conv, conv.output, blocking.output_traffic(), most, false);
    const double work =
        chunks_.count * (vectors * rows * (30 + 20 * tiles + outer_taps * row_cycles) +
                         moving * copying + blocking.count() * (in_place ? 1.5 : 3) * kBlockCycles);
    const int workers = workspace.workers();
    if (conv.pass == Pass::forward) {
      this->packed.reserve(chunks_.count * conv.taps() * width, settings, workspace,
                           {kernels.lanes, in_place && conv.groups % kernels.lanes != 0});
      spare_ = workspace.template per_worker<Real>(staged_vectors * output_slice_);
      this->cycles =
          elapsed(work, chunks_.count * blocking.count(), workers) +
          this->packing_cycles(chunks_.count * vectors * (150 + 4 * conv.taps()), chunks_.count);
    } else {
      sums_ = SplitSums<Real>({chunks_.count, blocking.count(), 1, conv.taps() * width,
                               rows * tiles / blocking.count()},
                              workspace);
      this->cycles = elapsed(work * sums_.imbalance(), workers, workers);
    }
  }

  void pack_weights(const Buffers& buffers, const Launch& launch) const {
    this->for_each_packed_part(launch, chunks_.count, [&](Index chunk, int) {
      const Range channels = chunks_[chunk];
      for (Index c = 0; c < channels.size(); c += kernels.lanes) {
        weights_of(channels, c, packed_weights(buffers, launch, channels))
            .load(kernels, conv, buffers[kWeight]);
      }
    });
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
      Real* const weights = packed_weights(buffers, launch, channels);
      Lookahead lookahead = this->new_lookahead(launch, worker);
      if (in_place_) {
        sweep(buffers, launch, worker, block, channels, weights, lookahead);
        if (!buffers[kMoments]) return;
        return OutputWriter<Real>(kernels, conv, buffers, block, nullptr).add_moments(channels);
      }
      const OutputWriter<Real> writer(kernels, conv, buffers, block,
                                      workspace.at(spare_, launch, worker));
      writer.anticipate(lookahead, channels);
      anticipate_block(lookahead, conv, buffers, blocking, next_index, chunks_[next_chunk]);
      const Staged<Real> sums = staged(outputs_, output_slice_, launch, worker);
      sweep(buffers, launch, worker, block, channels, weights, lookahead)
          ? writer.write_scaled(channels, sums)
          : writer.write(channels, sums);
    });
  }

  void weight_grad(const Buffers& buffers, const Launch& launch) const {
    sums_.run(
        kernels, workspace, launch,
        [&](Index chunk, Index index, Real* sums, int worker) {
          const Block block = blocking.block(index);
          if (block.empty()) return;
          Lookahead lookahead = this->new_lookahead(launch, worker);
          if (!in_place_) {
            Region::output(conv, conv.output, block)
                .load(kernels, buffers[kOutput], chunks_[chunk],
                      staged(outputs_, output_slice_, launch, worker));
            const bool last = index + 1 == blocking.count() && chunk + 1 < chunks_.count;
            anticipate_block(lookahead, conv, buffers, blocking, last ? 0 : index + 1,
                             chunks_[chunk + last], chunks_[chunk + last]);
          }
          sweep(buffers, launch, worker, block, chunks_[chunk], sums, lookahead);
        },
        [&](Index chunk, Index, Real* sums, int) {
          for (Index c = 0; c < chunks_[chunk].size(); c += kernels.lanes) {
            weights_of(chunks_[chunk], c, sums).store(kernels, conv, buffers[kWeight]);
          }
        });
  }

  Real* packed_weights(const Buffers& buffers, const Launch& launch, Range channels) const {
    return this->packed.at(buffers, workspace, launch) + channels.begin * conv.taps();
  }

  Staged<Real> staged(Slot<Real> slot, Index slice_stride, const Launch& launch, int worker) const {
    return {workspace.at(slot, launch, worker), kernels.lanes, false, kernels.lanes, slice_stride};
  }

  // The vector that starts `c` channels into `channels` or, in place, that ends with them.
  StagedWeights<Real> weights_of(Range channels, Index c, Real* data) const {
    const Index first =
        in_place_ ? std::min(channels.begin + c, channels.end - kernels.lanes) : channels.begin + c;
    auto part = StagedWeights<Real>::of(conv, first, {0, 1}, {0, 1}, data + c * conv.taps(), 0,
                                        kernels.lanes);
    part.lanes = std::min<Index>(kernels.lanes, channels.end - first);
    part.lane_stride = conv.weight_group;
    return part;
  }

  // Runs a row kernel over all the block's rows, having staged its inputs if they need it.
  // Returns whether the sums are scaled.
  bool sweep(const Buffers& buffers, const Launch& launch, int worker, const Block& block,
             Range channels, Real* weights, Lookahead& lookahead) const {
    const Index lanes = kernels.lanes;
    const Block unpadded = without_padding(conv, block);
    const Placement input{block.input, unpadded.input, in_place_ ? &conv.input : nullptr, lanes};
    const Placement output{block.output, block.output, in_place_ ? &conv.output : nullptr, lanes};
    const std::vector<DepthwiseTile> tiles = depthwise_tiles(conv, block, form_, input, output);
    std::vector<Range> live_slots;
    for (Index t = 0; form_ == kNeighbours && t < conv.axes[2].taps; ++t) {
      live_slots.push_back(block.live_slots(2, conv.axes[2], t));
    }
    const Finish<Real> finish = finish_of<Real>(conv, buffers);
    const Index apart = form_ == kNeighbours ? 1 : block.tap_slots(2);
    DepthwiseRows<Real> row{};
    for (Index a = kAxes - 1, step = lanes; a >= 0; step *= conv.axes[a--].taps) {
      row.input_step[a] = input.step(a, block.tap_slots(a));
      row.weight_step[a] = step;
    }
    const std::vector<DepthwiseLine> lines[] = {
        depthwise_lines(conv, block, 0, row.weight_step[0], input, output),
        depthwise_lines(conv, block, 1, row.weight_step[1], input, output)};
    row.lines[0] = lines[0], row.lines[1] = lines[1];
    row.samples = block.output.batch.size();
    row.input_sample = input.sample(1) - input.sample(0);
    row.output_sample = output.sample(1) - output.sample(0);
    row.fetches_next_row = fetches_rows_;
    row.input_cell = input.step(2, apart * block.jumps[2]);
    row.output_cell = output.step(2, apart);
    row.channels = in_place_ ? channels : Range{0, lanes};
    row.weight_vector = conv.taps() * lanes;
    row.tiles = tiles;
    row.live_slots = live_slots.data();
    std::optional<TileScaling<Real>> scaling;
    if (in_place_ && has_epilogue(conv, buffers)) {
      scaling = tile_scaling<Real>(conv, buffers, channels.size(), lanes);
      row.finish = finish.activation != Activation::none || !scaling ? &finish : nullptr;
    } else if (!in_place_ && conv.pass == Pass::forward && channels.size() % lanes == 0) {
      scaling = staged_scaling<Real>(conv, buffers);
    }
    row.scaling = scaling ? &*scaling : nullptr;
    row.lookahead = &lookahead;
    // The kernels count their work in tiles.
    lookahead.spread_over(row.samples * lines[0].size() * lines[1].size() * tiles.size() *
                          ceil_div(channels.size(), lanes));

    const auto run_rows = [&](const Real* inputs, Real* outputs, Real* taps) {
      row.input = inputs + input.sample(0);
      row.output = outputs + output.sample(0);
      row.weight = taps;
      kernels.depthwise[conv.pass == Pass::weight_grad][form_](row);
    };
    if (in_place_) {
      run_rows(static_cast<const Real*>(buffers[kInput]), static_cast<Real*>(buffers[kOutput]),
               weights);
      return true;
    }
    const Staged<Real> inputs = staged(inputs_, input_slice_, launch, worker);
    const Staged<Real> outputs = staged(outputs_, output_slice_, launch, worker);
    Region::input(conv, unpadded, Zeros::none).load_input(kernels, buffers, channels, inputs);
    for (Index c = 0; c < channels.size(); c += lanes) {
      if (scaling) scaling->first_channel = channels.begin + c;
      run_rows(inputs.at(0, c), outputs.at(0, c), weights + c * conv.taps());
    }
    return scaling.has_value();
  }

  bool in_place_, fetches_rows_;
  DepthwiseForm form_ = kNeighbours;
  Chunks chunks_;
  Index input_slice_, output_slice_;
  Slot<Real> inputs_, outputs_, spare_;
  SplitSums<Real> sums_;
};

}  // namespace

std::vector<Plan> plan_depthwise(const Conv& conv, const Settings& settings) {
  if (conv.pass == Pass::weight_grad && conv.groups * conv.out_channels == 1 &&
      conv.in_channels > 1) {
    // Each input channel is then a group of its own, and all meet the same output gradient.
    Conv apart = conv;
    std::swap(apart.groups, apart.in_channels);
    apart.weight_group = conv.weight.channel;
    apart.output.channel = 0;
    return plan_depthwise(apart, settings);
  }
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
  Plan staged = make_plan<Depthwise>("depthwise", conv, settings, lanes, false);
  Index staged_width = lanes;
  // Of a channels-first tensor they only save setting blocks up, which matters on small maps.
  const double cells = conv.outputs() + 1.0 * conv.batch * conv.input_cells();
  const double fit = 0.3 * core_cache_bytes(settings.caches) / (4 * cells);
  const double widest = std::min<double>(kWidestTask, is_planar(conv.output) ? fit : HUGE_VAL);
  for (Index width = 2 * lanes; width <= widest; width *= 2) {
    Plan wider = make_plan<Depthwise>("depthwise", conv, settings, width, false);
    if (wider.cost < staged.cost) staged = std::move(wider), staged_width = width;
  }
  if (!conv.addresses_in_place() || !conv.holds_vectors(conv.output)) return {staged};
  // Where many workers would make the blocks small, narrower tasks keep them large. The cost stays
  // infinite if no form suits them.
  Plan in_place;
  in_place.cost = HUGE_VAL;
  // Few taps leave room in the nearest cache for the weights of longer stretches.
  for (Index width = conv.taps() <= 9 ? 2 * kWidestTask : kWidestTask; width >= 16; width /= 2) {
    const Chunks chunks(conv.groups, width, lanes);
    if (chunks[chunks.count - 1].size() >= lanes) {
      Plan plan = make_plan<Depthwise>("depthwise", conv, settings, chunks.width, true);
      if (plan.cost < in_place.cost) in_place = std::move(plan);
    }
    const int workers = workers_for(conv, settings);
    if (2 * chunks.count >= workers || conv.outputs() * chunks.count >= 1024 * workers) break;
  }
  if (!std::isfinite(in_place.cost)) return {staged};
  in_place.variant = "in place";
  // Whether there is a side input, and so whether its strides matter, shows only in the buffers.
  const Plan otherwise =
      make_plan<Depthwise>("depthwise", conv, without_freezing(settings), staged_width, false);
  in_place.workspace = std::max(in_place.workspace, otherwise.workspace);
  in_place.run = [conv, run = std::move(in_place.run), otherwise = otherwise.run](
                     const Buffers& buffers, const Launch& launch) {
    (can_finish(conv, buffers) ? run : otherwise)(buffers, launch);
  };
  if (staged.cost < in_place.cost) return {staged, in_place};
  return {in_place, staged};
}

}  // namespace dilconv::cpu
