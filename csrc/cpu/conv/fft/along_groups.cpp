// Long depthwise filters, with vectors along groups. A task takes a few vectors of channels, one
// after the other, staged as [cell][lane]. A row then goes through each of stages.h's stages as
//   inputs and outputs  [point][tile][lane]
//   weights             [point][piece][lane]
// Tiles that lie in the padding are neither transformed nor multiplied.
#include <utility>

#include "cpu/conv/fft/stages.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu::fft {
namespace {

using namespace tiled;

constexpr Index kSetWidth = 16;  // channels: a cache line of floats
constexpr Index kLongestSum = 512;
constexpr int kFloat32 = static_cast<int>(DType::float32);

struct AlongGroups : StagedFilter {
  AlongGroups(const Conv& problem, const Settings& settings, Index length)
      : StagedFilter(problem, settings, length), sets(conv.groups, kSetWidth, lanes) {
    const Index tile = stages[0].outputs, taps = conv.axes[2].taps;
    // A cell is staged twice, and has three points in the domain on either side.
    const double cells =
        std::max({cache_room(0.8, 2 * kSetWidth + 6 * lanes), 2.0 * taps, 4.0 * tile});
    BlockLimits limits{
        .inputs = 2 * cells + taps,
        .outputs = std::min(cells, std::max<double>(share_of_outputs(sets.count), taps)),
        .run_overhead = 64,
        .most_residues = 1};
    limits.tile[2] = tile;
    blocking = Blocking(conv, limits);
    const Block first = blocking.block(0);
    Index most_inputs = 0, most_outputs = 0;
    for (Stage& stage : stages) {
      stage.weights = vector_weights;
      stage.weight_point = stage.pieces * lanes;
      vector_weights += stage.points() * stage.weight_point;
      if (stage.length == 0) continue;
      most_inputs = std::max(most_inputs, stage.points() * input_point(first, stage));
      most_outputs = std::max(most_outputs, stage.points() * output_point(first, stage));
    }
    input_slice = spread_pitch<float>(blocking.input_cells() * lanes);
    output_slice = spread_pitch<float>(blocking.output_cells() * lanes);
    staged_inputs = workspace.per_worker<float>(sets.width / lanes * input_slice);
    staged_outputs = workspace.per_worker<float>(sets.width / lanes * output_slice);
    input_spectra = workspace.per_worker<float>(most_inputs);
    output_spectra = workspace.per_worker<float>(most_outputs);
    plane = workspace.per_worker<float>(blocking.input_cells() + lanes);
    domain_bytes = 4.0 * (most_inputs + most_outputs + vector_weights + input_slice + output_slice);
    outliers = Outliers(*this, kernel, reach, Vectors::along_rows);
  }

  std::string variant() const { return stage_names() + " along groups"; }
  Index vectors() const { return ceil_div(conv.groups, lanes); }
  Index input_point(const Block& block, const Stage& stage) const {
    return spread_pitch<float>((tiles_of(block, stage) + stage.pieces - 1) * lanes);
  }
  Index output_point(const Block& block, const Stage& stage) const {
    return spread_pitch<float>(tiles_of(block, stage) * lanes);
  }
  // The cells of a block's rows that lie in the tensor.
  Range live_cells(const Block& block) const {
    const Lattice& row = block.input.axes[2];
    return steps_inside(row.origin, row.outer_step, row.outer_count, conv.axes[2].input);
  }
  // The tiles of a stage's inputs that hold any of them.
  Range live_tiles(const Block& block, const Stage& stage) const {
    const Range cells = shifted(live_cells(block), -reach.lead - stage.first_tap);
    const Index all = tiles_of(block, stage) + stage.pieces - 1;
    const Index begin =
        std::clamp<Index>(floor_div(cells.begin - stage.cells(), stage.outputs) + 1, 0, all);
    return {begin, std::clamp(ceil_div(cells.end, stage.outputs), begin, all)};
  }

