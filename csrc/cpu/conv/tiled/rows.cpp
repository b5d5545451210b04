// Tiles with vectors along rows: no channel count wastes a lane, and a row's cells are neighbours
// in memory whatever the dilation.
//
// Both tensors are staged as [channel][cell]. A *strip* is the tiles side by side along one row.
// The outer axes are transformed, and the row's own taps stay plain, unless its sub-grids fill
// whole vectors: then it is transformed too, and a strip is one tile of each sub-grid. A few strips
// at a time go through
//   inputs   [point][piece][channel][strip][cell]
//   outputs  [point][channel][strip][cell]
// and at each point the weights are broadcast against them, as in the narrow algorithm.
#include "cpu/conv/tiled/rows.h"

#include <numeric>
#include <utility>

#include "cpu/conv/live_taps.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/output_writer.h"
#include "cpu/conv/tiled/outliers.h"
#include "cpu/conv/tiled/tile_transform.h"
#include "cpu/conv/tiled/weights.h"

namespace dilconv::cpu::tiled {
namespace {

constexpr Index kMostStrips = 16;
constexpr Index kScratchValues = 3072;  // of a transform, which stays in the nearest cache
constexpr Index kGroupsInPanel = 16;
// A forward pass multiplies at so many points in a call, and writes over the inputs of those
// before.
constexpr Index kPointsAtOnce = 6;

// With one output to a group, the groups fill the vectors of a weight's transform.
bool has_groups_as_outputs(const Conv& conv) {
  return conv.pass == Pass::forward && conv.out_channels == 1 && conv.groups > 1;
}

Conv weight_view(Conv conv) {
  if (!has_groups_as_outputs(conv)) return conv;
  conv.out_channels = std::exchange(conv.groups, 1);
  conv.weight.batch = conv.weight_group;
  return conv;
}

// The first cells of some strips, in a block's input and output.
struct Strips {
  Index count = 0;
  RowPair starts[kMostStrips];
};

struct Rows : TiledWeights {
  Rows(const Conv& problem, const Settings& settings, const Tile& shape, bool is_frozen)
      : TiledWeights(problem, weight_view(problem), settings, shape, kMostRowChannels,
                     has_groups_as_outputs(problem) ? kGroupsInPanel : kMostRowChannels,
                     is_frozen) {
    const int lanes = kernels.lanes;
    const bool forward = conv.pass == Pass::forward;
    const bool planar = is_planar(conv.input) && is_planar(conv.output);
    const Index fewest = std::min(conv.in_channels, conv.out_channels);
    sets = Chunks(conv.groups, planar ? 1 : std::max<Index>(lanes / fewest, 1), 1);
    const Index all_ins = sets.width * conv.in_channels, all_outs = sets.width * conv.out_channels;
    BlockLimits limits{
        .inputs = cache_room(0.45, all_ins),
        .outputs = std::min({cache_room(0.3, all_outs), 32768.0,
                             std::max(share_of_outputs(sets.count), 64.0 * tile.outputs())}),
        .row_alignment = lanes,
        .run_overhead = 96,
        .row_multiple = transforms_rows ? lanes : 1,
        .fewest_residues = transforms_rows ? lanes : 1};
    for (int a = 0; a < kAxes; ++a) limits.tile[a] = tile.axes[a].outputs;
    // The longest row whose one strip the cache holds, in the domain.
    const Index ins_deep = pieces * conv.in_channels;
    const double column = forward ? (points + kPointsAtOnce) * std::max(ins_deep, conv.out_channels)
                                  : points * (ins_deep + conv.out_channels);
    const Index longest = std::max<Index>(cache_room(0.6, column) / lanes, 2) * lanes;
    (transforms_rows ? limits.most_residues : limits.longest_row) = longest;
    blocking = Blocking(conv, limits);

    const Block first = blocking.block(0);
    strip_pitch = round_up(input_length(first), lanes);
    strip_count = blocking.count() * 1.0 * first.output.cells() / tile.outputs() /
                  (transforms_rows ? first.tap_slots(2) : first.output.row);
    // Strips share a product where the gap between them wastes no vector.
    const bool joins = !forward || round_up(output_length(first), lanes) == strip_pitch;
    const Index wanted = forward ? 2 * kernels.product_vectors * lanes : 512;
    together =
        joins ? std::clamp<Index>(std::min(wanted, longest) / strip_pitch, 1, kMostStrips) : 1;
    together = std::min<double>(together, std::ceil(strip_count / blocking.count()));
    line = together * strip_pitch;
    input_point = spread_pitch<float>(ins_deep * line);
    output_point = spread_pitch<float>(conv.out_channels * line);
    if (forward) input_point = output_point = std::max(input_point, output_point);
    const Index lag = (forward ? kPointsAtOnce : points) * output_point;
    domain_bytes = 4.0 * (lag + points * input_point);
    transform_vectors = std::clamp<Index>(kScratchValues / points / lanes, 1, strip_pitch / lanes);
    if (tile.passes() == 1) transform_vectors = strip_pitch / lanes;

    input_pitch = spread_pitch<float>(blocking.input_cells() + lanes);
    output_pitch = spread_pitch<float>(blocking.output_cells() + lanes);
    staged_inputs = workspace.per_worker<float>(all_ins * input_pitch);
    staged_outputs = workspace.per_worker<float>(all_outs * output_pitch);
    inputs = outputs = workspace.per_worker<float>(lag + points * input_point + lanes);
    inputs.offset += lag * sizeof(float);
    scratch = workspace.per_worker<float>(scratch_size(tile, transform_vectors * lanes, lanes));
    outliers = Outliers(*this, conv, tile, Vectors::along_rows);
  }

