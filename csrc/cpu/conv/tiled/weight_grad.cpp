// The weight gradient with vectors along channels: transformed inputs times transformed output
// gradients, summed over tiles in the domain and then transformed back.
//
// The gradient falls into pieces of one slab and one panel. Rounding in the domain is amplified on
// the way out, so a long sum leaves it after every span of batches, and is added up as taps.
#include <numeric>

#include "cpu/conv/split_sums.h"
#include "cpu/conv/tiled/domain.h"

namespace dilconv::cpu::tiled {
namespace {

constexpr double kMostAdditions = 128;  // to one sum in the domain

struct WeightGrad : Domain {
  using Domain::Domain;

  // A piece's product at `count` points, for some of the slab's channels. The pointers are the
  // first point's.
  void multiply_point(const Worker& worker, Range rows, Index panel, Range channels,
                      const Operands& own, float* sums, bool accumulate, const Operands& next,
                      Index count = 1) const {
    if (channels.empty()) return;
    multiply(worker,
             {.a = own.a + rows.begin * input_pitch + channels.begin,
              .b = own.b + rows.begin * b_layout.width,
              .c = sums + channels.begin * panels.width,
              .rows = channels.size(),
              .vectors = vectors(panel),
              .a_row = 1,
              .a_step = input_pitch,
              .c_row = panels.width,
              .accumulate = accumulate,
              .repeats = count,
              .a_repeat = input_point,
              .b_repeat = output_point,
              .c_repeat = weight_point},
             rows.size(), next);
  }

  Operands operands(const Batch& tiles, const float* slab_inputs, const float* panel_grads,
                    Index point) const {
    return {slab_inputs + point * input_point, panel_grads + point * output_point,
            tiles.rows * input_pitch, tiles.rows};
  }

  void multiply_piece(const Worker& worker, const Batch& tiles, Index panel, Index slab,
                      const float* panel_grads, float* sums, bool accumulate) const {
    const float* const slab_inputs = worker.at(inputs) + slab * slab_size();
    const Range channels{0, slab_channels(slab).size()};
    for (Index p = 0, count; p < points; p += count) {
      count = points_at_once(tiles, p);
      multiply_point(worker, tiles.rows_at(p), panel, channels,
                     operands(tiles, slab_inputs, panel_grads, p), sums + p * weight_point,
                     accumulate, operands(tiles, slab_inputs, panel_grads, p + 1), count);
    }
  }

  // A whole batch on all workers, into shared `inputs` and `grads`.
  void transform_together(const Run& run, const Batch& tiles, Index group) const {
    const Index blocks = tiles.blocks.size();
    share_out(run, (ins.count + panels.count) * blocks, [&](Index task, const Worker& worker) {
      const Index block = task % blocks, chunk = task / blocks, panel = chunk - ins.count;
      if (panel < 0) {
        anticipate_block(worker, tiles, block, kInput, input_channels(group, chunk));
        transform_inputs(worker, tiles, tiles.blocks[block], group, chunk,
                         worker.at(inputs) + chunk * tile.pieces() * slab_size());
      } else {
        anticipate_block(worker, tiles, block, kOutput, output_channels(group, panel));
        transform_grads(worker, tiles, tiles.blocks[block], group, panel,
                        worker.at(grads) + panel * outputs_size());
      }
    });
  }

  // For the schedules in which a piece has one owner: the end of one of the `spans`.
  void leave(const Worker& worker, const WeightPart& part, const float* sums, Index span) const {
    if (part.inputs.empty()) return;
    float* const piece_totals =
        spans > 1 ? worker.at(totals) + (part.panel * slabs() + part.slab) * slab_taps_size()
                  : nullptr;
    if (piece_totals && span == 0) {
      kernels.zero(piece_totals + part.inputs.begin * channel_taps_size(), 1, 0,
                   part.inputs.size() * channel_taps_size());
    }
    write_weight_grad(worker, part, sums, piece_totals, span + 1 == spans);
  }

  void share_operands() {
    inputs = workspace.shared<float>(slabs() * slab_size());
    grads = workspace.shared<float>(panels.count * outputs_size());
    totals = workspace.shared<float>(spans > 1 ? pieces * slab_taps_size() : 0);
  }
  Range batches_of(Index span) const {
    return {batches * span / spans, batches * (span + 1) / spans};
  }

