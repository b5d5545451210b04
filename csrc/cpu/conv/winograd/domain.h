// The Winograd domain of one problem: its buffers' layouts, and the ways in and out.
//
// Input channels come in slabs (a chunk of channels times a piece of the kernel) and output
// channels in panels. Tiles are taken a batch of blocks at a time, one row each:
//   inputs   [slab][point][row][channel]
//   outputs  [point][row][channel]            for one panel
//   weights  [point][input][output]           for one slab and one panel
// so that each point is one matrix product. What it takes vectors of, the weights or a weight
// gradient's outputs, lies in the narrower Panels of a register tile.
//
// int8 takes only F(2,2) and F(2,3), with its weights doubled for each. Its transforms are then
// small whole numbers, which are multiplied as 16-bit pairs, and its sums stay exact in int32.
#pragma once

#include "cpu/conv/driver.h"
#include "cpu/conv/product/panels.h"
#include "cpu/conv/staging/staging.h"
#include "cpu/conv/winograd/batch.h"

namespace dilconv::cpu::winograd {

// How workers share a pass out.
enum class Sharing {
  by_tiles,     // each takes some tiles through all channels
  by_channels,  // they transform a batch of tiles together, then each takes some channels of it
  by_points,    // they make all transforms together, and each multiplies at some points
};

// A slab's depth bounds the length of a float sum, and so its rounding.
constexpr Index kSlabDepth = 128;
constexpr Index kPanelWidth = 64;
constexpr Index kLeastProduct = 16384;  // in vector multiply-adds

struct Schedule {
  Tile tile;
  Sharing sharing;
  double rows = 0;                                           // tiles in a batch, roughly
  Index slab_depth = kSlabDepth, panel_width = kPanelWidth;  // at most
  // For a forward pass by points: the most chunks of input channels in the domain at a time.
  Index stage_chunks = Index{1} << 48;
  bool frozen = false;  // the transformed weights are kPackedWeight
};

// What a worker needs to call into a Domain.
struct Worker {
  const Buffers& buffers;
  const Launch& launch;
  int index;
  Lookahead& later;  // tensor memory, paced over the whole task
};

// Some input channels of one slab and panel of the weights, counted from the slab's first.
struct WeightPart {
  Index group, panel, slab;
  Range inputs;
};

struct Domain : Driver<float> {
  Domain(const Conv& problem, const Settings& settings, const Schedule& schedule);

  Batch batch(Index number) const { return {blocking, blocks_of(number), tile}; }
  Range blocks_of(Index batch) const {
    return Chunks::part(batch, blocks_per_batch, blocking.count());
  }
  Index slabs() const { return ins.count * tile.pieces(); }
  Range slab_channels(Index slab) const { return ins[slab / tile.pieces()]; }
  WeightPart whole(Index group, Index panel, Index slab) const {
    return {group, panel, slab, {0, slab_channels(slab).size()}};
  }
  // A slab's depth in a forward product.
  Index words(Index slab) const { return ceil_div(slab_channels(slab).size(), integers ? 2 : 1); }
  Index vectors(Index panel) const { return ceil_div(panels[panel].size(), kernels.lanes); }
  Index slab_size() const { return points * input_point; }
  Index outputs_size() const { return points * output_point; }
  Index weights_size() const { return points * weight_point; }
  Index channel_taps_size() const { return tile.taps() * panels.width; }
  Index slab_taps_size() const { return ins[0].size() * channel_taps_size(); }
  float* at(Slot<float> slot, const Worker& worker) const {
    return workspace.at(slot, worker.launch, worker.index);
  }

  // One round, of body(task, worker).
  template <class Body>
  void share_out(const Buffers& buffers, const Launch& launch, Index tasks,
                 const Body& body) const {
    for_each_task(launch, workspace.workers(), tasks, [&](Index task, int index) {
      Lookahead later = new_lookahead(launch, index);
      body(task, Worker{buffers, launch, index, later});
    });
  }
  // The weights of one panel and some slabs in parts small enough to share out. A part may be
  // empty.
  Index weight_parts(Range some_slabs) const { return some_slabs.size() * slab_parts_.count; }
  WeightPart weight_part(Index group, Index panel, Range some_slabs, Index part) const;

