// The forward pass with vectors along channels, under each way of sharing it out.
#include "cpu/conv/tiled/domain.h"

namespace dilconv::cpu::tiled {
namespace {

struct Forward : Domain {
  using Domain::Domain;

  // Task `task` of those that transform some chunks of a batch, into the first slabs of `inputs`.
  void transform_block(const Worker& worker, const Batch& tiles, Index group, Range chunks,
                       Index task, float* inputs) const {
    const Index blocks = tiles.blocks.size(), block = task % blocks, chunk = task / blocks;
    anticipate_block(worker, tiles, block, kInput, input_channels(group, chunks.begin + chunk));
    transform_inputs(worker, tiles, tiles.blocks[block], group, chunks.begin + chunk,
                     inputs + chunk * tile.pieces() * slab_size());
  }

  // One slab's product at `count` points, for some rows. The pointers are the first point's.
  void multiply_rows(const Worker& worker, Range rows, Index panel, Index slab, const float* inputs,
                     const float* weights, float* outputs, const Operands& next,
                     Index count = 1) const {
    if (rows.empty()) return;
    multiply(worker,
             {.a = inputs + rows.begin * input_pitch,
              .b = weights,
              .c = outputs + rows.begin * panels.width,
              .rows = rows.size(),
              .vectors = vectors(panel),
              .a_row = input_pitch,
              .a_step = 1,
              .c_row = panels.width,
              .accumulate = slab > 0,
              .repeats = count,
              .a_repeat = input_point,
              .b_repeat = weight_point,
              .c_repeat = output_point},
             words(slab), next);
  }

  // The rows that a point skips feed only outputs past the edge, but those must come out finite.
  void zero_other_rows(const Batch& tiles, Range rows, float* outputs) const {
    if (rows.size() == tiles.rows) return;
    kernels.zero(outputs, 1, 0, rows.begin * panels.width);
    kernels.zero(outputs + rows.end * panels.width, 1, 0, (tiles.rows - rows.end) * panels.width);
  }

  // One panel of a batch, from its transformed inputs to the output.
  template <class SlabWeights>
  void compute_panel(const Worker& worker, const Batch& tiles, Index group, Index panel,
                     const float* inputs, const SlabWeights& slab_weights, float* outputs) const {
    const Index input_floats = far_inputs ? tiles.rows * input_pitch : 0;
    for (Index slab = 0; slab < slabs(); ++slab) {
      const float* weights = slab_weights(slab);
      const Index weight_rows = words(slab);
      for (Index p = 0, count; p < points; p += count) {
        count = points_at_once(tiles, p);
        const Range rows = tiles.rows_at(p);
        for (Index i = p; slab == 0 && i < p + count; ++i) {
          zero_other_rows(tiles, rows, outputs + i * output_point);
        }
        multiply_rows(worker, rows, panel, slab, inputs, weights, outputs + p * output_point,
                      {inputs + input_point, weights + weight_point, input_floats, weight_rows},
                      count);
        inputs += count * input_point, weights += count * weight_point;
      }
    }
    for (const TiledBlock& block : tiles.blocks) {
      write_outputs(worker, tiles, block, group, panel, outputs);
    }
  }

  // Estimates. One batch's products, with each point's rows in `splits` parts.
  double batch_product_cycles(double splits = 1) const {
    const double rows = live_share * tile_count / batches / splits;
    const double depth = (integers ? 0.5 : 1) * conv.in_channels / ins.count;
    return panels.count * slabs() * points * splits *
           product_cycles(kernels, rows, panels.width, depth, 1);
  }
  // One batch through compute_panel() for all panels, given what a byte of each buffer costs. Reads
  // in the products are fetched ahead, and mostly hidden.
  double batch_cycles(double input_byte, double weight_byte, double output_byte) const {
    return batch_product_cycles() + output_cycles() / batches +
           weight_wait * 4 * group_weights_size() * weight_byte +
           panels.count * (input_wait * input_bytes * input_byte +
                           (0.17 * slabs() + 1.3) * output_bytes * output_byte);
  }
  double weighing_cycles(double weight_byte) const {
    return frozen ? 0 : weight_transform_cycles() + 4.0 * group_weights_size() * weight_byte;
  }

