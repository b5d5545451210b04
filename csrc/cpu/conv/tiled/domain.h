// The domain of one problem with vectors along channels: its buffers' layouts, and the ways in and
// out. Tiles are taken a batch of blocks at a time, one row each. With weights.h's slabs and
// panels,
//   inputs   [slab][point][row][channel]
//   outputs  [point][row][channel]            for one panel
//   weights  [point][input][output]           for one slab and one panel
// so that each point is one matrix product. What it takes vectors of, the weights or a weight
// gradient's outputs, lies in the narrower Panels of a register tile.
//
// int8 takes only F(2,2) and F(2,3), with its weights doubled for each. Its transforms are then
// small whole numbers, which are multiplied as 16-bit pairs, and its sums stay exact in int32.
#pragma once

#include "cpu/conv/tiled/batch.h"
#include "cpu/conv/tiled/outliers.h"
#include "cpu/conv/tiled/weights.h"

namespace dilconv::cpu::tiled {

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

struct Domain : TiledWeights {
  Domain(const Conv& problem, const Settings& settings, const Schedule& schedule);

  Batch batch(Index number) const { return {blocking, blocks_of(number), tile}; }
  Range blocks_of(Index batch) const {
    return Chunks::part(batch, blocks_per_batch, blocking.count());
  }
  // A slab's depth in a forward product.
  Index words(Index slab) const { return ceil_div(slab_channels(slab).size(), integers ? 2 : 1); }
  Index vectors(Index panel) const { return ceil_div(panels[panel].size(), kernels.lanes); }
  Index slab_size() const { return points * input_point; }
  Index outputs_size() const { return points * output_point; }
  std::string variant() const;

  // Into the domain. `inputs` is the first of the chunk's slabs.
  void transform_inputs(const Worker&, const Batch&, const TiledBlock&, Index group, Index chunk,
                        float* inputs) const;
  void transform_grads(const Worker&, const Batch&, const TiledBlock&, Index group, Index panel,
                       float* outputs) const;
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

  // Out of it, through the epilogue.
  void write_outputs(const Worker&, const Batch&, const TiledBlock&, Index group, Index panel,
                     const float* outputs) const;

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

  // Estimates, for one group: all its tiles through the transforms, staging included.
  double input_cycles() const;
  double output_cycles() const;
  // What an average batch fills of a buffer of this many floats.
  double filled_bytes(Index floats) const { return 4.0 * floats * tile_count / batches / capacity; }
  // byte_cycles() for what one worker writes and others read, which no core's own cache keeps.
  double shared_byte_cycles(double footprint) const;

  Sharing sharing;
  double tile_count, live_share;
  Index batches, blocks_per_batch, capacity;  // capacity: the most rows in a batch
  Index input_pitch;
  Index input_point, output_point;  // from one point to the next
  Panels b_layout;

 private:
  // A block's, as [chunk][cell].
  Magnitude* measures_of(const Worker&, const Batch&, const TiledBlock&) const;

  Index staging_width_, measures_pitch_;
  Outliers outliers_;
  Slot<Lookahead::Entry> operands_;
  Slot<float> staged_, spare_, scratch_;
  Slot<Magnitude> measures_;
};

Candidate plan_forward(const Conv&, const Settings&, const Schedule&);
Candidate plan_weight_grad(const Conv&, const Settings&, const Schedule&);

}  // namespace dilconv::cpu::tiled
