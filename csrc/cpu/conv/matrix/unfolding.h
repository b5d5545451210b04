// Tensors as matrices. A block of activations has a line for each position, and along it a term
// for each channel and tap of that position's window. A weight has a line for each output channel.
#pragma once

#include <vector>

#include "cpu/conv/driver.h"
#include "cpu/conv/matrix/arguments.h"

namespace dilconv::cpu {

// The value in line i at depth k is data[lines[i] + depth[k]].
struct Operand {
  const void* data;  // null while planning
  DType dtype;
  Offsets lines, depth;
  bool far = false;  // worth prefetching
  // If not 0, lines are packed side by side in panels of this many, which start at lines[i].
  Index panel = 0;
  // The last values at each depth have more of the tensor after them, at the next depth.
  bool goes_deeper = false;

  Operand transposed() const { return {data, dtype, depth, lines, far}; }
  Operand part(Range some_lines, Range some_depth) const {
    return {data,
            dtype,
            lines.part(some_lines),
            depth.part(some_depth),
            far,
            panel,
            goes_deeper || some_depth.end < depth.count};
  }
  Operand part(Range some_lines) const { return part(some_lines, {0, depth.count}); }
  // Lists its memory, if it is far.
  void anticipate(Lookahead& lookahead) const;
};

// Offsets that are counted in mixed radix, from the fastest digit to the slowest.
class Digits {
 public:
  explicit Digits(Index origin = 0) : origin_(origin) {}
  // A digit that steps over `times` strides. One that never moves is never multiplied out.
  Digits& then(Index count, Index stride, Index times = 1);
  bool even() const { return used_ <= 1; }
  // Unless they are even, they are listed in `table`.
  Offsets offsets(std::vector<Index>& table) const;

 private:
  Index origin_, counts_[kAxes + 1] = {1}, strides_[kAxes + 1] = {1};
  int used_ = 0;
};

// The order of a weight's taps and one of its two kinds of channels, taken as a single index.
struct TermOrder {
  bool taps_outer;
  Index step;

  // None if they are not evenly spaced in either order.
  static std::optional<TermOrder> of(const Conv& conv, Index channels, Index channel_stride);
  // Terms in this order, for taps that are `times` strides apart.
  Digits digits(const Conv& conv, Index channels, Index channel_stride,
                const Index (&strides)[kAxes], const Index (&times)[kAxes] = {1, 1, 1}) const;
};

// `conv` with undilated kernels of the same span. An Unfolding takes blocks of this, so that their
// positions are neighbours.
Conv spanning(Conv conv);

// A pointwise problem that reads `conv`'s output gradient, and a block of it that reads `cells`.
Conv reading_output(const Conv& conv);
Block pointwise_block(const Box& cells);

// Makes Operands of the blocks of a tensor that `conv` reads as its input: the tensor itself if
// the windows lie evenly spaced inside it, or else a staged copy with the padding zeroed.
template <class Real>
class Unfolding {
 public:
  struct Tables {
    std::vector<Index> positions, terms;
  };

  // The kernels will take vectors of positions, or else of terms.
  Unfolding(const Conv& conv, ConvBuffer tensor, TermOrder order, bool vectors_of_positions);
  void reserve(Workspace& workspace, const Block& largest, Index channels);

  // With no data.
  Operand describe(const Block& block, Range channels, Tables& tables) const;
  Operand fetch(const Driver<Real>& driver, const Buffers& buffers, const Launch& launch,
                int worker, const Block& block, Range channels, Tables& tables) const;
  // Lists what fetch() will stage, or the first `depth` of what it will leave in place: so many
  // terms, or with `over_positions` so many positions.
  void anticipate(Lookahead& lookahead, const Buffers& buffers, const Block& block, Range channels,
                  Index depth, bool over_positions = false) const;
  // For all blocks, with blocks like this one and one set of channels like these.
  double cycles(const Kernels<Real>& kernels, const Block& block, Range channels,
                const Traffic& traffic) const;

 private:
  std::optional<Operand> in_place(const Block& block, Range channels) const;
  Index pitch(const Block& block, Index channels) const;

  Conv conv_;
  ConvBuffer tensor_;
  TermOrder order_;
  bool planar_;  // when staged
  Slot<Real> staged_;
};

template <class Real>
constexpr DType kRealType = sizeof(Real) == 8 ? DType::float64 : DType::float32;

}  // namespace dilconv::cpu