  std::string variant() const { return tile.name() + " along rows"; }
  Index input_length(const Block& block) const {
    return transforms_rows ? block.tap_slots(2) : block.input.axes[2].size();
  }
  Index output_length(const Block& block) const {
    return transforms_rows ? block.tap_slots(2) : block.outputs[2];
  }
  Range channels_of(Index set, Index each) const {
    return {sets[set].begin * each, sets[set].end * each};
  }

  // Calls visit(strips) until it has met all of a block's.
  template <class Visit>
  void for_each_batch(const Block& block, const Visit& visit) const {
    const auto for_each_start = [&](int axis, Index residues, const auto& at) {
      const Index span = block.tap_slots(axis) * tile.axes[axis].outputs;
      for (Index first = 0; first < block.outputs[axis]; first += span) {
        for (Index i = first; i < std::min(first + residues, block.outputs[axis]); ++i) at(i);
      }
    };
    Strips strips;
    for (Index n = 0; n < block.output.batch.size(); ++n) {
      for_each_start(0, block.tap_slots(0), [&](Index z) {
        for_each_start(1, block.tap_slots(1), [&](Index y) {
          const auto add = [&](Index x) {
            strips.starts[strips.count++] = {block.input.cell(n, z, y, x),
                                             block.output.cell(n, z, y, x)};
            if (strips.count == together) visit(strips), strips.count = 0;
          };
          transforms_rows ? for_each_start(2, 1, add) : add(0);
        });
      });
    }
    if (strips.count > 0) visit(strips);
  }

  TileTransform transform_of(const Worker& worker, Transform kind, const Box& box) const {
    const Index point = kind == kFromInput ? input_point : output_point;
    return {*this,
            factors,
            kind,
            cell_steps(box, 1),
            point,
            kernels.lanes,
            worker.at(scratch),
            kernels.lanes,
            {},
            transform_vectors};
  }
  // Calls move(cell in the staged plane, cell in the domain's line, vectors) for all of the strips.
  template <class Move>
  void for_each_part(const Worker& worker, const Strips& strips, Index RowPair::* start,
                     Index length, const Move& move) const {
    const Index lanes = kernels.lanes, vectors = ceil_div(length, lanes);
    for (Index s = 0; s < strips.count; ++s) {
      Lookahead::fetch(worker.later.due(vectors * transform_work()));
      for (Index v = 0; v < vectors; v += transform_vectors) {
        move(strips.starts[s].*start + v * lanes, s * strip_pitch + v * lanes,
             std::min(transform_vectors, vectors - v));
      }
    }
  }

  // `planes` starts at the group's first channel.
  void transform_inputs(const Worker& worker, const Block& block, const Strips& strips,
                        const float* planes) const {
    TileTransform transform = transform_of(worker, kFromInput, block.input);
    float* target = worker.at(inputs);
    for (Index piece = 0; piece < pieces; ++piece) {
      const float* plane =
          planes + Piece(conv, tile, piece * row_taps).offset(cell_steps(block.input, 1));
      for (Index c = 0; c < conv.in_channels; ++c, plane += input_pitch, target += line) {
        for_each_part(worker, strips, &RowPair::a, input_length(block),
                      [&](Index cell, Index at, Index vectors) {
                        transform(plane + cell, target + at, vectors);
                      });
      }
    }
  }