  Staged<float> stage_inputs(const Worker& worker, const Block& block, Index set) const {
    const Staged<float> staged{worker.at(staged_inputs), lanes, false, lanes, input_slice};
    Region::input(conv, block, Zeros::all).load_input(kernels, worker.buffers, sets[set], staged);
    return staged;
  }

  // A row's inputs as a stage multiplies them, and how far apart their points lie.
  std::pair<const float*, Index> enter(const Worker& worker, const Block& block, const Stage& stage,
                                       float* row) const {
    row += (reach.lead + stage.first_tap) * lanes;
    if (stage.length == 0) return {row, 0};
    float* const spectra = worker.at(input_spectra);
    const Index step = input_point(block, stage), all = tiles_of(block, stage) + stage.pieces - 1;
    const Range live = live_tiles(block, stage);
    // A register tile reads a little past the live ones.
    const Index before = std::min<Index>(live.begin, kSlidingOutputs - 1);
    const Index after = std::min<Index>(all - live.end, kSlidingOutputs - 1);
    if (before > 0)
      kernels.zero(spectra + (live.begin - before) * lanes, stage.points(), step, before * lanes);
    if (after > 0) kernels.zero(spectra + live.end * lanes, stage.points(), step, after * lanes);
    for (Index t = live.begin; t < live.end; ++t) {
      transform(worker, kFromInput, stage, row + t * stage.outputs * lanes, stage.cells(),
                spectra + t * lanes, step);
    }
    return {spectra, step};
  }

  // The lanes of a staged vector that may have a spoiled output, as bits. Every window holds one of
  // the stretches that this measures, so the others have none.
  unsigned suspect_lanes(const Block& block, const float* cells) const {
    if (!outliers.wants_measures()) return 0;
    const Range live = live_cells(block);
    const Index taps = kernel.axes[2].taps, stretch = (taps + 1) / 2;
    const Range front{live.begin, std::min(live.end, reach.lead + taps)};
    const Range back{std::max(live.begin, reach.lead + block.outputs[2] - 1), live.end};
    // A window of padding has no stretch. At a causal start, nothing but padding reaches it either.
    if (back.empty() || (front.empty() && !conv.causal[2])) return live.empty() ? 0 : ~0u;
    unsigned suspects = 0;
    for (Index r = 0; r < rows_of(block); ++r, cells += block.input.row * lanes) {
      Magnitude least[kSetWidth], most[kSetWidth] = {}, found[kSetWidth] = {};
      std::ranges::fill(least, std::numeric_limits<Magnitude>::max());
      const auto measure = [&](Range some, bool in_a_window) {
        tile_kernels.measure_columns(found, cells + some.begin * lanes, some.size(), lanes, lanes);
        for (Index i = 0; i < kSetWidth; ++i) most[i] = std::max(most[i], found[i]);
        for (Index i = 0; in_a_window && i < kSetWidth; ++i)
          least[i] = std::min(least[i], found[i]);
      };
      for (Index first = live.begin; first < live.end; first += stretch) {
        measure({first, std::min(first + stretch, live.end)}, first + stretch <= live.end);
      }
      if (!conv.causal[2] && front.size() < taps) measure(front, true);
      if (back.size() < taps) measure(back, true);
      for (int i = 0; i < lanes; ++i) suspects |= (least[i] < reach.least_window(most[i])) << i;
    }
    return suspects;
  }

  // Calls visit(lane, its Measures) for some lanes of a staged vector of `count` channels.
  template <class Visit>
  void for_each_lane(const Worker& worker, const Block& block, const float* cells, Index count,
                     unsigned which, const Visit& visit) const {
    for (Index lane = 0; lane < std::min(count, lanes); ++lane) {
      if ((which >> lane & 1) == 0) continue;
      kernels.load[kFloat32](cells + lane, worker.at(plane),
                             {1, block.input.cells(), 0, lanes, 0, true});
      visit(lane, Measures{worker.at(plane), 1, 0});
    }
  }

