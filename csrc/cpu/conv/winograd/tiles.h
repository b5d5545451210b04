// The tile shapes worth considering for a problem.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "cpu/conv/problem.h"

namespace dilconv::cpu::winograd {

// F(outputs, taps) along one axis, for each of the `pieces` that the kernel is cut into. The
// pieces' products add up like extra input channels. F(1, 1) leaves the axis untransformed.
struct AxisTile {
  int outputs = 1;
  int taps = 1;
  Index pieces = 1;

  int points() const { return outputs + taps - 1; }
};

struct Tile {
  std::array<AxisTile, kAxes> axes;

  int points() const { return axes[0].points() * axes[1].points() * axes[2].points(); }
  int outputs() const { return axes[0].outputs * axes[1].outputs * axes[2].outputs; }
  int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  Index pieces() const { return axes[0].pieces * axes[1].pieces * axes[2].pieces; }
  // The one-axis passes that a transform makes.
  int passes() const { return (axes[0].taps > 1) + (axes[1].taps > 1) + (axes[2].taps > 1); }
  // How many tiles cover the outputs.
  double count(const Conv& conv) const;
  // Such as "F(4,3)xF(3,4)*3", the last axis having three pieces.
  std::string name() const;
};

// At most `most` tiles that keep rounding within the accuracy limits, the most promising first.
std::vector<Tile> promising_tiles(const Conv& conv, int lanes, std::size_t most);

}  // namespace dilconv::cpu::winograd
