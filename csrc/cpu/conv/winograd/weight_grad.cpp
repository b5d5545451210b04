// The Winograd weight gradient: transformed inputs times transformed output gradients, summed
// over tiles in the Winograd domain and transformed back once.
//
// Sharing weights, each task sums its batches into a whole gradient of its own. Sharing tiles, a
// large batch is transformed first and each task takes one slab and panel of the gradient.
#include <atomic>

#include "cpu/conv/split_sums.h"
#include "cpu/conv/winograd/domain.h"

namespace dilconv::cpu::winograd {
namespace {

class WeightGrad : public Domain {
 public:
  WeightGrad(const Conv& problem, const Settings& settings, const Schedule& schedule)
      : Domain(problem, settings, schedule) {
    const int workers = workspace.workers();
    const Index pieces = panels.count * slabs();
    const bool shares_weights = sharing == Sharing::by_tiles;
    const double rows = tile_count / batches(), stages = std::ceil(rows / kSlabDepth);
    if (shares_weights) {
      inputs_ = workspace.per_worker<float>(inputs_size());
      grads_ = workspace.per_worker<float>(outputs_size());
      sums_ =
          SplitSums<float>({conv.groups, batches(), pieces, weights_size(), 4 * stages}, workspace);
    } else {
      inputs_ = workspace.shared<float>(inputs_size());
      grads_ = workspace.shared<float>(panels.count * outputs_size());
      weights_ = workspace.per_worker<float>(weights_size());
      totals_ = workspace.shared<float>(batches() > 1 ? pieces * slab_taps_size() : 0);
    }

    const double fill = 4 * rows / capacity;
    const double input_bytes = fill * inputs_size(), grad_bytes = fill * outputs_size();
    const double weight_bytes = 4.0 * pieces * weights_size();
    const double near =
        cycles_per_byte(conv.caches, shares_weights ? input_bytes + grad_bytes + weight_bytes / 2
                                                    : 4.0 * weights_size());
    const double far =
        cycles_per_byte(conv.caches, shares_weights ? workers * (input_bytes + weight_bytes)
                                                    : input_bytes + panels.count * grad_bytes);
    const double tiles = shares_weights ? near : far;
    const double products =
        pieces * points * stages *
        product_cycles(kernels, static_cast<double>(conv.in_channels) / ins.count, panels.width,
                       rows / stages, 1);
    const double reads = 0.14 * panels.count * (input_bytes + slabs() * grad_bytes) * tiles +
                         0.48 * weight_bytes * (shares_weights ? far : near);
    const double entering = input_cycles() + output_cycles() +
                            1.4 * batches() * (input_bytes + panels.count * grad_bytes) * tiles;
    const double leaving = weight_transform_cycles() + weight_bytes * near;
    const double groups = conv.groups;
    cycles =
        shares_weights
            ? elapsed(groups * (entering + batches() * (products + reads)) * sums_.imbalance(),
                      workers, workers) +
                  elapsed(groups * (leaving + 1.5 * sums_.splits() * weight_bytes * (far + 0.02)),
                          groups * pieces, workers)
            : groups * batches() *
                  (elapsed(entering / batches(), blocks_per_batch * (ins.count + panels.count),
                           workers) +
                   elapsed(products + reads + leaving, pieces, workers));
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
    const auto add = [&](Index group, Index number, float* sums, int index) {
      Lookahead later = new_lookahead(launch, index);
      const Worker worker{buffers, launch, index, later};
      const Batch tiles = batch(number);
      if (tiles.rows == 0) return;
      anticipate_batch(worker, group, number + 1);
      later.spread_over(tiles.rows * tile_work());
      float *const inputs = at(inputs_, worker), *const grads = at(grads_, worker);
      for (Index chunk = 0; chunk < ins.count; ++chunk) {
        for (const TiledBlock& block : tiles.blocks)
          transform_inputs(worker, block, group, chunk, inputs);
      }
      for (Index panel = 0; panel < panels.count; ++panel) {
        for (const TiledBlock& block : tiles.blocks)
          transform_grads(worker, block, group, panel, grads);
        for (Index slab = 0; slab < slabs(); ++slab, sums += weights_size()) {
          multiply(worker, inputs, grads, tiles.rows, panel, slab, sums);
        }
      }
    };
    sums_.run(kernels, workspace, launch, add,
              [&](Index group, Index piece, float* sums, int index) {
                Lookahead nothing;
                if (!write_weight_grad({buffers, launch, index, nothing}, group, piece / slabs(),
                                       piece % slabs(), sums)) {
                  finite = false;
                }
              });
  }

  void share_tiles(const Buffers& buffers, const Launch& launch, std::atomic<bool>& finite) const {
    const int workers = workspace.workers();
    float *const inputs = workspace.at(inputs_, launch), *const grads =
                                                             workspace.at(grads_, launch);
    for (Index round = 0; round < conv.groups * batches(); ++round) {
      const Index group = round / batches(), number = round % batches();
      const Batch tiles = batch(number);
      transform_shared(launch, buffers, tiles, group, inputs, grads);
      for_each_task(launch, workers, panels.count * slabs(), [&](Index task, int index) {
        Lookahead nothing;
        const Worker worker{buffers, launch, index, nothing};
        const Index slab = task / panels.count, panel = task % panels.count;
        float* const sums = at(weights_, worker);
        multiply(worker, inputs, grads + panel * outputs_size(), tiles.rows, panel, slab, sums);
        float* const totals =
            batches() > 1 ? at(totals_, worker) + task * slab_taps_size() : nullptr;
        if (totals && number == 0) kernels.zero(totals, 1, 0, slab_taps_size());
        if (!write_weight_grad(worker, group, panel, slab, sums, totals, number + 1 == batches())) {
          finite = false;
        }
      });
    }
  }

  void multiply(const Worker& worker, const float* inputs, const float* grads, Index rows,
                Index panel, Index slab, float* sums) const {
    const Segment segment{0, 0, rows};
    multiply_points(
        worker,
        {.a = inputs + slab * points * input_point,
         .b = grads,
         .c = sums,
         .rows = slab_channels(slab).size(),
         .vectors = vectors(panel),
         .a_row = 1,
         .a_step = input_pitch,
         .b_step = panels.width,
         .c_row = panels.width,
         .segments = &segment,
         .segment_count = 1,
         .accumulate = sharing == Sharing::by_tiles},
        {input_point, output_point, weight_point, rows * input_pitch, rows * panels.width});
  }

  Slot<float> inputs_, grads_, weights_, totals_;
  SplitSums<float> sums_;
};

}  // namespace

Plan plan_weight_grad(const Conv& conv, const Settings& settings, const Schedule& schedule,
                      const Plan& fallback) {
  return with_fallback(WeightGrad(conv, settings, schedule), fallback);
}

}  // namespace dilconv::cpu::winograd