  // Calls move(offset in the weight, first cell, patch) with a piece's taps for one vector of
  // groups.
  template <class Move>
  void with_taps(Index vector, const Stage& stage, Index piece, const Move& move) const {
    const Index tap = stage.first_tap + piece * stage.taps, missing = std::max<Index>(-tap, 0);
    const Index step = conv.weight.spatial[2],
                count = std::min(lanes, conv.groups - vector * lanes);
    move((vector * lanes * conv.weight_group + (tap + missing) * step) * element_size(conv.dtype),
         missing * lanes, Patch{stage.taps - missing, count, step, conv.weight_group, lanes, true});
  }

  // Estimates, for all groups.
  double weight_transform_cycles() const {
    double each = 0;
    for (const Stage& stage : stages) {
      each +=
          stage.pieces * (100 + 3.4 * stage.taps + (stage.length ? transform_cycles(stage) : 0));
    }
    return vectors() * (each + 4 * vector_weights * byte_cycles(4.0 * vectors() * vector_weights));
  }
  double block_cycles(bool sums_over_tiles) const {
    const Block first = blocking.block(0);
    double row = 3.0 * first.input.row;
    for (const Stage& stage : stages) {
      const double tiles = tiles_of(first, stage), live = live_tiles(first, stage).size();
      const double together =
          std::min<double>(sums_over_tiles ? stage.pieces : tiles, kSlidingOutputs);
      const double products = std::min(tiles, live + kSlidingOutputs) * stage.pieces;
      row += stage.points() *
             (products * std::max(multiply_add_cycles(kernels) + 0.15, 4 / together) + 2 * tiles);
      if (stage.length == 0) continue;
      row += (live + tiles) *
             (transform_cycles(stage) + 8 * stage.points() * lanes * byte_cycles(domain_bytes));
    }
    const double staging =
        copy_cycles(kernels, conv, conv.input, blocking.input_traffic(), sets.width, false) +
        copy_cycles(kernels, conv, conv.output, blocking.output_traffic(), sets.width, false);
    return vectors() * blocking.count() * rows_of(first) * row +
           sets.count * (staging + blocking.count() * 2 * kBlockCycles);
  }

  Index lanes = kernels.lanes;
  Chunks sets;
  Index vector_weights = 0, input_slice, output_slice;
  double domain_bytes;
  Slot<float> staged_inputs, staged_outputs, input_spectra, output_spectra, plane;
};

struct GroupsForward : AlongGroups {
  GroupsForward(const Conv& problem, const Settings& settings, Index length, bool is_frozen)
      : AlongGroups(problem, settings, length), frozen(is_frozen) {
    // With few blocks, each task transforms its own weights, which then stay in its cache.
    packs_in_task = !frozen && blocking.count() == 1;
    weights = packs_in_task ? workspace.per_worker<float>(vector_weights)
                            : workspace.shared<float>(frozen ? 0 : vectors() * vector_weights);
    spare = workspace.per_worker<float>(sets.width / lanes * output_slice);
    const int workers = workspace.workers();
    cycles = elapsed(block_cycles(false), sets.count * blocking.count(), workers);
    if (!frozen) cycles += elapsed(weight_transform_cycles(), vectors(), workers);
  }

  std::size_t packed_bytes() const {
    return frozen ? vectors() * vector_weights * sizeof(float) : 0;
  }
  std::string packed_layout() const { return variant() + " " + std::to_string(lanes); }
  float* weights_of(const Worker& worker, Index vector) const {
    if (packs_in_task) return worker.at(weights);
    return (frozen ? static_cast<float*>(worker.buffers[kPackedWeight]) : worker.at(weights)) +
           vector * vector_weights;
  }

