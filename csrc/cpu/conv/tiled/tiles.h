// The shapes of tiles, and those worth considering for a problem.
#pragma once

#include <array>
#include <bit>
#include <string>
#include <vector>

#include "cpu/conv/fft/twiddles.h"
#include "cpu/conv/problem.h"

namespace dilconv::cpu::tiled {

// A transform that gives `outputs` outputs of `taps` taps, over cells `step` apart along an axis:
// Winograd's F(outputs, taps), or an FFT. F(1, 1) does nothing.
struct Factor {
  int outputs = 1, taps = 1;
  int axis = 0, step = 1;
  bool fft = false;

  int cells() const { return outputs + taps - 1; }
  int fft_length() const { return fft ? std::bit_ceil<unsigned>(cells()) : 0; }
  int points() const { return fft ? fft::points(fft_length()) : cells(); }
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
  bool fft = false;

  Factor outer(int axis = 0) const {
    return {outputs >> nestings, taps >> nestings, axis, 1 << nestings, fft};
  }
  int inner_points() const { return nestings == 0 ? 1 : nestings == 1 ? 3 : 9; }
  int points() const { return outer().points() * inner_points(); }
  int passes() const { return (taps > 1) + nestings; }
  // Winograd's outer point at infinity serves only the outputs past this many. A tile that the
  // tensor's edge cuts this short can do without it.
  int short_outputs() const { return fft ? 0 : outputs - outer().step; }
  // Whether each output reads nothing but its own window, as in F(2,2), F(2,3) and their nestings.
  bool keeps_to_windows() const { return outer().outputs <= 2 && outer().taps <= 3; }
};

struct Tile {
  std::array<AxisTile, kAxes> axes;

  int points() const { return axes[0].points() * axes[1].points() * axes[2].points(); }
  int outputs() const { return axes[0].outputs * axes[1].outputs * axes[2].outputs; }
  int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  Index pieces() const { return axes[0].pieces * axes[1].pieces * axes[2].pieces; }
  // The one-factor passes that a transform makes.
  int passes() const { return axes[0].passes() + axes[1].passes() + axes[2].passes(); }
  // 0 if no axis has an FFT. At most one does.
  int fft_length() const;
  // In the order of the axes, the outer first. Points are numbered row-major over them.
  Factors factors() const;
  // How many tiles cover the outputs, and the share of their points that need a product.
  double count(const Conv& conv) const;
  double live_share(const Conv& conv) const;
  // The factor by which relative errors in the domain grow on the way out, on random data.
  double amplification() const;
  // For each point of a vector of tiles, on the way in.
  double transform_cycles() const;
  // Such as "F(4,3)xF(3,4)*3", the last axis having three pieces. "oF(2,2)" marks a nesting, and
  // "FFT(54,11)" is 54 outputs of 11 taps.
  std::string name() const;
};

// Whether tiles have an FFT along one axis, or are Winograd's along all.
enum class Family { winograd, fft };
// What a vector holds: the same cell of several channels, or several cells of a row.
enum class Vectors { along_channels, along_rows };

struct TileSearch {
  Family family;
  Vectors vectors;
  int lanes;
};

// At most `most` tiles that keep rounding within the accuracy limits and the causal axes exact, the
// most promising first.
std::vector<Tile> promising_tiles(const Conv& conv, const TileSearch&, std::size_t most);

// The same tiles, by their cost on a large input: an order that the input's size does not change.
std::vector<Tile> tiles_for_any_size(const Conv& conv, const TileSearch&);

}  // namespace dilconv::cpu::tiled
