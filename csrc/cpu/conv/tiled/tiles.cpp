#include "cpu/conv/tiled/tiles.h"

#include <algorithm>
#include <cmath>

#include "cpu/conv/winograd/points.h"

namespace dilconv::cpu::tiled {
namespace {

// Sums in the Winograd domain are good to about 2.5e-7, and float32 results must reach 1e-5.
constexpr double kMostAmplification = 23;
constexpr Index kMostPieces = 128;
// An FFT's error against that of a sum in its domain, as measured.
constexpr double kFftAmplification = 1.5;
// Below this many taps no FFT saves more than Winograd does. Longer ones outgrow the nearest cache.
constexpr Index kFewestFftTaps = 5, kLongestTileFft = 512, kMostTilePoints = 1152;
constexpr int kMostPackedOutputsPerTap = 10;

using winograd::Points, winograd::Polynomial, winograd::points;

double squared_norm(const Polynomial& row) {
  double sum = 0;
  for (const double coefficient : row) sum += coefficient * coefficient;
  return sum;
}

double amplification(const Factor& factor) {
  if (factor.points() == 1) return 1;
  if (factor.fft) return kFftAmplification;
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
// those that keep to windows. With `family` at fft, the best split for each length follows.
std::vector<AxisTile> axis_tiles(const Axis& axis, bool causal, Family family) {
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
  if (family != Family::fft || axis.taps < kFewestFftTaps) return tiles;
  for (int length = kShortestFft; length <= kLongestTileFft; length *= 2) {
    const auto in_pieces = [&](Index pieces) {
      const int taps = ceil_div(axis.taps, pieces);
      return AxisTile{length + 1 - taps, taps, ceil_div(axis.taps, taps), 0, true};
    };
    const Index fewest = ceil_div(axis.taps, length * 3 / 4);
    tiles.push_back(std::ranges::min(
        {in_pieces(fewest), in_pieces(ceil_div(axis.taps, length / 2))}, {}, products));
  }
  return tiles;
}

// An axis's share in a tile, for ranking.
struct Option {
  AxisTile tile;
  double amplification, tiles, live_points;
};

std::vector<Option> axis_options(const Conv& conv, int a, const TileSearch& search) {
  const Axis& axis = conv.axes[a];
  std::vector<AxisTile> tiles = axis_tiles(axis, conv.causal[a], search.family);
  const bool along_rows = search.vectors == Vectors::along_rows;
  // A transform along a row needs whole vectors of sub-grids.
  if (along_rows && a == 2 && (axis.dilation % search.lanes != 0 || axis.dilation >= axis.output)) {
    tiles.resize(1);
  }
  std::vector<Option> options;
  for (const AxisTile& tile : tiles) {
    const double count = tiles_along(axis, tile);
    options.push_back({tile, amplification(tile), count,
                       along_rows ? count * tile.points() : live_points_along(axis, tile)});
  }
  return options;
}

// Rough cycles: the products, the transforms of the tiles, and those of the weights.
double rough_cycles(const Conv& conv, const TileSearch& search, const Tile& tile, double tiles,
                    double live_points) {
  const bool along_rows = search.vectors == Vectors::along_rows;
  const auto vectors = [&](double channels) {
    return along_rows ? channels / search.lanes : std::ceil(channels / search.lanes);
  };
  const double weights = tile.pieces() * conv.in_channels * vectors(conv.out_channels);
  const double pieces =
      tile.pieces() / (along_rows && tile.axes[2].taps == 1 ? tile.axes[2].pieces : 1);
  const double transforms = tiles * tile.points() * (4 + 0.5 * tile.transform_cycles()) *
                            (pieces * vectors(conv.in_channels) + vectors(conv.out_channels));
  return conv.batch * (live_points * weights / 2 + transforms) + 8 * tile.points() * weights;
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

int Tile::fft_length() const {
  return axes[0].outer().fft_length() + axes[1].outer().fft_length() + axes[2].outer().fft_length();
}

double Tile::amplification() const {
  double total = 1;
  for (const AxisTile& axis : axes) total *= tiled::amplification(axis);
  return total;
}

// Longer lines take more operations for each point.
double Tile::transform_cycles() const {
  double cycles = 0;
  for (const Factor& factor : factors()) {
    if (factor.points() == 1) continue;
    cycles += factor.fft ? 0.75 * std::log2(factor.fft_length()) : 1.8 + 0.2 * factor.points();
  }
  return cycles;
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
    text.append(text.empty() ? "" : "x").append(axis.fft ? "FFT(" : "F(");
    text.append(std::to_string(axis.outer().outputs));
    text.append(",").append(std::to_string(axis.outer().taps)).append(")");
    for (int level = 0; level < axis.nestings; ++level) text.append("oF(2,2)");
    if (axis.pieces > 1) text.append("*").append(std::to_string(axis.pieces));
  }
  return text;
}

std::vector<Tile> promising_tiles(const Conv& conv, const TileSearch& search, std::size_t most) {
  std::vector<Option> options[kAxes];
  for (int a = 0; a < kAxes; ++a) options[a] = axis_options(conv, a, search);
  std::vector<std::pair<double, Tile>> ranked;
  for (const Option& z : options[0]) {
    for (const Option& y : options[1]) {
      for (const Option& x : options[2]) {
        const Tile tile{{z.tile, y.tile, x.tile}};
        if (z.tile.fft + y.tile.fft + x.tile.fft != (search.family == Family::fft) ||
            tile.passes() == 0 || tile.passes() > kFactors || tile.pieces() > kMostPieces ||
            tile.points() > kMostTilePoints ||
            z.amplification * y.amplification * x.amplification > kMostAmplification) {
          continue;
        }
        ranked.push_back({rough_cycles(conv, search, tile, z.tiles * y.tiles * x.tiles,
                                       z.live_points * y.live_points * x.live_points),
                          tile});
      }
    }
  }
  std::stable_sort(ranked.begin(), ranked.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<Tile> tiles;
  for (std::size_t i = 0; i < std::min(most, ranked.size()); ++i) tiles.push_back(ranked[i].second);
  return tiles;
}

std::vector<Tile> tiles_for_any_size(const Conv& conv, const TileSearch& search) {
  constexpr Index kWholeTiles = 840 << 4;  // cells, for every Winograd tile's number of outputs
  Conv large = conv;
  large.batch = 1 << 10;
  for (Axis& axis : large.axes) {
    // Along rows the dilation decides which tiles there are.
    const Index dilation = axis.dilation % search.lanes == 0 ? search.lanes : 1;
    const Index cells = kWholeTiles * dilation;
    axis = axis.taps == 1 ? Axis{} : Axis{cells, cells, axis.taps, 1, dilation};
  }
  std::vector<Tile> tiles = promising_tiles(large, search, SIZE_MAX);
  // A longer FFT saves few products, and its spectra crowd the cache.
  std::erase_if(tiles, [](const Tile& tile) {
    return std::ranges::any_of(tile.axes, [](const AxisTile& axis) {
      return axis.fft && axis.outputs > kMostPackedOutputsPerTap * axis.taps;
    });
  });
  if (search.vectors == Vectors::along_rows && conv.axes[2].dilation >= conv.axes[2].output) {
    std::erase_if(tiles, [](const Tile& tile) { return tile.axes[2].taps > 1; });
  }
  return tiles;
}

}  // namespace dilconv::cpu::tiled
