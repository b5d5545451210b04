// Takes a weight into the domain of a tile, and a weight gradient out of it.
//
// Input channels come in slabs (a chunk of channels times a piece of the kernel) and output
// channels in panels. One slab and one panel are [point][input][output], with vectors along
// outputs.
#pragma once

#include "cpu/conv/product/panels.h"
#include "cpu/conv/staging/staging.h"
#include "cpu/conv/tiled/tiled_driver.h"
#include "cpu/conv/tiled/tiles.h"

namespace dilconv::cpu::tiled {

// Some input channels of one slab and panel of the weights, counted from the slab's first.
struct WeightPart {
  Index group, panel, slab;
  Range inputs;
};

struct TiledWeights : TiledDriver {
  // `weight_view` is the problem, or the same weight seen with other groups. With `frozen`, the
  // transformed weights are kPackedWeight.
  TiledWeights(const Conv& problem, const Conv& weight_view, const Settings&, const Tile&,
               Index slab_depth, Index panel_width, bool frozen);

  Index slabs() const { return ins.count * tile.pieces(); }
  Range slab_channels(Index slab) const { return ins[slab / tile.pieces()]; }
  WeightPart whole(Index group, Index panel, Index slab) const {
    return {group, panel, slab, {0, slab_channels(slab).size()}};
  }
  Index weights_size() const { return points * weight_point; }
  Index group_weights_size() const { return panels.count * slabs() * weights_size(); }
  Index all_weights_size() const { return view_.groups * group_weights_size(); }
  Index channel_taps_size() const { return tile.taps() * panels.width; }
  Index slab_taps_size() const { return ins[0].size() * channel_taps_size(); }

  // The weights of one panel and some slabs in parts small enough to share out. A part may be
  // empty.
  Index weight_parts(Range some_slabs) const { return some_slabs.size() * slab_parts.count; }
  WeightPart weight_part(Index group, Index panel, Range some_slabs, Index part) const;

  // When `frozen`, subnormal values become zeros.
  void transform_weights(const Worker&, const WeightPart&, float* weights) const;
  // As [group][panel][slab], on all workers.
  void transform_all_weights(const Run&, float* weights) const;

  std::size_t packed_bytes() const { return frozen ? all_weights_size() * sizeof(float) : 0; }
  std::string packed_layout() const;
  void pack(const Run& run) const { transform_all_weights(run, packed_weights(run)); }
  static float* packed_weights(const Run& run) {
    return static_cast<float*>(run.buffers[kPackedWeight]);
  }

  // `totals`, if any, holds a slab's slab_taps_size() sums, which the result is added to.
  void write_weight_grad(const Worker&, const WeightPart&, const float* weights, float* totals,
                         bool stores) const;
  void store_weight_grad(const Buffers&, const WeightPart&, float* taps) const;

  // Estimates: one tile of so many lanes, or one group's weights, through the transforms.
  double transform_cycles(double width, double share) const;
  double weight_transform_cycles() const;

  Tile tile;
  Factors factors = tile.factors();
  Index points = tile.points();
  bool frozen;
  bool integers = conv.dtype == DType::int8;
  Chunks ins, panels, slab_parts;
  Index weight_point;  // from one point to the next
  Panels weight_layout;

 private:
  StagedWeights<float> staged_weights(const WeightPart&, float* staged) const;
  void pair_weights(const WeightPart&, float* weights) const;

  Conv view_;
  Index staged_inputs_;
  Slot<float> staged_taps_, weight_scratch_;
};

}  // namespace dilconv::cpu::tiled
