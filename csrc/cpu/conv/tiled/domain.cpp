#include "cpu/conv/tiled/domain.h"

#include "cpu/conv/staging/output_writer.h"
#include "cpu/conv/tiled/tile_transform.h"

namespace dilconv::cpu::tiled {
namespace {

constexpr Index kWidestTransform = 32;  // in channels, of tiles that are transformed together
constexpr double kFewestOutputs = 64;   // of a block that is cut small to share it out

// How many tiles to transform at once, if their `channels` are this far apart on either side.
Index tiles_at_once(Index channels, Index staged_pitch, Index domain_pitch, int lanes) {
  const Index width = round_up(channels, lanes);
  const bool touch = staged_pitch == width && domain_pitch == width;
  return touch ? std::max<Index>(kWidestTransform / width, 1) : 1;
}

}  // namespace

Domain::Domain(const Conv& problem, const Settings& settings, const Schedule& schedule)
    : TiledWeights(problem, problem, settings, schedule.tile, schedule.slab_depth,
                   schedule.panel_width, schedule.frozen),
      sharing(schedule.sharing),
      tile_count(tile.count(conv)),
      live_share(tile.live_share(conv)),
      input_pitch(ins.width > 64 ? spread_pitch<float>(ins.width) : ins.width) {
  const int workers = workspace.workers();
  BlockLimits limits{};
  for (int a = 0; a < kAxes; ++a) limits.tile[a] = tile.axes[a].outputs;
  const Index staged_channels = is_planar(conv.input) || points > 64 ? 32 : 64;
  staging_width_ = Chunks(ins.width, staged_channels, kernels.lanes).width;
  limits.run_overhead = run_overhead(conv);
  limits.inputs = cache_room(0.427, staging_width_);
  limits.outputs = std::min(cache_room(0.356, panels.width), schedule.rows * tile.outputs());
  if (sharing != Sharing::by_tiles && workers > 1) {
    // Each block of a batch makes one task for each of these sets of channels.
    const Index sets = std::min({ins.count, schedule.stage_chunks, panels.count});
    const double outputs = std::min(schedule.rows, tile_count) * tile.outputs();
    limits.outputs =
        std::min(limits.outputs, std::max(outputs * sets / (3 * workers), kFewestOutputs));
  }
  blocking = Blocking(conv, limits);

  const Index most_rows = blocking.output_cells() / tile.outputs();
  const double blocks = blocking.count();
  const double wanted = schedule.rows >= tile_count ? blocks : schedule.rows / most_rows;
  blocks_per_batch = Chunks(blocks, std::clamp(wanted, 1.0, blocks), 1).width;
  batches = ceil_div(blocks, blocks_per_batch);
  capacity = std::min<double>(blocks_per_batch * most_rows, tile_count);
  input_point = spread_pitch<float>(capacity * input_pitch);
  output_point = spread_pitch<float>(capacity * panels.width);
  b_layout = {kernels, panels.width, conv.pass == Pass::forward ? ins[0].size() : capacity};
  weight_layout = b_layout;
  const Index parts =
      integers ? 1
               : ceil_div(4 * workers, panels.count * std::min(ins.count, schedule.stage_chunks));
  slab_parts = Chunks(ins[0].size(), ceil_div(ins[0].size(), parts), kernels.lanes);

  const Index output_floats = blocking.output_cells() * panels.width;
  // Cells are measured a vector of them at a time.
  measures_pitch_ = round_up(blocking.input_cells(), kernels.lanes);
  staged_ = workspace.per_worker<float>(std::max(measures_pitch_ * staging_width_, output_floats));
  operands_ = workspace.per_worker<Lookahead::Entry>(Lookahead::kStorage);
  const bool forward = conv.pass == Pass::forward;
  spare_ = workspace.per_worker<float>(forward ? output_floats : 0);
  scratch_ = workspace.per_worker<float>(scratch_size(
      tile, std::max({staging_width_, panels.width, kWidestTransform}), kernels.lanes));
  if (integers) return;
  outliers_ = Outliers(*this, conv, tile, Vectors::along_channels);
  // A forward pass keeps them until it has a batch's sums, perhaps on another worker.
  const Index measures = (forward ? blocks_per_batch * ins.count : 1) * measures_pitch_;
  measures_ = forward && sharing != Sharing::by_tiles ? workspace.shared<Magnitude>(measures)
                                                      : workspace.per_worker<Magnitude>(measures);
}

Magnitude* Domain::measures_of(const Worker& worker, const Batch& tiles,
                               const TiledBlock& tiled) const {
  return worker.at(measures_) + (&tiled - tiles.blocks.data()) * ins.count * measures_pitch_;
}

std::string Domain::variant() const {
  constexpr const char* kSharings[] = {" by tiles", " by channels", " by points"};
  return tile.name() + kSharings[static_cast<int>(sharing)];
}

void Domain::transform_inputs(const Worker& worker, const Batch& tiles, const TiledBlock& tiled,
                              Index group, Index chunk, float* inputs) const {
  const Region region = Region::input(conv, tiled.block, Zeros::all);
  const Staged<float> staged{worker.at(staged_), staging_width_};
  const Steps steps = cell_steps(tiled.block.input, staged.pitch);
  const Range channels = input_channels(group, chunk);
  const bool forward = conv.pass == Pass::forward;
  Magnitude* const measures =
      forward ? measures_of(worker, tiles, tiled) + chunk * measures_pitch_ : worker.at(measures_);
  for (Index c = 0; c < channels.size(); c += staging_width_) {
    const Range some{channels.begin + c,
                     std::min(channels.end, channels.begin + c + staging_width_)};
    region.load_input(kernels, worker.buffers, some, staged);
    if (outliers_.wants_measures()) {
      tile_kernels.measure_cells(measures, staged.data, tiled.block.input.cells(), staged.pitch,
                                 ceil_div(some.size(), kernels.lanes), c > 0);
    }
    const Index most = tiles_at_once(some.size(), staged.pitch, input_pitch, kernels.lanes);
    TileTransform transform(*this, factors, kFromInput, steps, input_point, some.size(),
                            worker.at(scratch_), input_pitch, {}, most);
    const Index work = transform_work(some.size());
    for (Index number = 0; number < tile.pieces(); ++number) {
      const float* const source = staged.data + Piece(conv, tile, number).offset(steps);
      float* const target = inputs + number * slab_size() + c;
      tiles.for_each_tile(tiled, most, [&](Index cell, Index, Index row, Index count) {
        Lookahead::fetch(worker.later.due(count * work));
        transform(source + cell * staged.pitch, target + row * input_pitch, count);
      });
    }
  }
  if (!forward) outliers_.weigh(worker, tiled.block, {measures, 1, 0}, group);
}

void Domain::transform_grads(const Worker& worker, const Batch& tiles, const TiledBlock& tiled,
                             Index group, Index panel, float* outputs) const {
  const Staged<float> staged{worker.at(staged_), panels.width};
  Region::output(conv, conv.output, tiled.block, Zeros::all)
      .load(kernels, worker.buffers[kOutput], output_channels(group, panel), staged);
  const Index most =
      tiles_at_once(panels[panel].size(), staged.pitch, b_layout.width, kernels.lanes);
  TileTransform transform(*this, factors, kFromOutput, cell_steps(tiled.block.output, staged.pitch),
                          output_point, panels[panel].size(), worker.at(scratch_), b_layout.width,
                          b_layout, most);
  const Index work = transform_work(panels[panel].size());
  tiles.for_each_tile(tiled, most, [&](Index, Index cell, Index row, Index count) {
    Lookahead::fetch(worker.later.due(count * work));
    transform(staged.data + cell * staged.pitch, outputs + row * b_layout.width, count);
  });
}

void Domain::write_outputs(const Worker& worker, const Batch& tiles, const TiledBlock& tiled,
                           Index group, Index panel, const float* outputs) const {
  const Staged<float> staged{worker.at(staged_), panels.width};
  const Index most = tiles_at_once(panels[panel].size(), staged.pitch, panels.width, kernels.lanes);
  TileTransform transform(*this, factors, kToOutput, cell_steps(tiled.block.output, staged.pitch),
                          output_point, panels[panel].size(), worker.at(scratch_), panels.width, {},
                          most);
  if (integers) transform.take_integers(tile_kernels, factors);
  bool finite = true;
  const Index work = transform_work(panels[panel].size());
  tiles.for_each_tile(tiled, most, [&](Index, Index cell, Index row, Index count) {
    Lookahead::fetch(worker.later.due(count * work));
    finite &= transform(outputs + row * panels.width, staged.data + cell * staged.pitch, count);
  });
  outliers_.mend(worker, tiled.block,
                 {measures_of(worker, tiles, tiled), ins.count, measures_pitch_}, finite, group,
                 panels[panel], staged);
  OutputWriter<float>(kernels, conv, worker.buffers, tiled.block, worker.at(spare_))
      .write(output_channels(group, panel), staged, integers);
}

void Domain::pair_inputs(const Batch& tiles, float* inputs) const {
  for (Index slab = 0; slab < slabs(); ++slab) {
    for (Index p = 0; p < points; ++p, inputs += input_point) {
      kernels.int8_pairs.pack_columns(inputs, tiles.rows, slab_channels(slab).size(), input_pitch);
    }
  }
}

void Domain::anticipate_block(const Worker& worker, const Batch& tiles, Index block,
                              ConvBuffer tensor, Range channels) const {
  if (block + 1 == std::ssize(tiles.blocks)) return;
  const Block& next = tiles.blocks[block + 1].block;
  (tensor == kInput ? Region::input(conv, next, Zeros::none)
                    : Region::output(conv, conv.output, next))
      .anticipate(worker.later, worker.buffers[tensor], channels);
  worker.later.spread_over(tiles.blocks[block].rows() * transform_work(channels.size()) *
                           (tensor == kInput ? tile.pieces() : 1));
}

void Domain::anticipate_batch(const Worker& worker, Index group, Index number) const {
  const Range blocks = blocks_of(number);
  const Range grads{0, conv.pass == Pass::forward ? 0 : conv.out_channels};
  for (Index b = blocks.begin; b < blocks.end; ++b) {
    cpu::anticipate_block(worker.later, conv, worker.buffers, blocking, b,
                          shifted({0, conv.in_channels}, group * conv.in_channels),
                          shifted(grads, group * conv.out_channels));
  }
}

void Domain::anticipate_outputs(const Worker& worker, const TiledBlock& tiled,
                                Range channels) const {
  OutputWriter<float>(kernels, conv, worker.buffers, tiled.block, nullptr)
      .anticipate(worker.later, channels);
}

void Domain::multiply(const Worker& worker, Product<float> product, Index depth,
                      const Operands& next) const {
  Lookahead lookahead(worker.at(operands_));
  product.lookahead = &worker.later;
  if (product.repeats == 1) {
    const Index work = product.rows * product.vectors * depth;
    lookahead.add(next.b, next.b_rows * b_layout.width * sizeof(float),
                  next.b_rows > 0 ? b_layout.count : 0, b_layout.apart * sizeof(float));
    lookahead.add(next.a, next.a_floats * sizeof(float));
    lookahead.add(worker.later.due(work));
    lookahead.spread_over(work);
    product.lookahead = &lookahead;
  }
  product.b_step = 1;
  product = b_layout.read_by(product);
  Segment segment{};
  product.segments = &segment;
  product.segment_count = 1;
  const Index most = depth <= kSlabDepth ? depth : Chunks(depth, kSlabDepth, 1).width;
  Index done = 0;
  do {
    segment = {done * product.a_step, done * product.b_step, std::min(most, depth - done)};
    (integers ? kernels.int8_pairs : kernels.plain).multiply(product);
    product.accumulate = true;
  } while ((done += most) < depth);
}

double Domain::input_cycles() const {
  const double stagings = ins.count * ceil_div(ins.width, staging_width_);
  const double channels = conv.in_channels / stagings;
  return stagings *
             (copy_cycles(kernels, conv, conv.input, blocking.input_traffic(), channels, false) +
              tile_count * tile.pieces() * transform_cycles(channels, 1)) +
         (outliers_.wants_measures() ? stagings * blocking.input_traffic().cells *
                                           (1.5 + 0.7 * std::ceil(channels / kernels.lanes))
                                     : 0) +
         ins.count * blocking.count() * 1.5 * kBlockCycles;
}

double Domain::output_cycles() const {
  const double channels = panels[0].size();
  return panels.count *
         (copy_cycles(kernels, conv, conv.output, blocking.output_traffic(), channels, false) +
          tile_count * transform_cycles(channels, 0.85) +
          blocking.count() * (kBlockCycles / 2 + outliers_.cycles(ins.count)));
}

double Domain::shared_byte_cycles(double footprint) const {
  if (workspace.workers() == 1) return byte_cycles(footprint);
  return byte_cycles(std::max(footprint, 1.5 * core_cache_bytes(conv.caches))) + kCrossingCycles;
}

}  // namespace dilconv::cpu::tiled