  // Stages the inputs of a task, and lists what the next one reads.
  Staged<float> start(const Worker& worker, const Block& block, Index set, Index next_set,
                      Index next_block) const {
    const Staged<float> staged{worker.at(staged_inputs), input_pitch, true};
    Region::input(conv, block, Zeros::all)
        .load_input(kernels, worker.buffers, channels_of(set, conv.in_channels), staged);
    anticipate_block(worker.later, conv, worker.buffers, blocking, next_block,
                     channels_of(next_set, conv.in_channels),
                     channels_of(next_set, conv.pass == Pass::forward ? 0 : conv.out_channels));
    return staged;
  }

  // In vector multiply-adds, to pace a Lookahead by.
  Index transform_work() const { return 3 * tile.passes() * points; }
  double work_of(const Block& block, Index set) const {
    return 1.0 * sets[set].size() * block.output.cells() / tile.outputs() / kernels.lanes *
           (points * tile.pieces() * conv.in_channels * conv.out_channels +
            transform_work() * (pieces * conv.in_channels + conv.out_channels));
  }

  // Estimates, for all groups: everything but the products and the weights.
  double moving_cycles() const {
    const Block first = blocking.block(0);
    const double all_ins = sets.width * conv.in_channels, all_outs = sets.width * conv.out_channels;
    const double staging =
        copy_cycles(kernels, conv, conv.input, blocking.input_traffic(), all_ins, true) +
        copy_cycles(kernels, conv, conv.output, blocking.output_traffic(), all_outs, true) +
        blocking.count() * 2 * kBlockCycles;
    const auto strip = [&](double length, double share) {
      const double calls = std::ceil(length / kernels.lanes / transform_vectors);
      return (calls - 1) * 40 * tile.passes() + transform_cycles(length, share);
    };
    const double transforms = pieces * conv.in_channels * strip(input_length(first), 1) +
                              conv.out_channels * strip(output_length(first), 0.85) +
                              2 * domain_bytes / together * byte_cycles(domain_bytes);
    return sets.count * staging +
           conv.groups *
               (strip_count * transforms + blocking.count() * outliers.cycles(conv.in_channels));
  }

  bool transforms_rows = tile.axes[2].taps > 1;
  Index row_taps = transforms_rows ? 1 : tile.axes[2].pieces;  // that stay plain
  Index pieces = tile.pieces() / row_taps;                     // that are transformed
  Chunks sets;                                                 // of groups
  Index together, strip_pitch, line, transform_vectors;
  double strip_count, domain_bytes;
  Index input_pitch, output_pitch, input_point, output_point;
  Slot<float> staged_inputs, staged_outputs, inputs, outputs, scratch;
  Outliers outliers;
};

struct RowsForward : Rows {
  RowsForward(const Conv& problem, const Settings& settings, const Tile& shape, bool is_frozen)
      : Rows(problem, settings, shape, is_frozen) {
    weights = workspace.shared<float>(frozen ? 0 : all_weights_size());
    spare = workspace.per_worker<float>(sets.width * conv.out_channels * output_pitch);
    const double length = (together - 1) * strip_pitch + output_length(blocking.block(0));
    const double depth = tile.pieces() * conv.in_channels;
    const double bytes = 4.0 * group_weights_size();
    const double batch =
        points * (product_cycles(kernels, conv.out_channels, length, depth,
                                 depth / (steps_over_taps() ? row_taps : conv.in_channels)) -
                  60) +
        0.5 * bytes * byte_cycles(2 * bytes);
    const int workers = workspace.workers();
    cycles = elapsed(moving_cycles() + conv.groups * strip_count / together * batch,
                     sets.count * blocking.count(), workers);
    if (conv.caches.is_level3_slow) cycles *= 1.15;  // the staged blocks spill into it
    if (frozen) return;
    cycles += elapsed(conv.groups * weight_transform_cycles(), all_weights_size() / weights_size(),
                      workers);
  }

  void run(const Run& run) const {
    if (!frozen) transform_all_weights(run, workspace.at(weights, run.launch));
    share_out(run, sets.count * blocking.count(),
              [&](Index task, const Worker& worker) { compute(worker, task); });
  }

  bool steps_over_taps() const { return row_taps > conv.in_channels; }

  // A segment runs over the input channels or, if they are fewer, over a row's taps.
  std::vector<Segment> list_segments(const Block& block) const {
    std::vector<Segment> segments;
    const bool of_taps = steps_over_taps();
    for (Index piece = 0; piece < pieces; ++piece) {
      Segment next{piece * row_taps * weights_size(), piece * conv.in_channels * line,
                   of_taps ? row_taps : conv.in_channels};
      for (Index i = of_taps ? conv.in_channels : row_taps; i > 0; --i) {
        segments.push_back(next);
        next.a += of_taps ? panels.width : weights_size();
        next.b += of_taps ? line : block.tap_slots(2);
      }
    }
    return segments;
  }

