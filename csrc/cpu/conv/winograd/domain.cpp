#include "cpu/conv/winograd/domain.h"

#include "cpu/conv/staging/output_writer.h"
#include "cpu/conv/winograd/tile_transform.h"

namespace dilconv::cpu::winograd {
namespace {

constexpr Index kStagedInputs = 16;     // input channels of the weight that are staged at once
constexpr Index kWidestTransform = 32;  // in channels, of tiles that are transformed together
constexpr double kFewestOutputs = 64;   // of a block that is cut small to share it out

// Row-major over a piece's taps.
Steps tap_steps(const Tile& tile, Index last) {
  return {last * tile.axes[2].taps * tile.axes[1].taps, last * tile.axes[2].taps, last};
}

Steps cell_steps(const Box& box, Index pitch) {
  Steps steps;
  for (int a = 0; a < kAxes; ++a) steps[a] = box.axes[a].inner_count * box.stride(a) * pitch;
  return steps;
}

// Along each axis: the kernel's tap that a piece starts at, and the taps that are its own.
struct Piece {
  Steps start;
  Range taps[kAxes];

  Piece(const Conv& conv, const Tile& tile, Index number) {
    for (int a = kAxes - 1; a >= 0; number /= tile.axes[a--].pieces) {
      taps[a] = Chunks::part(number % tile.axes[a].pieces, tile.axes[a].taps, conv.axes[a].taps);
      start[a] = taps[a].end - tile.axes[a].taps;
    }
  }
};

// They slow every product down that they take part in.
void flush_subnormals(float* values, Index count) {
  for (Index i = 0; i < count; ++i) {
    values[i] = std::abs(values[i]) < std::numeric_limits<float>::min() ? 0 : values[i];
  }
}

// How many tiles to transform at once, if their `channels` are this far apart on either side.
Index tiles_at_once(Index channels, Index staged_pitch, Index domain_pitch, int lanes) {
  const Index width = round_up(channels, lanes);
  const bool touch = staged_pitch == width && domain_pitch == width;
  return touch ? std::max<Index>(kWidestTransform / width, 1) : 1;
}

// Longer lines take more operations for each point.
double transform_cycles(const Tile& tile, double channels, int lanes, double share) {
  double per_point = 0;
  for (const Factor& factor : tile.factors()) {
    if (factor.points() > 1) per_point += 1.8 + 0.2 * factor.points();
  }
  return 40 * tile.passes() + per_point * share * tile.points() * std::ceil(channels / lanes);
}

}  // namespace

Domain::Domain(const Conv& problem, const Settings& settings, const Schedule& schedule)
    : Driver(problem, settings),
      tile(schedule.tile),
      sharing(schedule.sharing),
      frozen(schedule.frozen),
      points(tile.points()),
      ins(conv.in_channels, schedule.slab_depth, kernels.lanes),
      panels(channel_sets(conv.out_channels, schedule.panel_width, kernels.lanes)),
      tile_count(tile.count(conv)),
      live_share(tile.live_share(conv)),
      input_pitch(ins.width > 64 ? spread_pitch<float>(ins.width) : ins.width),
      factors_(tile.factors()) {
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
  weight_point = spread_pitch<float>(ins[0].size() * panels.width);
  b_layout = {kernels, panels.width, conv.pass == Pass::forward ? ins[0].size() : capacity};
  const Index parts =
      integers ? 1
               : ceil_div(4 * workers, panels.count * std::min(ins.count, schedule.stage_chunks));
  slab_parts_ = Chunks(ins[0].size(), ceil_div(ins[0].size(), parts), kernels.lanes);

  const Index output_floats = blocking.output_cells() * panels.width;
  staged_ =
      workspace.per_worker<float>(std::max({blocking.input_cells() * staging_width_, output_floats,
                                            kStagedInputs * channel_taps_size()}));
  operands_ = workspace.per_worker<Lookahead::Entry>(Lookahead::kStorage);
  spare_ = workspace.per_worker<float>(conv.pass == Pass::forward ? output_floats : 0);
  scratch_ = workspace.per_worker<float>(
      points * std::max({staging_width_, panels.width, kWidestTransform}));
}

WeightPart Domain::weight_part(Index group, Index panel, Range some_slabs, Index part) const {
  const Index slab = some_slabs.begin + part / slab_parts_.count;
  return {group, panel, slab,
          Chunks::part(part % slab_parts_.count, slab_parts_.width, slab_channels(slab).size())};
}

void Domain::transform_inputs(const Worker& worker, const Batch& tiles, const TiledBlock& tiled,
                              Index group, Index chunk, float* inputs) const {
  const Region region = Region::input(conv, tiled.block, Zeros::all);
  const Staged<float> staged{at(staged_, worker), staging_width_};
  const Steps steps = cell_steps(tiled.block.input, staged.pitch);
  const Range channels = input_channels(group, chunk);
  for (Index c = 0; c < channels.size(); c += staging_width_) {
    const Range some{channels.begin + c,
                     std::min(channels.end, channels.begin + c + staging_width_)};
    region.load_input(kernels, worker.buffers, some, staged);
    const Index most = tiles_at_once(some.size(), staged.pitch, input_pitch, kernels.lanes);
    TileTransform transform(kernels, factors_, kFromInput, steps, input_point, some.size(),
                            at(scratch_, worker), input_pitch, {}, most);
    const Index work = transform_work(some.size());
    for (Index number = 0; number < tile.pieces(); ++number) {
      const Piece piece(conv, tile, number);
      const float* source = staged.data;
      for (int a = 0; a < kAxes; ++a) source += piece.start[a] * steps[a];
      float* const target = inputs + number * slab_size() + c;
      tiles.for_each_tile(tiled, most, [&](Index cell, Index, Index row, Index count) {
        Lookahead::fetch(worker.later.due(count * work));
        transform(source + cell * staged.pitch, target + row * input_pitch, count);
      });
    }
  }
}

void Domain::transform_grads(const Worker& worker, const Batch& tiles, const TiledBlock& tiled,
                             Index group, Index panel, float* outputs) const {
  const Staged<float> staged{at(staged_, worker), panels.width};
  Region::output(conv, conv.output, tiled.block, Zeros::all)
      .load(kernels, worker.buffers[kOutput], output_channels(group, panel), staged);
  const Index most =
      tiles_at_once(panels[panel].size(), staged.pitch, b_layout.width, kernels.lanes);
  TileTransform transform(
      kernels, factors_, kFromOutput, cell_steps(tiled.block.output, staged.pitch), output_point,
      panels[panel].size(), at(scratch_, worker), b_layout.width, b_layout, most);
  const Index work = transform_work(panels[panel].size());
  tiles.for_each_tile(tiled, most, [&](Index, Index cell, Index row, Index count) {
    Lookahead::fetch(worker.later.due(count * work));
    transform(staged.data + cell * staged.pitch, outputs + row * b_layout.width, count);
  });
}

bool Domain::write_outputs(const Worker& worker, const Batch& tiles, const TiledBlock& tiled,
                           Index group, Index panel, const float* outputs) const {
  const Staged<float> staged{at(staged_, worker), panels.width};
  const Index most = tiles_at_once(panels[panel].size(), staged.pitch, panels.width, kernels.lanes);
  TileTransform transform(kernels, factors_, kToOutput,
                          cell_steps(tiled.block.output, staged.pitch), output_point,
                          panels[panel].size(), at(scratch_, worker), panels.width, {}, most);
  if (integers) transform.take_integers(kernels, factors_);
  bool finite = true;
  const Index work = transform_work(panels[panel].size());
  tiles.for_each_tile(tiled, most, [&](Index, Index cell, Index row, Index count) {
    Lookahead::fetch(worker.later.due(count * work));
    finite &= transform(outputs + row * panels.width, staged.data + cell * staged.pitch, count);
  });
  const OutputWriter<float> writer(kernels, conv, worker.buffers, tiled.block, at(spare_, worker));
  const Range channels = output_channels(group, panel);
  if (!finite) writer.mark_non_finite(channels, staged);
  writer.write(channels, staged, integers);
  return finite;
}

// The taps that the slab's piece owns, staged as [channel][tap][output].
StagedWeights<float> Domain::staged_weights(const WeightPart& part, float* staged) const {
  auto weights = StagedWeights<float>::of(conv, part.group, panels[part.panel],
                                          shifted(part.inputs, slab_channels(part.slab).begin),
                                          staged, channel_taps_size(), 0);
  const Piece piece(conv, tile, part.slab % tile.pieces());
  const Steps pitches = tap_steps(tile, panels.width);
  for (int a = 0; a < kAxes; ++a) {
    weights.taps[a] = piece.taps[a];
    weights.tap_pitches[a] = pitches[a];
    weights.data += (piece.taps[a].begin - piece.start[a]) * pitches[a];
  }
  return weights;
}

void Domain::transform_weights(const Worker& worker, const WeightPart& part, float* weights) const {
  float* const staged = at(staged_, worker);
  if (frozen || tile.taps() * tile.pieces() != conv.taps()) {
    kernels.zero(staged, 1, 0, kStagedInputs * channel_taps_size());
  }
  TileTransform transform(kernels, factors_, kFromWeight, tap_steps(tile, panels.width),
                          weight_point, panels[part.panel].size(), at(scratch_, worker),
                          b_layout.width, b_layout);
  WeightPart some = part;
  for (Index first = part.inputs.begin; first < part.inputs.end; first += kStagedInputs) {
    some.inputs = {first, std::min(part.inputs.end, first + kStagedInputs)};
    staged_weights(some, staged).load(kernels, conv, worker.buffers[kWeight]);
    if (frozen) flush_subnormals(staged, some.inputs.size() * channel_taps_size());
    if (integers) {
      constexpr float kInfinity = std::numeric_limits<float>::infinity();
      const Scaling<float> doubling{nullptr,   nullptr, 1.0f * (1 << tile.passes()), 0, -kInfinity,
                                    kInfinity, false};
      kernels.affine(
          {staged, nullptr, 1, some.inputs.size() * channel_taps_size(), 0, 0, true, doubling});
    }
    for (Index c = 0; c < some.inputs.size(); ++c) {
      float* const row = weights + (first + c) * b_layout.width;
      transform(staged + c * channel_taps_size(), row);
      for (Index p = 0; frozen && p < points; ++p) {
        for (Index i = 0; i < b_layout.count; ++i) {
          flush_subnormals(row + p * weight_point + i * b_layout.apart, b_layout.width);
        }
      }
    }
  }
  if (integers) pair_weights(part, weights);
}

// In place. The part is a whole slab.
void Domain::pair_weights(const WeightPart& part, float* weights) const {
  const Index width = b_layout.width, inputs = part.inputs.size();
  for (Index p = 0; p < points; ++p) {
    for (Index i = 0; i < b_layout.count; ++i) {
      float* const rows = weights + p * weight_point + i * b_layout.apart;
      for (Index c = 0; c < inputs; c += 2) {
        kernels.int8_pairs.pack_rows(rows + c * width, inputs - c, width, rows + c / 2 * width,
                                     width);
      }
    }
  }
}

void Domain::pair_inputs(const Batch& tiles, float* inputs) const {
  for (Index slab = 0; slab < slabs(); ++slab) {
    for (Index p = 0; p < points; ++p, inputs += input_point) {
      kernels.int8_pairs.pack_columns(inputs, tiles.rows, slab_channels(slab).size(), input_pitch);
    }
  }
}

bool Domain::write_weight_grad(const Worker& worker, const WeightPart& part, const float* weights,
                               float* totals, bool stores) const {
  float* const staged = at(staged_, worker);
  TileTransform transform(kernels, factors_, kToWeight, tap_steps(tile, panels.width), weight_point,
                          panels[part.panel].size(), at(scratch_, worker), panels.width);
  bool finite = true;
  WeightPart some = part;
  for (Index first = part.inputs.begin; first < part.inputs.end; first += kStagedInputs) {
    some.inputs = {first, std::min(part.inputs.end, first + kStagedInputs)};
    for (Index c = 0; c < some.inputs.size(); ++c) {
      finite &= transform(weights + (first + c) * panels.width, staged + c * channel_taps_size());
    }
    float* const sums = totals ? totals + first * channel_taps_size() : staged;
    if (totals) kernels.add_rows(sums, staged, 1, 0, some.inputs.size() * channel_taps_size());
    if (stores) store_weight_grad(worker.buffers, some, sums);
  }
  return finite;
}

void Domain::store_weight_grad(const Buffers& buffers, const WeightPart& part, float* taps) const {
  staged_weights(part, taps).store(kernels, conv, buffers[kWeight]);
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
  Lookahead lookahead(workspace.at(operands_, worker.launch, worker.index));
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
              tile_count * tile.pieces() * transform_cycles(tile, channels, kernels.lanes, 1)) +
         ins.count * blocking.count() * 1.5 * kBlockCycles;
}

