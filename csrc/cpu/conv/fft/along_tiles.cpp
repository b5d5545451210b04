// Long kernels along one axis with few channels: reverbs and filter banks. Vectors
// run along the tiles of a signal.
//
// Both tensors are staged as [channel][cell]. For one group, each of stages.h's stages goes through
//   inputs and outputs  [point][channel][row][tile]
//   weights             [point][group][output][input][piece]
#include <utility>

#include "cpu/conv/fft/stages.h"
#include "cpu/conv/live_taps.h"
#include "cpu/conv/matrix/arguments.h"
#include "cpu/conv/split_sums.h"
#include "cpu/conv/staging/output_writer.h"

namespace dilconv::cpu::fft {
namespace {

using namespace tiled;

constexpr int kFloat32 = static_cast<int>(DType::float32);

struct Filter : StagedFilter {
  Filter(const Conv& problem, const Settings& settings, Index length)
      : StagedFilter(problem, settings, length) {
    const int lanes = kernels.lanes;
    const Stage& longest = stages[0];
    const bool planar = is_planar(conv.input) && is_planar(conv.output);
    const Index fewest = std::min(conv.in_channels, conv.out_channels);
    // Several groups fill the vectors of a transpose, and those of the weights' transforms.
    const Index filling = std::max(planar ? 1 : lanes / fewest, lanes / (pairs() * longest.pieces));
    sets = Chunks(conv.groups, std::max<Index>(filling, 1), 1);
    staged_groups = planar ? 1 : sets.width;
    outs = Chunks(conv.out_channels, 16, 1);
    // Two register tiles of tiles if the cache allows, and at least one vector of them.
    const double per_cell =
        staged_groups * (conv.in_channels + outs.width) + 3.0 * (conv.in_channels + outs.width);
    const double tiles = std::clamp<double>(
        std::min(cache_room(1, per_cell), share_of_outputs(sets.count)) / longest.outputs, lanes,
        std::max<Index>(2 * kernels.product_vectors * lanes, 8192 / longest.outputs));
    BlockLimits limits{.inputs = 3 * tiles * longest.outputs + conv.axes[2].taps,
                       .outputs = tiles * longest.outputs,
                       .row_alignment = lanes,
                       .run_overhead = 256,
                       .most_residues = 1};
    limits.tile[2] = longest.outputs;
    blocking = Blocking(conv, limits);

    const Block first = blocking.block(0);
    Index all_inputs = 0, most_outputs = 0;
    for (Stage& stage : stages) {
      stage.weights = set_weights;
      stage.weight_point = round_up(sets.width * pairs() * stage.pieces, lanes);
      set_weights += stage.points() * stage.weight_point;
      if (stage.length == 0) continue;
      const Index line = line_of(first, stage);
      stage.spectra = all_inputs;
      all_inputs += stage.points() * spread_pitch<float>(conv.in_channels * line) + lanes;
      most_outputs =
          std::max(most_outputs, stage.points() * spread_pitch<float>(outs.width * line));
    }
    input_pitch = spread_pitch<float>(blocking.input_cells() + lanes);
    output_pitch = spread_pitch<float>(blocking.output_cells() + lanes);
    staged_inputs = workspace.per_worker<float>(staged_groups * conv.in_channels * input_pitch);
    staged_outputs = workspace.per_worker<float>((staged_outs() + 1) * output_pitch);
    input_spectra = workspace.per_worker<float>(all_inputs);
    output_spectra = workspace.per_worker<float>(most_outputs);
    outliers = Outliers(*this, kernel, reach, Vectors::along_rows);
  }

  std::string variant() const { return stage_names() + " along tiles"; }
  Index pairs() const { return conv.in_channels * conv.out_channels; }
  // Staged groups go through with all their outputs, or else one group with some of them.
  Index staged_outs() const { return outs.count == 1 ? staged_groups * outs.width : outs.width; }
  // The lanes that a row takes in the domain, and that all rows take.
  static Index row_of(const Block& block, const Stage& stage) {
    return tiles_of(block, stage) + stage.pieces - 1;
  }
  Index line_of(const Block& block, const Stage& stage) const {
    return round_up(rows_of(block) * row_of(block, stage), kernels.lanes);
  }