  const float* weights_of(const Worker& worker, Index group) const {
    const float* const all = frozen ? packed_weights(worker.run) : worker.at(weights);
    if (!has_groups_as_outputs(conv)) return all + group * group_weights_size();
    return all + group / panels.width * slabs() * weights_size() + group % panels.width;
  }

  void compute(const Worker& worker, Index task) const {
    const auto [set, index] = split(task, sets.count);
    const auto [next_set, next_index] = split(task + 1, sets.count);
    const Block block = blocking.block(index);
    if (block.empty()) return;
    const OutputWriter<float> writer(kernels, conv, worker.buffers, block, worker.at(spare));
    const Range outs = channels_of(set, conv.out_channels);
    writer.anticipate(worker.later, outs);
    const Staged<float> staged = start(worker, block, set, next_set, next_index);
    const Staged<float> all_sums{worker.at(staged_outputs), output_pitch, true};
    worker.later.spread_over(work_of(block, set));
    const std::vector<Segment> segments = list_segments(block);
    TileTransform leave = transform_of(worker, kToOutput, block.output);
    for (Index g = 0; g < sets[set].size(); ++g) {
      const Index group = sets[set].begin + g;
      const float* const planes = staged.at(0, g * conv.in_channels);
      const Staged<float> sums = all_sums.moved_to(all_sums.at(0, g * conv.out_channels));
      bool finite = true;
      for_each_batch(block, [&](const Strips& strips) {
        transform_inputs(worker, block, strips, planes);
        const Index length = (strips.count - 1) * strip_pitch + output_length(block);
        for (Index p = 0; p < points; p += kPointsAtOnce) {
          multiply_in_stages<float>(kernels.plain,
                                    {.a = weights_of(worker, group) + p * weight_point,
                                     .b = worker.at(inputs) + p * input_point,
                                     .c = worker.at(outputs) + p * output_point,
                                     .rows = conv.out_channels,
                                     .vectors = ceil_div(length, kernels.lanes),
                                     .a_row = 1,
                                     .a_step = steps_over_taps() ? weights_size() : panels.width,
                                     .b_step = steps_over_taps() ? block.tap_slots(2) : line,
                                     .c_row = line,
                                     .lookahead = &worker.later,
                                     .repeats = std::min(kPointsAtOnce, points - p),
                                     .a_repeat = weight_point,
                                     .b_repeat = input_point,
                                     .c_repeat = output_point},
                                    segments, kLongestSum);
        }
        for (Index o = 0; o < conv.out_channels; ++o) {
          for_each_part(worker, strips, &RowPair::c, output_length(block),
                        [&](Index cell, Index at, Index vectors) {
                          finite &=
                              leave(worker.at(outputs) + o * line + at, sums.at(cell, o), vectors);
                        });
        }
      });
      outliers.mend(worker, block, {planes, conv.in_channels, input_pitch}, finite, group,
                    {0, conv.out_channels}, sums);
    }
    writer.write(outs, all_sums);
  }

  // Its rounding is amplified on the way out.
  static constexpr Index kLongestSum = 192;
  Slot<float> weights, spare;
};

// It keeps a vector of sums for each [piece][point][input][output], and adds up its lanes at the
// end.
struct RowsWeightGrad : Rows {
  RowsWeightGrad(const Conv& problem, const Settings& settings, const Tile& shape, bool)
      : Rows(problem, settings, shape, false) {
    // Rounding in the domain is amplified on the way out, so a sum is carried over early.
    constexpr double kCaution = 8;
    const double batches = std::ceil(strip_count / blocking.count() / together);
    sums = SplitSums<float>({sets.count, blocking.count(), sets.width * tile.pieces(),
                             points * point_size(), kCaution * batches},
                            workspace);
    totals = workspace.per_worker<float>(weights_size());

    const double in_tiles = ceil_div(conv.in_channels, kernels.row_tile);
    const double out_tiles = ceil_div(conv.out_channels, kernels.row_tile);
    const double rows = conv.in_channels / in_tiles, columns = conv.out_channels / out_tiles;
    const double step = std::max({0.34 * rows * columns + 0.49 * (rows + columns), 3.3,
                                  rows * columns * multiply_add_cycles(kernels)});
    const double vectors = ceil_div(output_length(blocking.block(0)), kernels.lanes);
    const double bytes = 4.0 * tile.pieces() * points * point_size();
    const double batch =
        tile.pieces() * points *
            (70 +
             in_tiles * out_tiles * (together * (step * vectors + 15) + 20 + 2 * rows * columns)) +
        bytes * (0.01 + byte_cycles(2 * bytes));
    const double leaving = weight_transform_cycles() + bytes * (0.5 + 0.1 * sums.splits());
    const int workers = workspace.workers();
    cycles = elapsed(
        (moving_cycles() + conv.groups * blocking.count() * batches * batch) * sums.imbalance() +
            conv.groups * leaving,
        workers, workers);
  }

