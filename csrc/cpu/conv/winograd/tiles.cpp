#include "cpu/conv/winograd/tiles.h"

#include <algorithm>
#include <cmath>

#include "cpu/conv/winograd/points.h"

namespace dilconv::cpu::winograd {
namespace {

// Sums in the Winograd domain are good to about 2.5e-7, and float32 results must reach 1e-5.
constexpr double kMostAmplification = 23;
constexpr Index kMostPieces = 64;

double squared_norm(const Polynomial& row) {
  double sum = 0;
  for (const double coefficient : row) sum += coefficient * coefficient;
  return sum;
}

// The factor by which relative errors in the Winograd domain grow on the way out, on random data.
double amplification(const AxisTile& tile) {
  if (tile.points() == 1) return 1;
  const Points at = points(tile.points());
  double variance = 0;
  for (int p = 0; p < at.count; ++p) {
    variance += squared_norm(at.product_without(p, p)) * squared_norm(at.powers(p, tile.outputs)) *
                squared_norm(at.powers(p, tile.taps)) * at.scale(p) * at.scale(p);
  }
  return std::sqrt(variance / tile.outputs / tile.taps);
}

// Sub-grids differ in length by at most one cell.
double tiles_along(const Axis& axis, int outputs) {
  const Index cells = axis.output / axis.dilation, longer = axis.output % axis.dilation;
  return static_cast<double>(axis.dilation - longer) * ceil_div(cells, outputs) +
         static_cast<double>(longer) * ceil_div(cells + 1, outputs);
}

// No transform, then for each number of points the split that multiplies least.
std::vector<AxisTile> axis_tiles(const Axis& axis, Unseen unseen) {
  const auto with = [&](int outputs, int taps) {
    return AxisTile{outputs, taps, ceil_div(axis.taps, taps)};
  };
  std::vector<AxisTile> tiles{with(1, 1)};
  if (axis.taps == 1) return tiles;
  if (unseen != Unseen::neither) return {with(1, 1), with(2, 3)};
  const auto products = [&](const AxisTile& tile) {
    return tiles_along(axis, tile.outputs) * tile.pieces;
  };
  for (int count = kFewestPoints; count <= kMostPoints; ++count) {
    AxisTile best = with(count - 1, 2);
    for (int taps = 3; taps < count && taps <= axis.taps; ++taps) {
      const AxisTile other = with(count + 1 - taps, taps);
      if (products(other) <= products(best)) best = other;
    }
    tiles.push_back(best);
  }
  return tiles;
}

}  // namespace

double Tile::count(const Conv& conv) const {
  double tiles = conv.batch;
  for (int a = 0; a < kAxes; ++a) tiles *= tiles_along(conv.axes[a], axes[a].outputs);
  return tiles;
}

std::string Tile::name() const {
  std::string text;
  for (const AxisTile& axis : axes) {
    if (axis.taps * axis.pieces == 1) continue;
    text.append(text.empty() ? "F(" : "xF(").append(std::to_string(axis.outputs)).append(",");
    text.append(std::to_string(axis.taps)).append(")");
    if (axis.pieces > 1) text.append("*").append(std::to_string(axis.pieces));
  }
  return text;
}

std::vector<Tile> promising_tiles(const Conv& conv, int lanes, std::size_t most) {
  struct Option {
    AxisTile tile;
    double amplification;
  };
  std::vector<Option> options[kAxes];
  for (int a = 0; a < kAxes; ++a) {
    for (const AxisTile& tile : axis_tiles(conv.axes[a], conv.unseen[a])) {
      options[a].push_back({tile, amplification(tile)});
    }
  }
  const double ins = ceil_div(conv.in_channels, lanes), outs = ceil_div(conv.out_channels, lanes);
  std::vector<std::pair<double, Tile>> ranked;
  for (const Option& z : options[0]) {
    for (const Option& y : options[1]) {
      for (const Option& x : options[2]) {
        const Tile tile{{z.tile, y.tile, x.tile}};
        if (tile.passes() == 0 || tile.pieces() > kMostPieces ||
            z.amplification * y.amplification * x.amplification > kMostAmplification) {
          continue;
        }
        // Rough cycles per point: products, transforms of the tiles, and of the weights.
        const double weights = tile.pieces() * conv.in_channels * outs;
        const double per_vector = 4 + 1.5 * tile.passes();
        const double per_tile = weights / 2 + (tile.pieces() * ins + outs) * per_vector;
        ranked.push_back({tile.points() * (tile.count(conv) * per_tile + 8 * weights), tile});
      }
    }
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<Tile> tiles;
  for (std::size_t i = 0; i < std::min(most, ranked.size()); ++i) tiles.push_back(ranked[i].second);
  return tiles;
}

}  // namespace dilconv::cpu::winograd