  // The share of the time to fetch an operand that a product does not hide.
  double weight_wait = conv.caches.is_level3_slow ? 0.6 : 0.31;
  double input_wait = conv.caches.is_level3_slow ? 0.4 : 0.17;
  bool far_inputs = is_far(conv.caches, 4.0 * slabs() * slab_size());
  // Of an average batch: all its inputs, and one panel of its outputs.
  double input_bytes = filled_bytes(slabs() * slab_size());
  double output_bytes = filled_bytes(outputs_size());
  Slot<float> inputs, weights, outputs;
};

// All weights are transformed first, and each task takes a batch of tiles from input to output.
struct ByTiles : Forward {
  ByTiles(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : Forward(problem, settings, schedule) {
    weights = workspace.shared<float>(frozen ? 0 : conv.groups * group_weights_size());
    inputs = workspace.per_worker<float>(slabs() * slab_size());
    outputs = workspace.per_worker<float>(outputs_size());

    const int workers = workspace.workers();
    const double weight_bytes = 4.0 * group_weights_size(), groups = conv.groups;
    const double near = byte_cycles(input_bytes + output_bytes + weight_bytes / 2);
    const double far = std::max(near, byte_cycles(weight_bytes));
    const double each =
        input_cycles() / batches + 0.77 * input_bytes * near + batch_cycles(near, far, near);
    cycles = elapsed(groups * batches * each, groups * batches, workers);
    if (frozen) return;
    cycles += elapsed(groups * weighing_cycles(far),
                      groups * panels.count * weight_parts({0, slabs()}), workers);
  }

  void run(const Run& run) const {
    if (!frozen) transform_all_weights(run, workspace.at(weights, run.launch));
    const float* const all = frozen ? packed_weights(run) : workspace.at(weights, run.launch);
    share_out(run, conv.groups * batches, [&](Index task, const Worker& worker) {
      const Index group = task / batches;
      const Batch tiles = batch(task % batches);
      if (tiles.rows == 0) return;
      for (const TiledBlock& block : tiles.blocks) {
        anticipate_outputs(worker, block,
                           shifted({0, conv.out_channels}, group * conv.out_channels));
      }
      anticipate_batch(worker, group, task % batches + 1);
      worker.later.spread_over(tiles.rows * tile_work());
      for (Index chunk = 0; chunk < ins.count; ++chunk) {
        for (const TiledBlock& block : tiles.blocks) {
          transform_inputs(worker, tiles, block, group, chunk,
                           worker.at(inputs) + chunk * tile.pieces() * slab_size());
        }
      }
      if (integers) pair_inputs(tiles, worker.at(inputs));
      for (Index panel = 0; panel < panels.count; ++panel) {
        const auto slab_weights = [&](Index slab) {
          return all + ((group * panels.count + panel) * slabs() + slab) * weights_size();
        };
        compute_panel(worker, tiles, group, panel, worker.at(inputs), slab_weights,
                      worker.at(outputs));
      }
    });
  }
};

// A large batch is transformed first, and each task takes a panel, whose weights it transforms a
// slab at a time. So large weights never cross memory in their transformed size.
struct ByChannels : Forward {
  ByChannels(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : Forward(problem, settings, schedule) {
    weights = workspace.per_worker<float>(frozen ? 0 : weights_size());
    inputs = workspace.shared<float>(slabs() * slab_size());
    outputs = workspace.per_worker<float>(outputs_size());

    const int workers = workspace.workers();
    const double near = byte_cycles(input_bytes + output_bytes + 2.0 * weights_size());
    const double weight_byte = frozen ? byte_cycles(4.0 * group_weights_size()) : near;
    const double entering = input_cycles() / batches + 0.77 * input_bytes * near;
    const double multiplying = weighing_cycles(near) + batch_cycles(near, weight_byte, near);
    cycles = conv.groups * batches *
             (elapsed(entering, blocks_per_batch * ins.count, workers) +
              elapsed(multiplying, panels.count, workers));
  }

  void run(const Run& run) const {
    for (Index round = 0; round < conv.groups * batches; ++round) {
      const Index group = round / batches;
      const Batch tiles = batch(round % batches);
      if (tiles.rows == 0) continue;
      share_out(run, ins.count * tiles.blocks.size(), [&](Index task, const Worker& worker) {
        transform_block(worker, tiles, group, {0, ins.count}, task, worker.at(inputs));
      });
      share_out(run, panels.count, [&](Index panel, const Worker& worker) {
        const auto slab_weights = [&](Index slab) -> const float* {
          const Index number = (group * panels.count + panel) * slabs() + slab;
          if (frozen) return packed_weights(run) + number * weights_size();
          transform_weights(worker, whole(group, panel, slab), worker.at(weights));
          return worker.at(weights);
        };
        for (const TiledBlock& block : tiles.blocks) {
          anticipate_outputs(worker, block, output_channels(group, panel));
        }
        worker.later.spread_over(live_share * tiles.rows * points * tile.pieces() *
                                 conv.in_channels * vectors(panel));
        compute_panel(worker, tiles, group, panel, worker.at(inputs), slab_weights,
                      worker.at(outputs));
      });
    }
  }
};

// Everything in the domain is shared, so nothing is done twice however many workers there are. A
// stage transforms some input channels of a batch and of the weights, and then each task multiplies
// at one point for one panel. With a single stage, the weights serve all batches.
struct ByPoints : Forward {
  ByPoints(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : Forward(problem, settings, schedule),
        stages(ins.count, std::min(schedule.stage_chunks, ins.count), 1),
        stage_slabs(stages.width * tile.pieces()) {
    const int workers = workspace.workers();
    const Index stage_weights = panels.count * stage_slabs * weights_size();
    weights = workspace.shared<float>(frozen ? 0 : stage_weights);
    inputs = workspace.shared<float>(stage_slabs * slab_size());
    outputs = workspace.shared<float>(panels.count * outputs_size());
    splits = std::clamp<Index>(ceil_div(3 * workers, points * panels.count), 1,
                               ceil_div(capacity, 4 * kProductRows));

    const double all_outputs = panels.count * output_bytes;
    const double byte =
        shared_byte_cycles((input_bytes / stages.count + all_outputs + 4.0 * stage_weights) / 2);
    const double weight_byte =
        frozen ? std::max(byte, byte_cycles(4.0 * group_weights_size())) : byte;
    const double weighings = stages.count > 1 ? batches : 1;
    const double entering =
        (input_cycles() + weighings * weighing_cycles(byte)) / batches + 0.77 * input_bytes * byte;
    const double multiplying = batch_product_cycles(splits) +
                               weight_wait * 4 * group_weights_size() * weight_byte +
                               0.31 * (input_bytes + stages.count * all_outputs) * byte;
    const double leaving = output_cycles() / batches + all_outputs * byte;
    const double entries = blocks_per_batch * stages.width +
                           (frozen ? 0 : panels.count * weight_parts({0, stage_slabs}));
    // Each operand is read by one core alone, and in order, which a slow level 3 rewards.
    cycles = (conv.caches.is_level3_slow ? 0.85 : 1) * conv.groups * batches *
             (stages.count *
                  (elapsed(entering / stages.count, entries, workers) +
                   elapsed(multiplying / stages.count, points * panels.count * splits, workers)) +
              elapsed(leaving, blocks_per_batch * panels.count, workers));
  }

  void run(const Run& run) const {
    for (Index group = 0; group < conv.groups; ++group) {
      bool has_weights = frozen;
      for (Index number = 0; number < batches; ++number) {
        const Batch tiles = batch(number);
        if (tiles.rows == 0) continue;
        for (Index stage = 0; stage < stages.count; ++stage) {
          enter(run, tiles, group, stages[stage], !has_weights);
          multiply_stage(run, tiles, group, slabs_of(stages[stage]));
        }
        has_weights |= stages.count == 1;
        leave(run, tiles, group);
      }
    }
  }

  Range slabs_of(Range chunks) const {
    return {chunks.begin * tile.pieces(), chunks.end * tile.pieces()};
  }

  void enter(const Run& run, const Batch& tiles, Index group, Range chunks,
             bool with_weights) const {
    const Range some = slabs_of(chunks);
    const Index parts = weight_parts(some), blocks = chunks.size() * tiles.blocks.size();
    share_out(run, blocks + (with_weights ? panels.count * parts : 0),
              [&](Index task, const Worker& worker) {
                if (task < blocks) {
                  return transform_block(worker, tiles, group, chunks, task, worker.at(inputs));
                }
                const Index panel = (task - blocks) / parts;
                const WeightPart part = weight_part(group, panel, some, (task - blocks) % parts);
                const Index place = panel * stage_slabs + part.slab - some.begin;
                transform_weights(worker, part, worker.at(weights) + place * weights_size());
              });
  }

  void multiply_stage(const Run& run, const Batch& tiles, Index group, Range some) const {
    const float* const first_weights =
        frozen ? packed_weights(run) + group * group_weights_size() + some.begin * weights_size()
               : workspace.at(weights, run.launch);
    const Index panel_weights = (frozen ? slabs() : stage_slabs) * weights_size();
    // The tasks of a point are neighbours, and read the same inputs.
    const Index tasks = points * splits * panels.count;
    const auto rows_of = [&](Index task) {
      const Range all = tiles.rows_at(task / panels.count / splits);
      const Index width = round_up(ceil_div(all.size(), splits), kProductRows);
      return shifted(Chunks::part(task / panels.count % splits, width, all.size()), all.begin);
    };
    const auto operands = [&](Index task, Index slab) {
      const Index point = task / panels.count / splits, panel = task % panels.count;
      return Operands{
          workspace.at(inputs, run.launch) + slab * slab_size() + point * input_point,
          first_weights + panel * panel_weights + slab * weights_size() + point * weight_point, 0,
          slab_channels(some.begin + slab).size()};
    };
    share_out(run, tasks, [&](Index task, const Worker& worker) {
      const Index point = task / panels.count / splits, panel = task % panels.count;
      float* const sums = worker.at(outputs) + panel * outputs_size() + point * output_point;
      if (some.begin == 0 && task / panels.count % splits == 0) {
        zero_other_rows(tiles, tiles.rows_at(point), sums);
      }
      for (Index slab = 0; slab < some.size(); ++slab) {
        const bool last = slab + 1 == some.size();
        const Index following = std::min(task + last, tasks - 1);
        const Operands own = operands(task, slab);
        Operands next = operands(following, last ? 0 : slab + 1);
        if (const Range rows = rows_of(following); following % panels.count == 0 && !rows.empty()) {
          next.a += rows.begin * input_pitch;
          next.a_floats = rows.size() * input_pitch;
        }
        multiply_rows(worker, rows_of(task), panel, some.begin + slab, own.a, own.b, sums, next);
      }
    });
  }

  void leave(const Run& run, const Batch& tiles, Index group) const {
    const Index blocks = tiles.blocks.size();
    share_out(run, panels.count * blocks, [&](Index task, const Worker& worker) {
      const Index panel = task / blocks;
      const TiledBlock& block = tiles.blocks[task % blocks];
      anticipate_outputs(worker, block, output_channels(group, panel));
      worker.later.spread_over(block.rows() * transform_work(panels[panel].size()));
      write_outputs(worker, tiles, block, group, panel,
                    worker.at(outputs) + panel * outputs_size());
    });
  }

  Chunks stages;  // of chunks
  Index stage_slabs;
  Index splits;  // of a point's rows, when points and panels are too few for the workers
};

}  // namespace

Candidate plan_forward(const Conv& conv, const Settings& settings, const Schedule& schedule) {
  switch (schedule.sharing) {
    case Sharing::by_tiles:
      return make_candidate<ByTiles>(conv, settings, schedule);
    case Sharing::by_channels:
      return make_candidate<ByChannels>(conv, settings, schedule);
    default:
      return make_candidate<ByPoints>(conv, settings, schedule);
  }
}

}  // namespace dilconv::cpu::tiled