  // Calls move(first cell in a plane, first lane, count) for the tiles in the vector that starts at
  // `lane`, of which a row has `tiles`.
  template <class Move>
  void for_each_run(const Block& block, const Stage& stage, const Box& box, Index tiles, Index lane,
                    const Move& move) const {
    const Index row = row_of(block, stage), end = lane + kernels.lanes;
    for (Index r = lane / row; r < rows_of(block) && r * row < end; ++r) {
      const Range some{std::max(lane, r * row), std::min(end, r * row + tiles)};
      if (some.empty()) continue;
      move(r * box.row + (some.begin - r * row) * stage.outputs, some.begin - lane, some.size());
    }
  }

  // A staged plane's tiles into the domain. Lanes without a tile hold zeros.
  void enter(const Worker& worker, Transform kind, const Block& block, const Stage& stage,
             const float* plane, float* points, Index step) const {
    const bool inputs = kind == kFromInput;
    const Index length = inputs ? stage.cells() : stage.outputs;
    const Index tiles = inputs ? row_of(block, stage) : tiles_of(block, stage);
    if (inputs) plane += reach.lead + stage.first_tap;
    for (Index lane = 0; lane < line_of(block, stage); lane += kernels.lanes) {
      bool is_clear = false;
      for_each_run(block, stage, inputs ? block.input : block.output, tiles, lane,
                   [&](Index cell, Index first, Index count) {
                     if (first > 0 && !is_clear)
                       kernels.zero(worker.at(columns), 1, 0, length * kernels.lanes);
                     kernels.load[kFloat32](
                         plane + cell, worker.at(columns) + first,
                         {length, count, 1, stage.outputs, kernels.lanes, first == 0});
                     is_clear = true;
                   });
      if (!is_clear) kernels.zero(worker.at(columns), 1, 0, length * kernels.lanes);
      transform(worker, kind, stage, worker.at(columns), length, points + lane, step);
    }
  }

  // A stage's spectra of one group's inputs.
  float* spectra_of(const Worker& worker, const Stage& stage) const {
    return worker.at(input_spectra) + stage.spectra;
  }
  void enter_inputs(const Worker& worker, const Block& block, const float* planes) const {
    for (const Stage& stage : stages) {
      const Index line = line_of(block, stage), step = spread_pitch<float>(conv.in_channels * line);
      for (Index c = 0; c < conv.in_channels && stage.length != 0; ++c) {
        enter(worker, kFromInput, block, stage, planes + c * input_pitch,
              spectra_of(worker, stage) + c * line, step);
      }
    }
  }

  // Calls visit(groups) with the inputs of each few groups of a set staged.
  template <class Visit>
  void for_each_staging(const Worker& worker, const Block& block, Index set,
                        const Visit& visit) const {
    const Region region = Region::input(conv, block, Zeros::all);
    for (Index g = sets[set].begin; g < sets[set].end; g += staged_groups) {
      const Range groups{g, std::min(g + staged_groups, sets[set].end)};
      region.load_input(kernels, worker.buffers,
                        {groups.begin * conv.in_channels, groups.end * conv.in_channels},
                        Staged<float>{worker.at(staged_inputs), input_pitch, true});
      visit(groups);
    }
  }

