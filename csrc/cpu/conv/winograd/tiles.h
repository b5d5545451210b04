// The tile shapes worth considering for a problem.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "cpu/conv/problem.h"

namespace dilconv::cpu::winograd {

// One F(outputs, taps) transform, over cells `step` apart along an axis. F(1, 1) does nothing.
struct Factor {
  int outputs = 1, taps = 1;
  int axis = 0, step = 1;

  int points() const { return outputs + taps - 1; }
};

// A tile's transform is the product of at most this many.
constexpr int kFactors = 3;
using Factors = std::array<Factor, kFactors>;

// `outputs` outputs of `taps` taps along one axis, for each of the `pieces` that the kernel is cut
// into. The pieces' products add up like extra input channels. The last piece ends with the kernel,
// and the taps that it then shares with the piece before it are zero.
//
// Each of the `nestings` pairs up neighbouring outputs and taps under an F(2,2) of their own, and
// leaves the outer transform half as many of both.
struct AxisTile {
  int outputs = 1;
  int taps = 1;
  Index pieces = 1;
  int nestings = 0;

  Factor outer(int axis = 0) const {
    return {outputs >> nestings, taps >> nestings, axis, 1 << nestings};
  }
  int inner_points() const { return nestings == 0 ? 1 : nestings == 1 ? 3 : 9; }
  int points() const { return outer().points() * inner_points(); }
  int passes() const { return (taps > 1) + nestings; }
  // The outer point at infinity serves only the outputs past this many. A tile that the tensor's
  // edge cuts this short can do without it.
  int short_outputs() const { return outputs - outer().step; }
};

struct Tile {
  std::array<AxisTile, kAxes> axes;

  int points() const { return axes[0].points() * axes[1].points() * axes[2].points(); }
  int outputs() const { return axes[0].outputs * axes[1].outputs * axes[2].outputs; }
  int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  Index pieces() const { return axes[0].pieces * axes[1].pieces * axes[2].pieces; }
  // The one-factor passes that a transform makes.
  int passes() const { return axes[0].passes() + axes[1].passes() + axes[2].passes(); }
  // In the order of the axes, the outer first. Points are numbered row-major over them.
  Factors factors() const;
  // How many tiles cover the outputs, and the share of their points that need a product.
  double count(const Conv& conv) const;
  double live_share(const Conv& conv) const;
  // Such as "F(4,3)xF(3,4)*3", the last axis having three pieces. "oF(2,2)" marks a nesting.
  std::string name() const;
};

// At most `most` tiles that keep rounding within the accuracy limits and the causal axes exact, the
// most promising first.
std::vector<Tile> promising_tiles(const Conv& conv, int lanes, std::size_t most);

// The same tiles, by their cost on a large input: an order that the input's size does not change.
std::vector<Tile> tiles_for_any_size(const Conv& conv, int lanes);

}  // namespace dilconv::cpu::winograd
