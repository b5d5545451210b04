#include "cpu/conv/winograd/domain.h"

#include <utility>

namespace dilconv::cpu::winograd {
namespace {

constexpr Index kPanelWidth = 64;
constexpr Index kStagedInputs = 16;  // input channels of the weight that are staged at once

using Steps = std::array<Index, kAxes>;

// Row-major steps over a tile's points, or its taps.
template <class Extent>
Steps steps_over(const Tile& tile, Extent extent, Index last) {
  const Index middle = last * std::invoke(extent, tile.axes[2]);
  return {middle * std::invoke(extent, tile.axes[1]), middle, last};
}

Steps cell_steps(const Box& box, Index pitch) {
  Steps steps;
  for (int a = 0; a < kAxes; ++a) steps[a] = box.axes[a].inner_count * box.stride(a) * pitch;
  return steps;
}

// A whole tile's transform: one pass per axis, in place in `scratch` between the first and last.
// Its points lie far apart, and the next tile's are `ahead` of them.
class TileTransform {
 public:
  TileTransform(const Kernels<float>& kernels, const Tile& tile, Transform kind,
                const Steps& source, const Steps& target, Index channels, float* scratch,
                Index ahead) {
    const Index vectors = ceil_div(channels, kernels.lanes);
    const Steps between = steps_over(tile, &AxisTile::points, vectors * kernels.lanes);
    const bool leaves = kind >= kToWeight;
    const auto outside = [&](const AxisTile& axis) {
      return kind == kFromInput                         ? axis.points()
             : kind == kFromWeight || kind == kToWeight ? axis.taps
                                                        : axis.outputs;
    };
    Steps extents;
    for (int a = 0; a < kAxes; ++a)
      extents[a] = leaves ? tile.axes[a].points() : outside(tile.axes[a]);
    for (int a = 0; a < kAxes; ++a) {
      const AxisTile& axis = tile.axes[a];
      if (axis.points() == 1) continue;
      const Steps& from = count_ == 0 ? source : between;
      const Steps& to = count_ + 1 == tile.passes() ? target : between;
      const int b = a == 0 ? 1 : 0, c = a == 2 ? 1 : 2;
      kernels_[count_] = kernels.transforms[kind][axis.points()][outside(axis)];
      passes_[count_++] = {
          scratch,        scratch, from[a], to[a], {extents[b], extents[c]}, {from[b], from[c]},
          {to[b], to[c]}, vectors};
      extents[a] = leaves ? outside(axis) : axis.points();
    }
    passes_[leaves ? 0 : count_ - 1].ahead = ahead;
  }

  bool operator()(const float* source, float* target) {
    passes_[0].source = source;
    passes_[count_ - 1].target = target;
    bool finite = true;
    for (int i = 0; i < count_; ++i) finite = kernels_[i](passes_[i]);
    return finite;
  }