  // Calls move(offset in the weight, place in `columns`, patch) for the taps in one vector of a
  // stage's [group][output][input][piece], less those before the kernel's first.
  template <class Move>
  void for_each_tap_run(Index set, const Stage& stage, Index lane, const Move& move) const {
    const Index step = conv.weight.spatial[2];
    const Index end = std::min(lane + kernels.lanes, sets[set].size() * pairs() * stage.pieces);
    for (Index at = lane, count; at < end; at += count) {
      const Index filter = at / stage.pieces, piece = at % stage.pieces;
      const Index tap = stage.first_tap + piece * stage.taps, missing = std::max<Index>(-tap, 0);
      count = missing > 0 ? 1 : std::min(end - at, stage.pieces - piece);
      move((sets[set].begin + filter / pairs()) * conv.weight_group +
               filter % pairs() / conv.in_channels * conv.weight.batch +
               filter % conv.in_channels * conv.weight.channel + (tap + missing) * step,
           missing * kernels.lanes + at - lane,
           Patch{stage.taps - missing, count, step, stage.taps * step, kernels.lanes, false});
    }
  }
  // Calls visit(set, stage, first lane) for the vector of weights that has this number.
  template <class Visit>
  void at_weight_vector(Index number, const Visit& visit) const {
    Index lane = number % set_vectors() * kernels.lanes;
    const Stage* stage = stages.data();
    while (lane >= stage->weight_point) lane -= stage++->weight_point;
    visit(number / set_vectors(), *stage, lane);
  }
  Index set_vectors() const {
    Index lanes = 0;
    for (const Stage& stage : stages) lanes += stage.weight_point;
    return lanes / kernels.lanes;
  }

  // Estimates. One vector of tiles between a staged plane and the domain.
  double transform_cycles(const Stage& stage, double cells) const {
    return 3.4 * cells + StagedFilter::transform_cycles(stage);
  }
  double weight_transform_cycles() const {
    double each = 0;
    for (const Stage& stage : stages) {
      const double runs = std::ceil(1.0 * kernels.lanes / stage.pieces);
      each += stage.weight_point / kernels.lanes *
              (stage.length ? transform_cycles(stage, runs * stage.taps) : 40 * runs);
    }
    return sets.count * (each + 4 * set_weights * byte_cycles(4.0 * sets.count * set_weights));
  }
  // Everything but the weights, given the products(stage, lanes of a row or of all) of one group.
  template <class Products>
  double block_cycles(const Products& products) const {
    const Block first = blocking.block(0);
    double group = outliers.cycles(conv.in_channels) * outs.count;
    for (const Stage& stage : stages) {
      const Index rows = rows_of(first), tiles = tiles_of(first, stage);
      const bool apart = stage.length == 0 || takes_rows_apart(first, stage);
      group += stage.points() *
               (apart ? rows * products(stage, tiles) : products(stage, line_of(first, stage)));
      if (stage.length == 0) continue;
      const double vectors = line_of(first, stage) / kernels.lanes;
      const double runs = std::max(1.0, 1.0 * kernels.lanes / row_of(first, stage));
      const double bytes = 4.0 * stage.points() * vectors * kernels.lanes;
      group += vectors * conv.in_channels * transform_cycles(stage, runs * stage.length) +
               std::min<double>(vectors, rows * (tiles / kernels.lanes + 2)) * conv.out_channels *
                   transform_cycles(stage, runs * stage.outputs) +
               2 * bytes * (conv.in_channels + conv.out_channels) *
                   byte_cycles(bytes * (conv.in_channels + outs.width));
    }
    const double staging = copy_cycles(kernels, conv, conv.input, blocking.input_traffic(),
                                       staged_groups * conv.in_channels, true) +
                           outs.count * copy_cycles(kernels, conv, conv.output,
                                                    blocking.output_traffic(), staged_outs(), true);
    return conv.groups * blocking.count() * group + ceil_div(conv.groups, staged_groups) * staging +
           sets.count * blocking.count() * 2 * kBlockCycles;
  }
  // Whether each row has products of its own, which skip the lanes that only its pieces need.
  bool takes_rows_apart(const Block& block, const Stage& stage) const {
    return round_up(tiles_of(block, stage), kernels.lanes) < row_of(block, stage);
  }

  Index staged_groups, set_weights = 0;
  Chunks sets, outs;  // of groups, and of one group's outputs
  Index input_pitch, output_pitch;
  Slot<float> staged_inputs, staged_outputs, input_spectra, output_spectra;
};

struct FilterForward : Filter {
  FilterForward(const Conv& problem, const Settings& settings, Index length, bool is_frozen)
      : Filter(problem, settings, length), frozen(is_frozen) {
    weights = workspace.shared<float>(frozen ? 0 : sets.count * set_weights);
    spare = workspace.per_worker<float>(staged_outs() * output_pitch);
    const int workers = workspace.workers();
    const double work = block_cycles([&](const Stage& stage, double lanes) {
      const double depth = conv.in_channels * stage.pieces;
      // Most of its loads cross a cache line, which few rows leave no time for.
      const double loads = stage.pieces > 1 ? depth * std::ceil(lanes / kernels.lanes) : 0;
      return outs.count *
             (std::max(product_cycles(kernels, outs.width, lanes, depth, conv.in_channels) - 60,
                       30 + loads));
    });
    cycles = elapsed(work, sets.count * blocking.count(), workers);
    if (!frozen) cycles += elapsed(weight_transform_cycles(), sets.count * set_vectors(), workers);
  }