double Domain::output_cycles() const {
  const double channels = panels[0].size();
  return panels.count *
         (copy_cycles(kernels, conv, conv.output, blocking.output_traffic(), channels, false) +
          tile_count * transform_cycles(tile, channels, kernels.lanes, 0.85) +
          blocking.count() * kBlockCycles / 2);
}

double Domain::weight_transform_cycles() const {
  return weight_cycles(kernels, conv) / conv.groups +
         tile.pieces() * conv.in_channels * panels.count *
             transform_cycles(tile, panels[0].size(), kernels.lanes, 0.7);
}

double Domain::shared_byte_cycles(double footprint) const {
  if (workspace.workers() == 1) return byte_cycles(footprint);
  return byte_cycles(std::max(footprint, 1.5 * core_cache_bytes(conv.caches))) + kCrossingCycles;
}

double packed_bytes(const Conv& conv, const Tile& tile, int lanes) {
  const Chunks ins(conv.in_channels, kSlabDepth, lanes);
  const Chunks panels = channel_sets(conv.out_channels, kPanelWidth, lanes);
  return 4.0 * conv.groups * panels.count * ins.count * tile.pieces() * tile.points() *
         spread_pitch<float>(ins[0].size() * panels.width);
}

}  // namespace dilconv::cpu::winograd
