// The Winograd forward pass.
//
// Sharing weights, all are transformed first and each task takes a batch of tiles from input to
// output. Sharing tiles, a large batch is transformed first and each task takes a panel, whose
// weights it transforms a slab at a time.
#include <atomic>
#include <span>

#include "cpu/conv/winograd/domain.h"

namespace dilconv::cpu::winograd {
namespace {

class Forward : public Domain {
 public:
  Forward(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : Domain(problem, settings, schedule) {
    const int workers = workspace.workers();
    const Index all_weights = panels.count * slabs() * weights_size();
    const bool shares_weights = sharing == Sharing::by_tiles;
    far_inputs_ = is_far(conv.caches, inputs_size() * sizeof(float));
    splits_ = shares_weights ? 1 : std::min(ceil_div(workers, panels.count), blocks_per_batch);
    weights_ = shares_weights ? workspace.shared<float>(conv.groups * all_weights)
                              : workspace.per_worker<float>(weights_size());
    inputs_ = shares_weights ? workspace.per_worker<float>(inputs_size())
                             : workspace.shared<float>(inputs_size());
    outputs_ = workspace.per_worker<float>(outputs_size());

    const double rows = tile_count / batches(), fill = 4 * rows / capacity;
    const double input_bytes = fill * inputs_size(), output_bytes = fill * outputs_size();
    const double weight_bytes = 4.0 * (shares_weights ? all_weights : weights_size());
    const double near = cycles_per_byte(conv.caches, input_bytes + output_bytes + weight_bytes / 2);
    const double far =
        std::max(near, cycles_per_byte(conv.caches, shares_weights ? weight_bytes : input_bytes));
    const double depth = static_cast<double>(conv.in_channels) / ins.count;
    const double products = panels.count * slabs() * points * splits_ *
                            product_cycles(kernels, rows / splits_, panels.width, depth, 1);
    // Reads in the products are fetched ahead, and mostly hidden.
    const double reads =
        0.17 * panels.count *
            (input_bytes * (shares_weights ? near : far) + slabs() * output_bytes * near) +
        0.31 * 4 * all_weights * (shares_weights ? far : near);
    const double multiplying =
        batches() * (products + reads + 1.3 * panels.count * output_bytes * near) + output_cycles();
    const double entering =
        input_cycles() + 0.77 * batches() * input_bytes * (shares_weights ? near : far);
    const double weighing =
        weight_transform_cycles() + 4.0 * all_weights * (shares_weights ? far : near);
    const double groups = conv.groups, rounds = groups * batches();
    cycles = shares_weights
                 ? elapsed(groups * weighing, groups * panels.count * slabs(), workers) +
                       elapsed(groups * (entering + multiplying), rounds, workers)
                 : rounds * (elapsed(entering / batches(), blocks_per_batch * ins.count, workers) +
                             elapsed(multiplying / batches() + splits_ * weighing,
                                     panels.count * splits_, workers));
  }

  bool run(const Buffers& buffers, const Launch& launch) const {
    std::atomic<bool> finite = true;
    sharing == Sharing::by_tiles ? share_weights(buffers, launch, finite)
                                 : share_tiles(buffers, launch, finite);
    return finite;
  }

 private:
  void share_weights(const Buffers& buffers, const Launch& launch,
                     std::atomic<bool>& finite) const {
    const int workers = workspace.workers();
    float* const weights = workspace.at(weights_, launch);
    for_each_task(launch, workers, conv.groups * panels.count * slabs(),
                  [&](Index part, int index) {
                    Lookahead nothing;
                    transform_weights({buffers, launch, index, nothing},
                                      part / slabs() / panels.count, part / slabs() % panels.count,
                                      part % slabs(), weights + part * weights_size());
                  });
    for_each_task(launch, workers, conv.groups * batches(), [&](Index task, int index) {
      Lookahead later = new_lookahead(launch, index);
      const Worker worker{buffers, launch, index, later};
      const Index group = task / batches();
      const Batch tiles = batch(task % batches());
      if (tiles.rows == 0) return;
      anticipate_outputs(worker, tiles.blocks,
                         shifted({0, conv.out_channels}, group * conv.out_channels));
      anticipate_batch(worker, group, task % batches() + 1);
      later.spread_over(tiles.rows * tile_work());
      for (Index chunk = 0; chunk < ins.count; ++chunk) {
        for (const TiledBlock& block : tiles.blocks)
          transform_inputs(worker, block, group, chunk, at(inputs_, worker));
      }
      for (Index panel = 0; panel < panels.count; ++panel) {
        const Index first = (group * panels.count + panel) * slabs();
        const auto slab_weights = [&](Index slab) {
          return weights + (first + slab) * weights_size();
        };
        if (!compute(worker, tiles.blocks, group, panel, slab_weights)) finite = false;
      }
    });
  }

  void share_tiles(const Buffers& buffers, const Launch& launch, std::atomic<bool>& finite) const {
    const int workers = workspace.workers();
    for (Index round = 0; round < conv.groups * batches(); ++round) {
      const Index group = round / batches();
      const Batch tiles = batch(round % batches());
      const auto blocks = static_cast<Index>(tiles.blocks.size());
      transform_shared(launch, buffers, tiles, group, workspace.at(inputs_, launch), nullptr);
      const Index splits = std::min(splits_, blocks);
      for_each_task(launch, workers, panels.count * splits, [&](Index task, int index) {
        Lookahead later = new_lookahead(launch, index);
        const Worker worker{buffers, launch, index, later};
        const Index panel = task / splits, split = task % splits;
        const auto slab_weights = [&](Index slab) {
          transform_weights(worker, group, panel, slab, at(weights_, worker));
          return at(weights_, worker);
        };
        const TiledBlock* all = tiles.blocks.data();
        const std::span mine(all + blocks * split / splits, all + blocks * (split + 1) / splits);
        anticipate_outputs(worker, mine, shifted(panels[panel], group * conv.out_channels));
        later.spread_over(tiles.rows / splits * points * tile.pieces() * conv.in_channels *
                          vectors(panel));
        if (!compute(worker, mine, group, panel, slab_weights)) finite = false;
      });
    }
  }

  void anticipate_outputs(const Worker& worker, std::span<const TiledBlock> blocks,
                          Range channels) const {
    for (const TiledBlock& tiled : blocks)
      OutputWriter<float>(kernels, conv, worker.buffers, tiled.block, nullptr)
          .anticipate(worker.later, channels);
  }

  // One panel of some neighbouring blocks, from their transformed inputs.
  template <class SlabWeights>
  bool compute(const Worker& worker, std::span<const TiledBlock> blocks, Index group, Index panel,
               const SlabWeights& slab_weights) const {
    const Index first = blocks.front().first_row;
    const Index rows = blocks.back().first_row + blocks.back().tiles.size() - first;
    float* const outputs = at(outputs_, worker);
    for (Index slab = 0; slab < slabs(); ++slab) {
      const float* const weights = slab_weights(slab);
      const float* const inputs = at(inputs_, worker) + slab * points * input_point;
      const Segment segment{0, 0, slab_channels(slab).size()};
      multiply_points(worker,
                      {.a = inputs + first * input_pitch,
                       .b = weights,
                       .c = outputs + first * panels.width,
                       .rows = rows,
                       .vectors = vectors(panel),
                       .a_row = input_pitch,
                       .a_step = 1,
                       .b_step = panels.width,
                       .c_row = panels.width,
                       .segments = &segment,
                       .segment_count = 1,
                       .accumulate = slab > 0},
                      {input_point, weight_point, output_point,
                       far_inputs_ ? rows * input_pitch : 0, segment.depth * panels.width});
    }
    bool finite = true;
    for (const TiledBlock& block : blocks)
      finite &= write_outputs(worker, block, group, panel, outputs);
    return finite;
  }

  bool far_inputs_;
  Index splits_;  // of a shared batch, when there are more workers than panels
  Slot<float> weights_, inputs_, outputs_;
};

}  // namespace

Plan plan_forward(const Conv& conv, const Settings& settings, const Schedule& schedule,
                  const Plan& fallback) {
  return with_fallback(Forward(conv, settings, schedule), fallback);
}

}  // namespace dilconv::cpu::winograd