  std::size_t packed_bytes() const { return frozen ? sets.count * set_weights * sizeof(float) : 0; }
  std::string packed_layout() const {
    return variant() + " " + std::to_string(sets.width) + " " + std::to_string(kernels.lanes);
  }
  float* all_weights(const Run& run) const {
    return frozen ? static_cast<float*>(run.buffers[kPackedWeight])
                  : workspace.at(weights, run.launch);
  }

  void pack(const Run& run) const {
    share_out(run, sets.count * set_vectors(), [&](Index number, const Worker& worker) {
      at_weight_vector(number, [&](Index set, const Stage& stage, Index lane) {
        float* const taps = worker.at(columns);
        kernels.zero(taps, 1, 0, stage.taps * kernels.lanes);
        for_each_tap_run(set, stage, lane, [&](Index offset, Index place, const Patch& patch) {
          kernels.load[static_cast<int>(conv.dtype)](
              static_cast<const char*>(run.buffers[kWeight]) + offset * element_size(conv.dtype),
              taps + place, patch);
        });
        if (frozen) flush_subnormals(taps, stage.taps * kernels.lanes);
        float* const target = all_weights(run) + set * set_weights + stage.weights + lane;
        if (stage.length == 0) std::copy_n(taps, kernels.lanes, target);
        if (stage.length != 0)
          transform(worker, kFromWeight, stage, worker.at(columns), stage.taps, target,
                    stage.weight_point);
      });
    });
  }

  void run(const Run& run) const {
    if (!frozen) pack(run);
    share_out(run, sets.count * blocking.count(), [&](Index task, const Worker& worker) {
      const auto [set, index] = split(task, sets.count);
      const Block block = blocking.block(index);
      if (!block.empty()) compute(worker, set, block);
    });
  }

  void compute(const Worker& worker, Index set, const Block& block) const {
    const OutputWriter<float> writer(kernels, conv, worker.buffers, block, worker.at(spare));
    const Staged<float> all_sums{worker.at(staged_outputs), output_pitch, true};
    for_each_staging(worker, block, set, [&](Range groups) {
      for (Index group = groups.begin; group < groups.end; ++group) {
        const Index g = group - groups.begin;
        const float* const planes = worker.at(staged_inputs) + g * conv.in_channels * input_pitch;
        enter_inputs(worker, block, planes);
        for (Index chunk = 0; chunk < outs.count; ++chunk) {
          const Staged<float> sums =
              all_sums.moved_to(all_sums.at(0, outs.count > 1 ? 0 : g * outs.width));
          const Index filter = ((group - sets[set].begin) * conv.out_channels + outs[chunk].begin) *
                               conv.in_channels;
          bool finite = true;
          for (const Stage& stage : stages) {
            const float* const own =
                all_weights(worker.run) + set * set_weights + stage.weights + filter * stage.pieces;
            finite &= add_stage(worker, block, stage, own, planes, outs[chunk].size(), sums);
          }
          outliers.mend(worker, block, {planes, conv.in_channels, input_pitch}, finite, group,
                        outs[chunk], sums);
          if (outs.count > 1) writer.write(shifted(outs[chunk], group * conv.out_channels), sums);
        }
      }
      if (outs.count > 1) return;
      writer.write({groups.begin * conv.out_channels, groups.end * conv.out_channels}, all_sums);
    });
  }

