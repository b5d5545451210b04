// The Winograd domain of one problem: its buffers' layouts, and the ways in and out.
//
// Input channels come in slabs (a piece of the kernel times a chunk of channels) and output
// channels in panels. Tiles are taken a batch of blocks at a time, one row each:
//   inputs   [slab][point][row][channel]
//   outputs  [point][row][channel]            for one panel
//   weights  [point][input][output]           for one slab and one panel
// so that each point is one matrix product.
#pragma once

#include "cpu/conv/driver.h"
#include "cpu/conv/staging/output_writer.h"
#include "cpu/conv/winograd/tiles.h"

namespace dilconv::cpu::winograd {

// How workers share a pass out. By tiles, each takes some tiles through all channels. By channels,
// they transform a batch of tiles together, and then each takes some channels of it.
enum class Sharing { by_tiles, by_channels };

struct Schedule {
  Tile tile;
  Sharing sharing;
  double rows;  // tiles in a batch, roughly
};

// A block with its tiles, each as its first input and output cell.
struct TiledBlock {
  Block block;
  std::vector<RowPair> tiles;
  Index first_row;
};

struct Batch {
  std::vector<TiledBlock> blocks;
  Index rows = 0;
};

// What a worker needs to call into a Domain.
struct Worker {
  const Buffers& buffers;
  const Launch& launch;
  int index;
  Lookahead& later;  // tensor memory, paced over the whole task
};

// A slab's depth bounds the length of a float sum, and so its rounding.
constexpr Index kSlabDepth = 128;

struct Domain : Driver<float> {
  Domain(const Conv& problem, const Settings& settings, const Schedule& schedule);

  Batch batch(Index index) const;
  Index batches() const { return ceil_div(blocking.count(), blocks_per_batch); }
  Index slabs() const { return tile.pieces() * ins.count; }
  Range slab_channels(Index slab) const { return ins[slab % ins.count]; }
  Index vectors(Index panel) const { return ceil_div(panels[panel].size(), kernels.lanes); }
  Index inputs_size() const { return slabs() * points * input_point; }
  Index outputs_size() const { return points * output_point; }
  Index weights_size() const { return points * weight_point; }
  float* at(Slot<float> slot, const Worker& worker) const {
    return workspace.at(slot, worker.launch, worker.index);
  }

  // Into the domain. `chunk` indexes `ins`, and fills that chunk's slab of every piece.
  void transform_inputs(const Worker&, const TiledBlock&, Index group, Index chunk,
                        float* inputs) const;
  void transform_grads(const Worker&, const TiledBlock&, Index group, Index panel,
                       float* outputs) const;
  void transform_weights(const Worker&, Index group, Index panel, Index slab, float* weights) const;
  // A whole batch, on all workers: its inputs and, unless `grads` is null, every panel of
  // gradients.
  void transform_shared(const Launch&, const Buffers&, const Batch&, Index group, float* inputs,
                        float* grads) const;
  // Out of it. Both return whether all results were finite; non-finite outputs are stored as NaN.
  bool write_outputs(const Worker&, const TiledBlock&, Index group, Index panel,
                     const float* outputs) const;
  // `totals`, if any, holds slab_taps_size() sums of earlier batches. Only the last batch stores.
  bool write_weight_grad(const Worker&, Index group, Index panel, Index slab, const float* weights,
                         float* totals = nullptr, bool last = true) const;
  Index slab_taps_size() const { return tile.taps() * ins[0].size() * panels.width; }

  // Lists what a batch reads. There may be none by that number.
  void anticipate_batch(const Worker&, Index group, Index number) const;
  // In vector multiply-adds, to pace a Lookahead by: one tile's transform, and all work on one
  // tile.
  Index transform_work(Index channels) const {
    return 4 * tile.passes() * points * ceil_div(channels, kernels.lanes);
  }
  double tile_work() const {
    return tile.pieces() *
               (transform_work(conv.in_channels) +
                points * conv.in_channels * ceil_div(conv.out_channels, kernels.lanes)) +
           transform_work(conv.out_channels);
  }
  // Each point's product of one slab and panel, from `first`'s operands on. Meanwhile it fetches
  // the next point's operands.
  struct Walk {
    Index a_point, b_point, c_point;
    Index a_floats, b_floats;  // to fetch of each point
  };
  void multiply_points(const Worker&, Product<float> first, const Walk&) const;

  // Estimates, for one group: all its tiles or weights through the transforms, staging included.
  double input_cycles() const;
  double output_cycles() const;
  double weight_transform_cycles() const;

  Tile tile;
  Sharing sharing;
  Index points;
  Chunks ins, panels;
  double tile_count;
  Index blocks_per_batch, capacity;  // capacity: the most rows in a batch
  Index input_pitch;
  Index input_point, output_point, weight_point;  // from one point to the next

 private:
  StagedWeights<float> slab_weights(Index group, Index panel, Index slab, Range some,
                                    float* staged) const;

  Index leading_zeros_[kAxes];  // taps added in front of the kernel
  Index staging_width_;
  Slot<Lookahead::Entry> operands_;
  Slot<float> staged_, spare_, scratch_;
};

// The plan of a forward pass or a weight gradient. When it meets a non-finite value it runs
// `fallback` afterwards, in the same workspace.
Plan plan_forward(const Conv&, const Settings&, const Schedule&, const Plan& fallback);
Plan plan_weight_grad(const Conv&, const Settings&, const Schedule&, const Plan& fallback);

template <class Pass>
Plan with_fallback(Pass pass, const Plan& fallback) {
  const auto shared = std::make_shared<const Pass>(std::move(pass));
  return {"winograd",
          "",
          "",
          shared->cycles / kCyclesPerSecond,
          std::max(shared->workspace.bytes(), fallback.workspace),
          [shared, recompute = fallback.run](const Buffers& buffers, const Launch& launch) {
            if (!shared->run(buffers, launch)) recompute(buffers, launch);
          }};
}

}  // namespace dilconv::cpu::winograd
