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
double amplification(const Factor& factor) {
  if (factor.points() == 1) return 1;
  const Points at = points(factor.points());
  double variance = 0;
  for (int p = 0; p < at.count; ++p) {
    variance += squared_norm(at.product_without(p, p)) *
                squared_norm(at.powers(p, factor.outputs)) *
                squared_norm(at.powers(p, factor.taps)) * at.scale(p) * at.scale(p);
  }
  return std::sqrt(variance / factor.outputs / factor.taps);
}

double amplification(const AxisTile& tile) {
  static const double nested = amplification(Factor{2, 2});
  return amplification(tile.outer()) * std::pow(nested, tile.nestings);
}

// The sum of each(length) over an axis's sub-grids, which differ in length by at most one cell.
template <class Each>
double over_sub_grids(const Axis& axis, const Each& each) {
  const Index cells = axis.output / axis.dilation, longer = axis.output % axis.dilation;
  return static_cast<double>(axis.dilation - longer) * each(cells) +
         static_cast<double>(longer) * each(cells + 1);
}

double tiles_along(const Axis& axis, const AxisTile& tile) {
  return over_sub_grids(axis, [&](Index cells) { return ceil_div(cells, tile.outputs); });
}

double live_points_along(const Axis& axis, const AxisTile& tile) {
  const double short_tiles = over_sub_grids(axis, [&](Index cells) {
    return cells % tile.outputs > 0 && cells % tile.outputs <= tile.short_outputs();
  });
  return tiles_along(axis, tile) * tile.points() - short_tiles * tile.inner_points();
}

// No transform, then for each number of points the split that multiplies least. A causal axis gets
// F(2,2), F(2,3) and their nestings, in which each output reads only its own window.
std::vector<AxisTile> axis_tiles(const Axis& axis, bool causal) {
  const auto with = [&](int outputs, int taps, int nestings = 0) {
    return AxisTile{outputs << nestings, taps << nestings, ceil_div(axis.taps, taps << nestings),
                    nestings};
  };
  std::vector<AxisTile> tiles{with(1, 1)};
  if (axis.taps == 1) return tiles;
  if (causal) {
    for (int nestings = 0; nestings < kFactors; ++nestings) {
      for (const int taps : {2, 3}) {
        if (taps << nestings <= axis.taps) tiles.push_back(with(2, taps, nestings));
      }
    }
    return tiles;
  }
  const auto products = [&](const AxisTile& tile) {
    return live_points_along(axis, tile) * tile.pieces;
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

Factors Tile::factors() const {
  Factors factors;
  int next = kFactors - passes();
  for (int a = 0; a < kAxes; ++a) {
    if (axes[a].taps > 1) factors[next++] = axes[a].outer(a);
    for (int level = axes[a].nestings; level-- > 0;) factors[next++] = {2, 2, a, 1 << level};
  }
  return factors;
}

double Tile::count(const Conv& conv) const {
  double tiles = conv.batch;
  for (int a = 0; a < kAxes; ++a) tiles *= tiles_along(conv.axes[a], axes[a]);
  return tiles;
}

double Tile::live_share(const Conv& conv) const {
  double live = conv.batch;
  for (int a = 0; a < kAxes; ++a) live *= live_points_along(conv.axes[a], axes[a]);
  return live / count(conv) / points();
}

std::string Tile::name() const {
  std::string text;
  for (const AxisTile& axis : axes) {
    if (axis.taps * axis.pieces == 1) continue;
    text.append(text.empty() ? "F(" : "xF(").append(std::to_string(axis.outer().outputs));
    text.append(",").append(std::to_string(axis.outer().taps)).append(")");
    for (int level = 0; level < axis.nestings; ++level) text.append("oF(2,2)");
    if (axis.pieces > 1) text.append("*").append(std::to_string(axis.pieces));
  }
  return text;
}

std::vector<Tile> promising_tiles(const Conv& conv, int lanes, std::size_t most) {
  struct Option {
    AxisTile tile;
    double amplification, tiles, live_points;
  };
  std::vector<Option> options[kAxes];
  for (int a = 0; a < kAxes; ++a) {
    const Axis& axis = conv.axes[a];
    for (const AxisTile& tile : axis_tiles(axis, conv.causal[a])) {
      options[a].push_back(
          {tile, amplification(tile), tiles_along(axis, tile), live_points_along(axis, tile)});
    }
  }
  const double ins = ceil_div(conv.in_channels, lanes), outs = ceil_div(conv.out_channels, lanes);
  std::vector<std::pair<double, Tile>> ranked;
  for (const Option& z : options[0]) {
    for (const Option& y : options[1]) {
      for (const Option& x : options[2]) {
        const Tile tile{{z.tile, y.tile, x.tile}};
        if (tile.passes() == 0 || tile.passes() > kFactors || tile.pieces() > kMostPieces ||
            z.amplification * y.amplification * x.amplification > kMostAmplification) {
          continue;
        }
        // Rough cycles: the products, the transforms of the tiles, and those of the weights.
        const double weights = tile.pieces() * conv.in_channels * outs;
        const double products = z.live_points * y.live_points * x.live_points * weights / 2;
        const double transforms = z.tiles * y.tiles * x.tiles * tile.points() *
                                  (tile.pieces() * ins + outs) * (4 + 1.5 * tile.passes());
        ranked.push_back(
            {conv.batch * (products + transforms) + 8 * tile.points() * weights, tile});
      }
    }
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<Tile> tiles;
  for (std::size_t i = 0; i < std::min(most, ranked.size()); ++i) tiles.push_back(ranked[i].second);
  return tiles;
}

std::vector<Tile> tiles_for_any_size(const Conv& conv, int lanes) {
  constexpr Index kWholeTiles = 840;  // cells, for every tile's number of outputs
  Conv large = conv;
  large.batch = 1 << 10;
  for (Axis& axis : large.axes) {
    axis = axis.taps == 1 ? Axis{} : Axis{kWholeTiles, kWholeTiles, axis.taps};
  }
  return promising_tiles(large, lanes, SIZE_MAX);
}

}  // namespace dilconv::cpu::winograd