  void pack(const Run& run) const {
    share_out(run, vectors(),
              [&](Index vector, const Worker& worker) { pack_vector(worker, vector); });
  }
  void pack_vector(const Worker& worker, Index vector) const {
    for (const Stage& stage : stages) {
      for (Index piece = 0; piece < stage.pieces; ++piece) {
        float* const target = weights_of(worker, vector) + stage.weights + piece * lanes;
        float* const taps = stage.length ? worker.at(columns) : target;
        with_taps(vector, stage, piece, [&](Index offset, Index first, const Patch& patch) {
          kernels.zero(taps, 1, 0, first);
          kernels.load[static_cast<int>(conv.dtype)](
              static_cast<const char*>(worker.buffers[kWeight]) + offset, taps + first, patch);
        });
        if (frozen) flush_subnormals(taps, stage.taps * lanes);
        if (stage.length)
          transform(worker, kFromWeight, stage, taps, stage.taps, target, stage.weight_point);
      }
    }
  }

  void run(const Run& run) const {
    if (!frozen && !packs_in_task) pack(run);
    share_out(run, sets.count * blocking.count(), [&](Index task, const Worker& worker) {
      const auto [set, index] = split(task, sets.count, 4.0 * vectors() * vector_weights);
      const Block block = blocking.block(index);
      if (!block.empty()) compute(worker, set, block);
    });
  }

  void compute(const Worker& worker, Index set, const Block& block) const {
    const Staged<float> staged = stage_inputs(worker, block, set);
    const Staged<float> sums{worker.at(staged_outputs), lanes, false, lanes, output_slice};
    for (Index c = 0; c < sets[set].size(); c += lanes) {
      const Index group = sets[set].begin + c;
      if (packs_in_task) pack_vector(worker, group / lanes);
      bool finite = true;
      for (Index r = 0; r < rows_of(block); ++r) {
        for (const Stage& stage : stages) {
          finite &= add_stage(worker, block, stage, weights_of(worker, group / lanes),
                              staged.at(r * block.input.row, c), sums.at(r * block.output.row, c));
        }
      }
      for_each_lane(worker, block, staged.at(0, c), sets[set].size() - c,
                    finite ? suspect_lanes(block, staged.at(0, c)) : ~0u,
                    [&](Index lane, const Measures& measures) {
                      outliers.mend(worker, block, measures, finite, group + lane, {0, 1},
                                    {sums.at(0, c) + lane, lanes});
                    });
    }
    OutputWriter<float>(kernels, conv, worker.buffers, block, worker.at(spare))
        .write(sets[set], sums);
  }

  // The first stage sets the sums. False if a transform's result was not finite.
  bool add_stage(const Worker& worker, const Block& block, const Stage& stage, const float* own,
                 float* row, float* sums) const {
    const bool direct = stage.length == 0, first = &stage == stages.data();
    const auto [inputs, input_step] = enter(worker, block, stage, row);
    float* const spectra = worker.at(output_spectra);
    const Index step = output_point(block, stage), tiles = tiles_of(block, stage);
    tile_kernels.slide_product({own + stage.weights, inputs, direct ? sums : spectra, tiles,
                                stage.pieces, live_tiles(block, stage), direct, stage.points(),
                                stage.weight_point, input_step, step});
    bool finite = true;
    for (Index t = 0; t < tiles && !direct; ++t, sums += stage.outputs * lanes) {
      finite &= transform(worker, kToOutput, stage, first ? sums : worker.at(columns),
                          stage.outputs, spectra + t * lanes, step);
      if (!first) kernels.add_rows(sums, worker.at(columns), 1, 0, stage.outputs * lanes);
    }
    return finite;
  }

  bool frozen, packs_in_task;
  Slot<float> weights, spare;
};

// Its sums lie as a forward pass's weights do, and leave the domain at the end.
struct GroupsWeightGrad : AlongGroups {
  GroupsWeightGrad(const Conv& problem, const Settings& settings, Index length, bool)
      : AlongGroups(problem, settings, length) {
    const double additions =
        ceil_div(blocking.output_cells(), kLongestSum) + rows_of(blocking.block(0));
    sums = SplitSums<float>(
        {sets.count, blocking.count(), sets.width / lanes, vector_weights, additions}, workspace);
    const int workers = workspace.workers();
    cycles = elapsed(block_cycles(true) * sums.imbalance(), workers, workers) +
             elapsed(weight_transform_cycles(), vectors(), workers);
  }