  // The first stage sets the sums. False if a transform's result was not finite.
  bool add_stage(const Worker& worker, const Block& block, const Stage& stage, const float* own,
                 const float* planes, Index count, const Staged<float>& sums) const {
    const bool direct = stage.length == 0;
    const Index line = line_of(block, stage), row = row_of(block, stage),
                tiles = tiles_of(block, stage);
    const Index output_point = spread_pitch<float>(outs.width * line);
    std::vector<Segment> segments;
    for (Index c = 0; c < conv.in_channels; ++c) {
      segments.push_back({c * stage.pieces, c * (direct ? input_pitch : line), stage.pieces});
    }
    const bool apart = direct || takes_rows_apart(block, stage);
    for (Index r = 0; r < (apart ? rows_of(block) : 1); ++r) {
      multiply_in_stages<float>(
          kernels.plain,
          {.a = own,
           .b = direct ? planes + r * block.input.row + reach.lead + stage.first_tap
                       : spectra_of(worker, stage) + r * row,
           .c = direct ? sums.at(r * block.output.row, 0) : worker.at(output_spectra) + r * row,
           .rows = count,
           .vectors = ceil_div(apart ? tiles : line, kernels.lanes),
           .a_row = conv.in_channels * stage.pieces,
           .a_step = 1,
           .b_step = 1,
           .c_row = direct ? output_pitch : line,
           .accumulate = direct,
           .repeats = stage.points(),
           .a_repeat = stage.weight_point,
           .b_repeat = spread_pitch<float>(conv.in_channels * line),
           .c_repeat = output_point},
          segments, kLongestReduction);
    }
    bool finite = true;
    const bool first = &stage == stages.data();
    float* const addend = worker.at(staged_outputs) + staged_outs() * output_pitch;
    for (Index o = 0; o < count && !direct; ++o) {
      float* const plane = first ? sums.at(0, o) : addend;
      for (Index lane = 0; lane < line; lane += kernels.lanes) {
        bool is_due = true;
        for_each_run(
            block, stage, block.output, tiles, lane, [&](Index cell, Index at, Index some) {
              if (std::exchange(is_due, false)) {
                finite &= transform(worker, kToOutput, stage, worker.at(columns), stage.outputs,
                                    worker.at(output_spectra) + o * line + lane, output_point);
              }
              kernels.store[kFloat32](
                  plane + cell, worker.at(columns) + at,
                  {stage.outputs, some, 1, stage.outputs, kernels.lanes, false});
            });
      }
      if (!first) kernels.add_rows(sums.at(0, o), addend, 1, 0, block.output.cells());
    }
    return finite;
  }

  bool frozen;
  Slot<float> weights, spare;
};

// Its sums lie as a forward pass's weights do, and leave the domain at the end.
struct FilterWeightGrad : Filter {
  FilterWeightGrad(const Conv& problem, const Settings& settings, Index length, bool)
      : Filter(problem, settings, length) {
    sums = SplitSums<float>(
        {sets.count, blocking.count(), 1, set_weights, 1.0 * rows_of(blocking.block(0))},
        workspace);
    const double work = block_cycles([&](const Stage& stage, double lanes) {
      const double tiles = std::ceil(conv.out_channels / 3.0) * std::ceil(stage.pieces / 4.0);
      const double vectors = std::ceil(lanes / kernels.lanes);
      return conv.in_channels * (40 + tiles * (25 + 4 * vectors) +
                                 conv.out_channels * stage.pieces * (6 + 0.5 * vectors));
    });
    const int workers = workspace.workers();
    cycles = elapsed(work * sums.imbalance(), workers, workers) +
             elapsed(weight_transform_cycles(), sets.count, workers);
  }

  void run(const Run& run) const {
    sums.run(
        kernels, workspace, run.launch,
        [&](Index set, Index index, float* own, int number) {
          const Block block = blocking.block(index);
          if (block.empty()) return;
          as_worker(run, number, [&](const Worker& worker) { add(worker, set, block, own); });
        },
        [&](Index set, Index, float* own, int number) {
          as_worker(run, number, [&](const Worker& worker) { leave(worker, set, own); });
        });
  }