 private:
  int count_ = 0;
  TransformKernel kernels_[kAxes];
  LineTransform passes_[kAxes];
};

// A piece's place along each axis.
Steps piece_position(const Tile& tile, Index piece) {
  Steps position;
  for (int a = kAxes - 1; a >= 0; piece /= tile.axes[a--].pieces) {
    position[a] = piece % tile.axes[a].pieces;
  }
  return position;
}

double transform_cycles(const Tile& tile, double channels, int lanes, double share) {
  return tile.passes() * (40 + 3 * share * tile.points() * std::ceil(channels / lanes));
}

}  // namespace

Domain::Domain(const Conv& problem, const Settings& settings, const Schedule& schedule)
    : Driver(problem, settings),
      tile(schedule.tile),
      sharing(schedule.sharing),
      points(tile.points()),
      ins(conv.in_channels, kSlabDepth, kernels.lanes),
      panels(conv.out_channels, kPanelWidth, kernels.lanes),
      tile_count(tile.count(conv)),
      input_pitch(ins.width > 64 ? spread_pitch<float>(ins.width) : ins.width) {
  // The taps that round a kernel up to whole pieces go on the side that may be seen.
  Conv padded = conv;
  BlockLimits limits{};
  for (int a = 0; a < kAxes; ++a) {
    Axis& axis = padded.axes[a];
    const Index taps = tile.axes[a].taps * tile.axes[a].pieces;
    leading_zeros_[a] = conv.unseen[a] == Unseen::later ? taps - axis.taps : 0;
    axis.pad += leading_zeros_[a] * axis.dilation;
    axis.taps = taps;
    limits.tile[a] = tile.axes[a].outputs;
  }
  const Index staged_channels = is_planar(conv.input) || points > 64 ? 32 : 64;
  staging_width_ = Chunks(ins.width, staged_channels, kernels.lanes).width;
  limits.run_overhead = run_overhead(conv);
  limits.inputs = cache_room(0.427, staging_width_);
  limits.outputs = std::min(cache_room(0.356, panels.width), schedule.rows * tile.outputs());
  if (sharing == Sharing::by_channels) {
    limits.outputs = std::min(limits.outputs, std::max(share_of_outputs(ins.count), 256.0));
  }

  blocking = Blocking(padded, limits);

  const Index most_rows = blocking.output_cells() / tile.outputs();
  const double wanted = std::max(1.0, std::floor(schedule.rows / most_rows));
  blocks_per_batch = Chunks(blocking.count(), std::min<double>(wanted, blocking.count()), 1).width;
  capacity = std::min<double>(blocks_per_batch * most_rows, tile_count);
  input_point = spread_pitch<float>(capacity * input_pitch);
  output_point = spread_pitch<float>(capacity * panels.width);
  weight_point = spread_pitch<float>(ins[0].size() * panels.width);

  const Index output_floats = blocking.output_cells() * panels.width;
  staged_ =
      workspace.per_worker<float>(std::max({blocking.input_cells() * staging_width_, output_floats,
                                            tile.taps() * kStagedInputs * panels.width}));
  operands_ = workspace.per_worker<Lookahead::Entry>(Lookahead::kStorage);
  spare_ = workspace.per_worker<float>(output_floats);
  scratch_ = workspace.per_worker<float>(points * kPanelWidth);
}

Batch Domain::batch(Index index) const {
  Batch batch;
  const Range blocks = Chunks::part(index, blocks_per_batch, blocking.count());
  for (Index b = blocks.begin; b < blocks.end; ++b) {
    const Block block = blocking.block(b);
    if (block.empty()) continue;
    // A tile starts at every tile-th step of each residue, as far as the tensor reaches.
    std::vector<Index> starts[kAxes];
    for (int a = 0; a < kAxes; ++a) {
      const Index residues = block.output.axes[a].inner_count;
      for (Index step = 0; step < block.outputs[a]; step += residues * tile.axes[a].outputs) {
        for (Index slot = step; slot < std::min(step + residues, block.outputs[a]); ++slot) {
          starts[a].push_back(slot);
        }
      }
    }
    std::vector<RowPair> tiles;
    tiles.reserve(block.output.cells() / tile.outputs());
    for (Index n = 0; n < block.output.batch.size(); ++n) {
      for (const Index z : starts[0]) {
        for (const Index y : starts[1]) {
          for (const Index x : starts[2]) {
            tiles.push_back({block.input.cell(n, z, y, x), block.output.cell(n, z, y, x)});
          }
        }
      }
    }
    const Index first_row = std::exchange(batch.rows, batch.rows + tiles.size());
    batch.blocks.push_back({block, std::move(tiles), first_row});
  }
  return batch;
}

void Domain::transform_inputs(const Worker& worker, const TiledBlock& tiled, Index group,
                              Index chunk, float* inputs) const {
  const Region region = Region::input(conv, tiled.block, Zeros::all);
  const Staged<float> staged{at(staged_, worker), staging_width_};
  const Steps steps = cell_steps(tiled.block.input, staged.pitch);
  const Range channels = shifted(ins[chunk], group * conv.in_channels);
  for (Index c = 0; c < channels.size(); c += staging_width_) {
    const Range some{channels.begin + c,
                     std::min(channels.end, channels.begin + c + staging_width_)};
    region.load_input(kernels, worker.buffers, some, staged);
    TileTransform transform(kernels, tile, kFromInput, steps,
                            steps_over(tile, &AxisTile::points, input_point), some.size(),
                            at(scratch_, worker), input_pitch);
    const Index work = transform_work(some.size());
    for (Index piece = 0; piece < tile.pieces(); ++piece) {
      const Steps position = piece_position(tile, piece);
      const float* source = staged.data;
      for (int a = 0; a < kAxes; ++a) source += position[a] * tile.axes[a].taps * steps[a];
      float* row = inputs + (piece * ins.count + chunk) * points * input_point +
                   tiled.first_row * input_pitch + c;
      for (const RowPair& first : tiled.tiles) {
        Lookahead::fetch(worker.later.due(work));
        transform(source + first.a * staged.pitch, std::exchange(row, row + input_pitch));
      }
    }
  }
}

void Domain::transform_shared(const Launch& launch, const Buffers& buffers, const Batch& tiles,
                              Index group, float* inputs, float* grads) const {
  const auto blocks = static_cast<Index>(tiles.blocks.size());
  const Index sets = ins.count + (grads ? panels.count : 0);
  for_each_task(launch, workspace.workers(), sets * blocks, [&](Index task, int index) {
    Lookahead later = new_lookahead(launch, index);
    const Worker worker{buffers, launch, index, later};
    const TiledBlock& block = tiles.blocks[task % blocks];
    const Index chunk = task / blocks, panel = chunk - ins.count;
    const Range channels = panel < 0 ? shifted(ins[chunk], group * conv.in_channels)
                                     : shifted(panels[panel], group * conv.out_channels);
    if ((task + 1) % blocks != 0) {
      const Block& next = tiles.blocks[task % blocks + 1].block;
      (panel < 0 ? Region::input(conv, next, Zeros::none) : Region::output(conv, conv.output, next))
          .anticipate(later, buffers[panel < 0 ? kInput : kOutput], channels);
      later.spread_over(block.tiles.size() * transform_work(channels.size()) *
                        (panel < 0 ? tile.pieces() : 1));
    }
    panel < 0 ? transform_inputs(worker, block, group, chunk, inputs)
              : transform_grads(worker, block, group, panel, grads + panel * outputs_size());
  });
}

void Domain::transform_grads(const Worker& worker, const TiledBlock& tiled, Index group,
                             Index panel, float* outputs) const {
  const Staged<float> staged{at(staged_, worker), panels.width};
  Region::output(conv, conv.output, tiled.block, Zeros::all)
      .load(kernels, worker.buffers[kOutput], shifted(panels[panel], group * conv.out_channels),
            staged);
  TileTransform transform(kernels, tile, kFromOutput, cell_steps(tiled.block.output, staged.pitch),
                          steps_over(tile, &AxisTile::points, output_point), panels[panel].size(),
                          at(scratch_, worker), panels.width);
  float* row = outputs + tiled.first_row * panels.width;
  const Index work = transform_work(panels[panel].size());
  for (const RowPair& first : tiled.tiles) {
    Lookahead::fetch(worker.later.due(work));
    transform(staged.data + first.c * staged.pitch, std::exchange(row, row + panels.width));
  }
}

bool Domain::write_outputs(const Worker& worker, const TiledBlock& tiled, Index group, Index panel,
                           const float* outputs) const {
  const Staged<float> staged{at(staged_, worker), panels.width};
  TileTransform transform(kernels, tile, kToOutput,
                          steps_over(tile, &AxisTile::points, output_point),
                          cell_steps(tiled.block.output, staged.pitch), panels[panel].size(),
                          at(scratch_, worker), panels.width);
  bool finite = true;
  const float* row = outputs + tiled.first_row * panels.width;
  const Index work = transform_work(panels[panel].size());
  for (const RowPair& first : tiled.tiles) {
    Lookahead::fetch(worker.later.due(work));
    finite &=
        transform(std::exchange(row, row + panels.width), staged.data + first.c * staged.pitch);
  }
  const OutputWriter<float> writer(kernels, conv, worker.buffers, tiled.block, at(spare_, worker));
  const Range channels = shifted(panels[panel], group * conv.out_channels);
  if (!finite) writer.mark_non_finite(channels, staged);
  writer.write(channels, staged);
  return finite;
}

// The real taps of a slab's piece for `some` of its channels, staged as [channel][tap][output].
StagedWeights<float> Domain::slab_weights(Index group, Index panel, Index slab, Range some,
                                          float* staged) const {
  auto part =
      StagedWeights<float>::of(conv, group, panels[panel], shifted(some, slab_channels(slab).begin),
                               staged, tile.taps() * panels.width, 0);
  const Steps position = piece_position(tile, slab / ins.count);
  const Steps pitches = steps_over(tile, &AxisTile::taps, panels.width);
  for (int a = 0; a < kAxes; ++a) {
    const Index first = position[a] * tile.axes[a].taps - leading_zeros_[a];
    part.taps[a] = {std::max<Index>(first, 0),
                    std::min(first + tile.axes[a].taps, conv.axes[a].taps)};
    part.tap_pitches[a] = pitches[a];
    part.data += (part.taps[a].begin - first) * pitches[a];
  }
  return part;
}

void Domain::transform_weights(const Worker& worker, Index group, Index panel, Index slab,
                               float* weights) const {
  float* const staged = at(staged_, worker);
  const Index channel_size = tile.taps() * panels.width;
  if (tile.taps() * tile.pieces() != conv.taps()) {
    kernels.zero(staged, 1, 0, kStagedInputs * channel_size);
  }
  TileTransform transform(kernels, tile, kFromWeight,
                          steps_over(tile, &AxisTile::taps, panels.width),
                          steps_over(tile, &AxisTile::points, weight_point), panels[panel].size(),
                          at(scratch_, worker), panels.width);
  const Index depth = slab_channels(slab).size();
  for (Index i = 0; i * kStagedInputs < depth; ++i) {
    const Range some = Chunks::part(i, kStagedInputs, depth);
    slab_weights(group, panel, slab, some, staged).load(kernels, conv, worker.buffers[kWeight]);
    for (Index c = 0; c < some.size(); ++c) {
      transform(staged + c * channel_size, weights + (some.begin + c) * panels.width);
    }
  }
}

bool Domain::write_weight_grad(const Worker& worker, Index group, Index panel, Index slab,
                               const float* weights, float* totals, bool last) const {
  float* const staged = at(staged_, worker);
  const Index channel_size = tile.taps() * panels.width;
  TileTransform transform(kernels, tile, kToWeight,
                          steps_over(tile, &AxisTile::points, weight_point),
                          steps_over(tile, &AxisTile::taps, panels.width), panels[panel].size(),
                          at(scratch_, worker), panels.width);
  bool finite = true;
  const Index depth = slab_channels(slab).size();
  for (Index i = 0; i * kStagedInputs < depth; ++i) {
    const Range some = Chunks::part(i, kStagedInputs, depth);
    for (Index c = 0; c < some.size(); ++c) {
      finite &= transform(weights + (some.begin + c) * panels.width, staged + c * channel_size);
    }
    float* const sums = totals ? totals + some.begin * channel_size : staged;
    if (totals) kernels.add_rows(sums, staged, 1, 0, some.size() * channel_size);
    if (last)
      slab_weights(group, panel, slab, some, sums).store(kernels, conv, worker.buffers[kWeight]);
  }
  return finite;
}

void Domain::anticipate_batch(const Worker& worker, Index group, Index number) const {
  const Range blocks = Chunks::part(number, blocks_per_batch, blocking.count());
  const Range grads{0, conv.pass == Pass::forward ? 0 : conv.out_channels};
  for (Index b = blocks.begin; b < blocks.end; ++b) {
    anticipate(worker.later, worker.buffers, b,
               shifted({0, conv.in_channels}, group * conv.in_channels),
               shifted(grads, group * conv.out_channels));
  }
}

void Domain::multiply_points(const Worker& worker, Product<float> product, const Walk& walk) const {
  Lookahead next(workspace.at(operands_, worker.launch, worker.index));
  const Index depth = product.segments->depth;
  const Chunks stages(std::max<Index>(depth, 1), kSlabDepth, 1);
  const bool accumulate = product.accumulate;
  const float *const a = product.a, *const b = product.b;
  float* const c = product.c;
  Segment segment{};
  product.segments = &segment;
  product.lookahead = &next;
  for (Index p = 0; p < points; ++p) {
    product.a = a + p * walk.a_point;
    product.b = b + p * walk.b_point;
    product.c = c + p * walk.c_point;
    next.clear();
    next.add(product.b + walk.b_point, walk.b_floats * sizeof(float));
    next.add(product.a + walk.a_point, walk.a_floats * sizeof(float));
    next.add(worker.later.due(product.rows * product.vectors * depth));
    next.spread_over(product.rows * product.vectors * depth);
    for (Index stage = 0; stage < stages.count; ++stage) {
      const Index done = stages[stage].begin;
      segment = {done * product.a_step, done * product.b_step,
                 std::min(stages.width, depth - done)};
      product.accumulate = accumulate || stage > 0;
      kernels.plain.multiply(product);
    }
  }
}

double Domain::input_cycles() const {
  const double stagings = ins.count * ceil_div(ins.width, staging_width_);
  const double channels = conv.in_channels / stagings;
  return stagings *
             (copy_cycles(kernels, conv, conv.input, blocking.input_traffic(), channels, false) +
              tile_count * tile.pieces() * transform_cycles(tile, channels, kernels.lanes, 1)) +
         ins.count * blocking.count() * kBlockCycles;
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

}  // namespace dilconv::cpu::winograd
