// Tensors as the two matrices of a product.
//
// A term is one pair of an input channel and a tap, so each output is a sum over all terms. The
// weight is a matrix with a line for each output channel and a value for each term. Unfolding makes
// the like of a block of the input: a line for each output position, holding what its window meets.
// Windows overlap, so that matrix is not written out. Two lists of offsets describe it.
#pragma once

#include <vector>

#include "cpu/conv/driver.h"
#include "cpu/conv/matrix/arguments.h"

namespace dilconv::cpu {

// One matrix of a product. `depth` is the axis that the product sums over, and `lines` the one that
// it keeps. The value in line i at depth k is data[lines[i] + depth[k]].
struct Operand {
  const void* data;  // null while planning
  DType dtype;
  Offsets lines, depth;
  bool far = false;  // too large to be in the core's cache, and so worth prefetching
  // If not 0, lines are packed side by side in panels of this many, which start at lines[i].
  Index panel = 0;
  // It is not the last part along the depth, so a load that runs past its last line stays inside
  // the tensor.
  bool more_depth_follows = false;

  Operand transposed() const { return {data, dtype, depth, lines, far}; }
  Operand part(Range some_lines, Range some_depth) const {
    return {data,
            dtype,
            lines.part(some_lines),
            depth.part(some_depth),
            far,
            panel,
            more_depth_follows || some_depth.end < depth.count};
  }
  Operand part(Range some_lines) const { return part(some_lines, {0, depth.count}); }
  // Adds its memory to what will be prefetched, if it is far.
  void anticipate(Lookahead& lookahead) const;
};

// The offsets that a nest of loops visits, each loop adding multiples of its own stride.
class NestedOffsets {
 public:
  explicit NestedOffsets(Index origin = 0) : origin_(origin) {}
  // Adds a loop outside the others, which steps by `times` strides. If it runs only once, those
  // two are never multiplied, so their product need not fit in an Index.
  NestedOffsets& add_loop(Index count, Index stride, Index times = 1);
  // A loop that carries on where the one inside it ends is merged with that one.
  bool evenly_spaced() const { return loops_ <= 1; }
  // Unless they are evenly spaced, they are written to `table`, which the result points into.
  Offsets offsets(std::vector<Index>& table) const;

 private:
  static constexpr int kMostLoops = kAxes + 1;  // the axes, and the batch or the channels

  Index origin_, counts_[kMostLoops] = {1}, strides_[kMostLoops] = {1};
  int loops_ = 0;
};

// The order in which a weight stores its terms, which the other operand must follow. For an input
// gradient, the channel of a term is an output channel.
struct TermOrder {
  bool taps_outer;  // all channels of a tap lie together, or else all taps of a channel
  Index step;       // in the weight, from one term to the next

  // None if the weight's terms are not evenly spaced in either order.
  static std::optional<TermOrder> of(const Conv& conv, Index channels, Index channel_stride);
  // The offsets of the terms, in a tensor where neighbouring taps are `times` strides apart.
  NestedOffsets term_offsets(const Conv& conv, Index channels, Index channel_stride,
                             const Index (&strides)[kAxes],
                             const Index (&times)[kAxes] = {1, 1, 1}) const;
};

// `conv` with undilated kernels of the same span. An Unfolding takes blocks of this problem, whose
// outputs are neighbours, where a dilated problem's blocks would follow its sub-grids.
Conv as_undilated(Conv conv);

// These two let an Unfolding read an output gradient: a 1x1 problem that has it as its input, and
// the block of such a problem that reads `cells`.
Conv output_grad_as_input(const Conv& conv);
Block pointwise_block(const Box& cells);

// Makes an Operand of each block of the tensor that `conv` reads as its input. It is the tensor
// itself if the windows lie evenly spaced inside it, or else a staged copy with the padding zeroed.
template <class Real>
class Unfolding {
 public:
  // Storage for an Operand's offsets, which must outlive it.
  struct Tables {
    std::vector<Index> positions, terms;
  };

  // The product will fill its vectors with neighbouring positions, or else with terms.
  Unfolding(const Conv& conv, ConvBuffer tensor, TermOrder order, bool vectors_of_positions);
  void reserve(Workspace& workspace, const Block& largest, Index channels);

  // For planning: what fetch() would return, without its data.
  Operand describe(const Block& block, Range channels, Tables& tables) const;
  // Stages the block if need be.
  Operand fetch(const Driver<Real>& driver, const Buffers& buffers, const Launch& launch,
                int worker, const Block& block, Range channels, Tables& tables) const;
  // Adds to what will be prefetched: all that fetch() will stage. Of a block that is read in place,
  // only the first `depth` terms, or with `over_positions` the first `depth` positions.
  void anticipate(Lookahead& lookahead, const Buffers& buffers, const Block& block, Range channels,
                  Index depth, bool over_positions = false) const;
  // The cost of fetching `channels` of every block, taking `block` as typical.
  double cycles(const Kernels<Real>& kernels, const Block& block, Range channels,
                const Traffic& traffic) const;

 private:
  std::optional<Operand> in_place(const Block& block, Range channels) const;
  Index pitch(const Block& block, Index channels) const;

  Conv conv_;
  ConvBuffer tensor_;
  TermOrder order_;
  bool planar_;  // the staged copy
  Slot<Real> staged_;
};

template <class Real>
constexpr DType kRealType = std::is_same_v<Real, double> ? DType::float64 : DType::float32;

}  // namespace dilconv::cpu