  Index point_size() const { return conv.in_channels * conv.out_channels * kernels.lanes; }

  void run(const Run& run) const {
    sums.run(
        kernels, workspace, run.launch,
        [&](Index set, Index block, float* own, int index) {
          as_worker(run, index, [&](const Worker& worker) { add(worker, set, block, own); });
        },
        [&](Index set, Index piece, const float* own, int index) {
          const Index group = sets[set].begin + piece / tile.pieces();
          if (group >= sets[set].end) return;
          as_worker(run, index, [&](const Worker& worker) {
            leave(worker, whole(group, 0, piece % tile.pieces()), own);
          });
        });
  }

  void leave(const Worker& worker, const WeightPart& part, const float* own) const {
    float* const weights = worker.at(totals);
    kernels.zero(weights, 1, 0, weights_size());
    for (Index p = 0; p < points; ++p) {
      for (Index c = 0; c < conv.in_channels; ++c) {
        for (Index o = 0; o < conv.out_channels; ++o, own += kernels.lanes) {
          weights[p * weight_point + c * panels.width + o] =
              std::accumulate(own, own + kernels.lanes, 0.0f);
        }
      }
    }
    write_weight_grad(worker, part, weights, nullptr, true);
  }

  void add(const Worker& worker, Index set, Index index, float* own) const {
    const Block block = blocking.block(index);
    if (block.empty()) return;
    const Staged<float> grads{worker.at(staged_outputs), output_pitch, true};
    Region::output(conv, conv.output, block, Zeros::all)
        .load(kernels, worker.buffers[kOutput], channels_of(set, conv.out_channels), grads);
    const Staged<float> staged = start(worker, block, set, set, index + 1);
    worker.later.spread_over(work_of(block, set));
    TileTransform enter = transform_of(worker, kFromOutput, block.output);
    for (Index g = 0; g < sets[set].size(); ++g, own += tile.pieces() * points * point_size()) {
      const float* const planes = staged.at(0, g * conv.in_channels);
      outliers.weigh(worker, block, {planes, conv.in_channels, input_pitch}, sets[set].begin + g);
      for_each_batch(block, [&](const Strips& strips) {
        transform_inputs(worker, block, strips, planes);
        for (Index o = 0; o < conv.out_channels; ++o) {
          for_each_part(worker, strips, &RowPair::c, output_length(block),
                        [&](Index cell, Index at, Index vectors) {
                          enter(grads.at(cell, g * conv.out_channels + o),
                                worker.at(outputs) + o * line + at, vectors);
                        });
        }
        multiply(worker, block, strips.count, own);
      });
    }
  }

  void multiply(const Worker& worker, const Block& block, Index strips, float* own) const {
    Segment segments[kMostStrips];
    for (Index s = 0; s < strips; ++s) {
      segments[s] = {s * strip_pitch, s * strip_pitch, output_length(block)};
    }
    if (output_length(block) == strip_pitch) segments[0].depth *= std::exchange(strips, 1);
    for (Index p = 0; p < points; ++p) {
      for (Index slab = 0; slab < tile.pieces(); ++slab) {
        const Index from =
            slab / row_taps * conv.in_channels * line + slab % row_taps * block.tap_slots(2);
        kernels.row_products({worker.at(inputs) + p * input_point + from,
                              worker.at(outputs) + p * output_point,
                              own + (slab * points + p) * point_size(), conv.in_channels,
                              conv.out_channels, line, line, segments, strips, &worker.later});
      }
    }
  }

  SplitSums<float> sums;
  Slot<float> totals;
};

}  // namespace

Candidate plan_along_rows(const Conv& conv, const Settings& settings, const Tile& tile,
                          bool frozen) {
  return conv.pass == Pass::forward ? make_candidate<RowsForward>(conv, settings, tile, frozen)
                                    : make_candidate<RowsWeightGrad>(conv, settings, tile, frozen);
}

}  // namespace dilconv::cpu::tiled