  void run(const Run& run) const {
    sums.run(
        kernels, workspace, run.launch,
        [&](Index set, Index index, float* own, int number) {
          const Block block = blocking.block(index);
          if (block.empty()) return;
          as_worker(run, number, [&](const Worker& worker) { add(worker, set, block, own); });
        },
        [&](Index set, Index piece, float* own, int number) {
          const Index vector = sets[set].begin / lanes + piece;
          if (vector * lanes >= sets[set].end) return;
          as_worker(run, number, [&](const Worker& worker) { leave(worker, vector, own); });
        });
  }

  void leave(const Worker& worker, Index vector, float* own) const {
    for (const Stage& stage : stages) {
      for (Index piece = 0; piece < stage.pieces; ++piece) {
        float* const points = own + stage.weights + piece * lanes;
        float* const taps = stage.length ? worker.at(columns) : points;
        if (stage.length &&
            !transform(worker, kToWeight, stage, taps, stage.taps, points, stage.weight_point)) {
          worker.run.add_doubt(HUGE_VAL);
        }
        with_taps(vector, stage, piece, [&](Index offset, Index first, const Patch& patch) {
          kernels.store[static_cast<int>(conv.dtype)](
              static_cast<char*>(worker.buffers[kWeight]) + offset, taps + first, patch);
        });
      }
    }
  }

  void add(const Worker& worker, Index set, const Block& block, float* own) const {
    const Staged<float> staged = stage_inputs(worker, block, set);
    const Staged<float> grads{worker.at(staged_outputs), lanes, false, lanes, output_slice};
    Region::output(conv, conv.output, block, Zeros::all)
        .load(kernels, worker.buffers[kOutput], sets[set], grads);
    for (Index c = 0; c < sets[set].size(); c += lanes, own += vector_weights) {
      for_each_lane(worker, block, staged.at(0, c), sets[set].size() - c,
                    suspect_lanes(block, staged.at(0, c)),
                    [&](Index lane, const Measures& measures) {
                      outliers.weigh(worker, block, measures, sets[set].begin + c + lane);
                    });
      for (Index r = 0; r < rows_of(block); ++r) {
        for (const Stage& stage : stages) {
          add_stage(worker, block, stage, staged.at(r * block.input.row, c),
                    grads.at(r * block.output.row, c), own + stage.weights);
        }
      }
    }
  }

  void add_stage(const Worker& worker, const Block& block, const Stage& stage, float* row,
                 float* grads, float* own) const {
    const auto [inputs, input_step] = enter(worker, block, stage, row);
    float* const spectra = stage.length ? worker.at(output_spectra) : grads;
    const Index step = output_point(block, stage), tiles = tiles_of(block, stage);
    for (Index t = 0; t < tiles && stage.length; ++t) {
      transform(worker, kFromOutput, stage, grads + t * stage.outputs * lanes, stage.outputs,
                spectra + t * lanes, step);
    }
    for (Index t = 0; t < tiles; t += kLongestSum) {
      tile_kernels.slide_product({spectra + t * lanes, inputs + t * lanes, own, stage.pieces,
                                  std::min(kLongestSum, tiles - t),
                                  shifted(live_tiles(block, stage), -t), true, stage.points(), step,
                                  input_step, stage.weight_point});
    }
  }

  SplitSums<float> sums;
};

}  // namespace

Candidate plan_along_groups(const Conv& conv, const Settings& settings, Index length, bool frozen) {
  return conv.pass == Pass::forward
             ? make_candidate<GroupsForward>(conv, settings, length, frozen)
             : make_candidate<GroupsWeightGrad>(conv, settings, length, frozen);
}

}  // namespace dilconv::cpu::fft