  void leave(const Worker& worker, Index set, float* own) const {
    for (Index number = 0; number < set_vectors(); ++number) {
      at_weight_vector(number, [&](Index, const Stage& stage, Index lane) {
        float* const points = own + stage.weights + lane;
        if (stage.length == 0) {
          std::copy_n(points, kernels.lanes, worker.at(columns));
        } else if (!transform(worker, kToWeight, stage, worker.at(columns), stage.taps, points,
                              stage.weight_point)) {
          worker.run.add_doubt(HUGE_VAL);
        }
        for_each_tap_run(set, stage, lane, [&](Index offset, Index place, const Patch& patch) {
          kernels.store[static_cast<int>(conv.dtype)](
              static_cast<char*>(worker.buffers[kWeight]) + offset * element_size(conv.dtype),
              worker.at(columns) + place, patch);
        });
      });
    }
  }

  void add(const Worker& worker, Index set, const Block& block, float* own) const {
    const Region region = Region::output(conv, conv.output, block, Zeros::all);
    const Staged<float> grads{worker.at(staged_outputs), output_pitch, true};
    const auto load = [&](Range channels) {
      region.load(kernels, worker.buffers[kOutput], channels, grads);
    };
    for_each_staging(worker, block, set, [&](Range groups) {
      if (outs.count == 1) load({groups.begin * conv.out_channels, groups.end * conv.out_channels});
      for (Index group = groups.begin; group < groups.end; ++group) {
        const Index g = group - groups.begin;
        const float* const planes = worker.at(staged_inputs) + g * conv.in_channels * input_pitch;
        outliers.weigh(worker, block, {planes, conv.in_channels, input_pitch}, group);
        enter_inputs(worker, block, planes);
        for (Index chunk = 0; chunk < outs.count; ++chunk) {
          if (outs.count > 1) load(shifted(outs[chunk], group * conv.out_channels));
          const Index filter = ((group - sets[set].begin) * conv.out_channels + outs[chunk].begin) *
                               conv.in_channels;
          for (const Stage& stage : stages) {
            add_stage(worker, block, stage, planes,
                      grads.at(0, outs.count > 1 ? 0 : g * outs.width), outs[chunk].size(),
                      own + stage.weights + filter * stage.pieces);
          }
        }
      }
    });
  }

  void add_stage(const Worker& worker, const Block& block, const Stage& stage, const float* planes,
                 const float* grads, Index count, float* own) const {
    const bool direct = stage.length == 0, apart = direct || takes_rows_apart(block, stage);
    const Index line = line_of(block, stage), row = row_of(block, stage);
    const Index input_point = spread_pitch<float>(conv.in_channels * line);
    const Index output_point = spread_pitch<float>(outs.width * line);
    for (Index o = 0; o < count && !direct; ++o) {
      enter(worker, kFromOutput, block, stage, grads + o * output_pitch,
            worker.at(output_spectra) + o * line, output_point);
    }
    const Index rows = apart ? rows_of(block) : 1;
    const Index depth = tiles_of(block, stage) + (apart ? 0 : (rows_of(block) - 1) * row);
    for (Index p = 0; p < stage.points(); ++p) {
      for (Index c = 0; c < conv.in_channels; ++c) {
        for (Index r = 0; r < rows; ++r) {
          kernels.dot_matrices(
              {direct ? grads + r * block.output.row
                      : worker.at(output_spectra) + p * output_point + r * row,
               direct
                   ? planes + c * input_pitch + r * block.input.row + reach.lead + stage.first_tap
                   : spectra_of(worker, stage) + p * input_point + c * line + r * row,
               own + p * stage.weight_point + c * stage.pieces, count, stage.pieces, depth,
               direct ? output_pitch : line, 1, conv.in_channels * stage.pieces, true,
               &worker.later});
        }
      }
    }
  }

  SplitSums<float> sums;
};

}  // namespace

Candidate plan_along_tiles(const Conv& conv, const Settings& settings, Index length, bool frozen) {
  return conv.pass == Pass::forward
             ? make_candidate<FilterForward>(conv, settings, length, frozen)
             : make_candidate<FilterWeightGrad>(conv, settings, length, frozen);
}

}  // namespace dilconv::cpu::fft