  // Estimates, for one batch: its products with each slab's channels in `splits` parts, and its
  // transforms.
  double batch_product_cycles(double splits = 1) const {
    return pieces * points * stages * splits *
           product_cycles(kernels, conv.in_channels / splits / ins.count, panels.width,
                          live_share * tile_count / batches / stages, 1);
  }
  double entering_cycles(double byte) const {
    return (input_cycles() + output_cycles()) / batches +
           1.4 * (input_bytes + panels.count * grad_bytes) * byte;
  }
  double reading_cycles(double tile_byte, double sum_byte) const {
    return 0.14 * panels.count * (input_bytes + slabs() * grad_bytes) * tile_byte +
           0.48 * sum_bytes * sum_byte;
  }

  Index pieces = panels.count * slabs();
  // The calls that a batch's sum is cut into.
  double stages = std::ceil(tile_count / batches / kSlabDepth);
  Index spans = std::min<double>(batches, std::ceil(batches* stages / kMostAdditions));
  // Of an average batch: all its inputs, and one panel of its gradients.
  double input_bytes = filled_bytes(slabs() * slab_size());
  double grad_bytes = filled_bytes(outputs_size());
  double sum_bytes = 4.0 * pieces * weights_size();
  Slot<float> inputs, grads, sums, totals;
};

// Each task sums a span of batches into a whole gradient of its own.
struct ByTiles : WeightGrad {
  ByTiles(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : WeightGrad(problem, settings, schedule) {
    const int workers = workspace.workers();
    inputs = workspace.per_worker<float>(slabs() * slab_size());
    grads = workspace.per_worker<float>(outputs_size());
    sums = workspace.per_worker<float>(pieces * weights_size());
    spans = std::min(batches, round_up(spans, workers / std::gcd<Index>(workers, conv.groups)));
    taps = SplitSums<float>({conv.groups, spans, pieces, slab_taps_size(), 1}, workspace);

    const double near = byte_cycles(input_bytes + grad_bytes + sum_bytes / 2);
    // The last cache has a share for each core.
    const double far = byte_cycles(std::min(workers, 2) * (input_bytes + sum_bytes));
    const double taps_bytes = 4.0 * pieces * slab_taps_size(), groups = conv.groups;
    const double longest =
        ceil_div(batches, spans) *
        (entering_cycles(near) + batch_product_cycles() + reading_cycles(near, far));
    const double leaving = weight_transform_cycles() + (sum_bytes + taps_bytes) * (far + 0.02);
    const double adding =
        taps.splits() * taps_bytes * (shared_byte_cycles(taps.splits() * taps_bytes) + 0.02);
    cycles = elapsed(groups * spans * (longest + leaving) * taps.imbalance(), workers, workers) +
             elapsed(groups * adding, workers, workers);
  }

  void run(const Run& run) const {
    const auto add_span = [&](Index group, Index span, float* span_totals, int index) {
      Lookahead later = new_lookahead(run.launch, index);
      const Worker worker{run, workspace, index, later};
      const Range numbers = batches_of(span);
      for (Index number = numbers.begin; number < numbers.end; ++number) {
        add_batch(worker, group, number, number > numbers.begin);
      }
      for (Index piece = 0; piece < pieces; ++piece) {
        write_weight_grad(worker, whole(group, piece / slabs(), piece % slabs()),
                          worker.at(sums) + piece * weights_size(),
                          span_totals + piece * slab_taps_size(), false);
      }
    };
    taps.run(kernels, workspace, run.launch, add_span,
             [&](Index group, Index piece, float* all, int) {
               store_weight_grad(run.buffers, whole(group, piece / slabs(), piece % slabs()), all);
             });
  }

  void add_batch(const Worker& worker, Index group, Index number, bool accumulate) const {
    const Batch tiles = batch(number);
    worker.later.clear();
    anticipate_batch(worker, group, number + 1);
    worker.later.spread_over(tiles.rows * tile_work());
    for (Index chunk = 0; chunk < ins.count; ++chunk) {
      for (const TiledBlock& block : tiles.blocks) {
        transform_inputs(worker, tiles, block, group, chunk,
                         worker.at(inputs) + chunk * tile.pieces() * slab_size());
      }
    }
    float* piece_sums = worker.at(sums);
    for (Index panel = 0; panel < panels.count; ++panel) {
      for (const TiledBlock& block : tiles.blocks) {
        transform_grads(worker, tiles, block, group, panel, worker.at(grads));
      }
      for (Index slab = 0; slab < slabs(); ++slab, piece_sums += weights_size()) {
        multiply_piece(worker, tiles, panel, slab, worker.at(grads), piece_sums, accumulate);
      }
    }
  }

  SplitSums<float> taps;
};

// A large batch is transformed first, and each task takes one piece in and out of the domain. So a
// large gradient never crosses memory in its transformed size.
struct ByChannels : WeightGrad {
  ByChannels(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : WeightGrad(problem, settings, schedule) {
    spans = batches;
    share_operands();
    sums = workspace.per_worker<float>(weights_size());

    const int workers = workspace.workers();
    const double near = byte_cycles(4.0 * weights_size());
    const double far = shared_byte_cycles(input_bytes + panels.count * grad_bytes);
    const double multiplying = batch_product_cycles() + reading_cycles(far, near) +
                               weight_transform_cycles() + sum_bytes * near;
    cycles =
        conv.groups * batches *
        (elapsed(entering_cycles(far), blocks_per_batch * (ins.count + panels.count), workers) +
         elapsed(multiplying, pieces, workers));
  }

  void run(const Run& run) const {
    for (Index round = 0; round < conv.groups * batches; ++round) {
      const Index group = round / batches, number = round % batches;
      const Batch tiles = batch(number);
      transform_together(run, tiles, group);
      share_out(run, pieces, [&](Index piece, const Worker& worker) {
        // A kernel's pieces share the weight's cache lines, so one worker should take them all.
        const Index set = piece / tile.pieces(), panel = set % panels.count;
        const Index slab = set / panels.count * tile.pieces() + piece % tile.pieces();
        multiply_piece(worker, tiles, panel, slab, worker.at(grads) + panel * outputs_size(),
                       worker.at(sums), false);
        leave(worker, whole(group, panel, slab), worker.at(sums), number);
      });
    }
  }
};

// There is one gradient in the domain. A batch is transformed first, and each task adds to one
// point of one piece, so no sum is held twice however many workers there are.
struct ByPoints : WeightGrad {
  ByPoints(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : WeightGrad(problem, settings, schedule) {
    const int workers = workspace.workers();
    share_operands();
    sums = workspace.shared<float>(pieces * weights_size());
    const Index depth = ins[0].size();
    splits =
        Chunks(depth, ceil_div(depth, ceil_div(3 * workers, points * pieces)), 2 * kProductRows);

    const double tile_bytes = input_bytes + panels.count * grad_bytes;
    const double byte = shared_byte_cycles((tile_bytes + sum_bytes) / 2);
    const double multiplying = batch_product_cycles(splits.count) +
                               (0.6 * splits.count * tile_bytes + 0.48 * sum_bytes) * byte;
    const double leaving = weight_transform_cycles() + sum_bytes * byte;
    cycles = conv.groups *
             (batches * (elapsed(entering_cycles(byte),
                                 blocks_per_batch * (ins.count + panels.count), workers) +
                         elapsed(multiplying, points * pieces * splits.count, workers)) +
              spans * elapsed(leaving, panels.count * weight_parts({0, slabs()}), workers));
  }

  void run(const Run& run) const {
    const Index parts = weight_parts({0, slabs()});
    for (Index round = 0; round < conv.groups * spans; ++round) {
      const Index group = round / spans, span = round % spans;
      const Range numbers = batches_of(span);
      for (Index number = numbers.begin; number < numbers.end; ++number) {
        const Batch tiles = batch(number);
        transform_together(run, tiles, group);
        add_batch(run, tiles, number > numbers.begin);
      }
      share_out(run, panels.count * parts, [&](Index task, const Worker& worker) {
        const WeightPart part = weight_part(group, task / parts, {0, slabs()}, task % parts);
        const Index piece = part.panel * slabs() + part.slab;
        leave(worker, part, worker.at(sums) + piece * weights_size(), span);
      });
    }
  }

  // The tasks of a point are neighbours, and read the same operands.
  void add_batch(const Run& run, const Batch& tiles, bool accumulate) const {
    const auto operands_of = [&](Index task) {
      const Index product = task / splits.count, piece = product % pieces;
      return operands(tiles, workspace.at(inputs, run.launch) + piece % slabs() * slab_size(),
                      workspace.at(grads, run.launch) + piece / slabs() * outputs_size(),
                      product / pieces);
    };
    share_out(run, points * pieces * splits.count, [&](Index task, const Worker& worker) {
      const Index point = task / splits.count / pieces, piece = task / splits.count % pieces;
      const Range channels =
          Chunks::part(task % splits.count, splits.width, slab_channels(piece % slabs()).size());
      const Operands own = operands_of(task);
      Operands next = operands_of(task + 1);
      if (next.a == own.a) next.a_floats = 0;
      if (next.b == own.b) next.b_rows = 0;
      multiply_point(worker, tiles.rows_at(point), piece / slabs(), channels, own,
                     worker.at(sums) + piece * weights_size() + point * weight_point, accumulate,
                     next);
    });
  }

  Chunks splits;  // of a slab's channels, when points and pieces are too few for the workers
};

}  // namespace

Candidate plan_weight_grad(const Conv& conv, const Settings& settings, const Schedule& schedule) {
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