  // Into the domain. `inputs` is the first of the chunk's slabs.
  void transform_inputs(const Worker&, const Batch&, const TiledBlock&, Index group, Index chunk,
                        float* inputs) const;
  void transform_grads(const Worker&, const Batch&, const TiledBlock&, Index group, Index panel,
                       float* outputs) const;
  // When `frozen`, subnormal values become zeros.
  void transform_weights(const Worker&, const WeightPart&, float* weights) const;
  // Lists the block after this one for a task that transforms one block, since a worker's next task
  // is most often the following one. `tensor` is kInput or kOutput.
  void anticipate_block(const Worker&, const Batch&, Index block, ConvBuffer tensor,
                        Range channels) const;
  // Lists what a batch reads. There may be none by that number.
  void anticipate_batch(const Worker&, Index group, Index number) const;
  void anticipate_outputs(const Worker&, const TiledBlock&, Range channels) const;
  Range input_channels(Index group, Index chunk) const {
    return shifted(ins[chunk], group * conv.in_channels);
  }
  Range output_channels(Index group, Index panel) const {
    return shifted(panels[panel], group * conv.out_channels);
  }

  // For int8, between the transforms and the products of a batch.
  void pair_inputs(const Batch&, float* inputs) const;

  // Out of it. Both return whether all results were finite; non-finite outputs are stored as NaN.
  bool write_outputs(const Worker&, const Batch&, const TiledBlock&, Index group, Index panel,
                     const float* outputs) const;
  // `totals`, if any, holds a slab's slab_taps_size() sums, which the result is added to.
  bool write_weight_grad(const Worker&, const WeightPart&, const float* weights, float* totals,
                         bool stores) const;
  void store_weight_grad(const Buffers&, const WeightPart&, float* taps) const;

  // A product `depth` deep, whose `b` lies as `b_layout`. That of a single point fetches the
  // operands of the `next` one meanwhile.
  struct Operands {
    const float *a, *b;
    Index a_floats, b_rows;
  };
  void multiply(const Worker&, Product<float> product, Index depth, const Operands& next) const;

  // How many points from this one on make a single call, where one alone would not repay it.
  Index points_at_once(const Batch& tiles, Index point) const {
    const bool small = tiles.rows * ins[0].size() * vectors(0) < kLeastProduct;
    return small ? tiles.points_alike(point, points - point) : 1;
  }

  // In vector multiply-adds, to pace a Lookahead by: one tile's transform, and all work on one
  // tile.
  Index transform_work(Index channels) const {
    return 4 * tile.passes() * points * ceil_div(channels, kernels.lanes);
  }
  double tile_work() const {
    return tile.pieces() *
               (transform_work(conv.in_channels) + live_share * points * conv.in_channels *
                                                       ceil_div(conv.out_channels, kernels.lanes)) +
           transform_work(conv.out_channels);
  }

  // Estimates, for one group: all its tiles or weights through the transforms, staging included.
  double input_cycles() const;
  double output_cycles() const;
  double weight_transform_cycles() const;
  // What an average batch fills of a buffer of this many floats.
  double filled_bytes(Index floats) const { return 4.0 * floats * tile_count / batches / capacity; }
  double byte_cycles(double footprint) const { return cycles_per_byte(conv.caches, footprint); }
  // The same for what one worker writes and others read, which no core's own cache keeps.
  double shared_byte_cycles(double footprint) const;

  Tile tile;
  Sharing sharing;
  bool frozen;
  bool integers = conv.dtype == DType::int8;
  Index points;
  Chunks ins, panels;
  double tile_count, live_share;
  Index batches, blocks_per_batch, capacity;  // capacity: the most rows in a batch
  Index input_pitch;
  Index input_point, output_point, weight_point;  // from one point to the next
  Panels b_layout;

 private:
  StagedWeights<float> staged_weights(const WeightPart&, float* staged) const;

  void pair_weights(const WeightPart&, float* weights) const;

  Factors factors_;
  Chunks slab_parts_;
  Index staging_width_;
  Slot<Lookahead::Entry> operands_;
  Slot<float> staged_, spare_, scratch_;
};

// A pass under one schedule.
struct Candidate {
  double cycles;
  std::size_t workspace;
  // False when it met a non-finite value. A forward pass has then stored NaN wherever that spread.
  std::function<bool(const Buffers&, const Launch&)> run;
  WeightPacking packing{};
};

Candidate plan_forward(const Conv&, const Settings&, const Schedule&);
Candidate plan_weight_grad(const Conv&, const Settings&, const Schedule&);

// The size of a weight's WeightPacking for this tile.
double packed_bytes(const Conv&, const Tile&, int lanes);

}  // namespace dilconv::cpu::winograd
