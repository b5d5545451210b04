#include "cpu/conv/tiled/batch.h"

#include <utility>

namespace dilconv::cpu::tiled {
namespace {

// The order of the rows. With two axes, and mostly with three, a point's rows come out adjacent.
constexpr int kShortAxes[kAxisSets] = {3, 1, 0, 2, 6, 4, 5, 7};

}  // namespace

Batch::Batch(const Blocking& blocking, Range block_numbers, const Tile& tile) : tile_(tile) {
  blocks.reserve(std::max<Index>(block_numbers.size(), 0));
  for (Index b = block_numbers.begin; b < block_numbers.end; ++b) {
    TiledBlock tiled{blocking.block(b), {}, {}, {}};
    if (tiled.block.empty()) continue;
    for (int a = 0; a < kAxes; ++a) {
      const Index residues = tiled.block.output.axes[a].inner_count;
      const Index span = residues * tile.axes[a].outputs, slots = tiled.block.outputs[a];
      const auto starts_below = [&](Index slot) {
        return slot > 0 ? slot / span * residues + std::min(slot % span, residues) : 0;
      };
      tiled.tiles[a] = starts_below(slots);
      tiled.long_tiles[a] = starts_below(slots - residues * tile.axes[a].short_outputs());
    }
    blocks.push_back(tiled);
  }

  Range needed[kAxisSets];  // by the axes along which a point is at infinity
  for (const int short_axes : kShortAxes) {
    const Index first = rows;
    for (TiledBlock& tiled : blocks) {
      tiled.first_rows[short_axes] = std::exchange(rows, rows + rows_of(tiled, short_axes));
    }
    for (int infinite = 0; infinite < kAxisSets && rows > first; ++infinite) {
      if (infinite & short_axes) continue;
      needed[infinite] = {needed[infinite].empty() ? first : needed[infinite].begin, rows};
    }
  }
  if (needed[kAxisSets - 1].size() == rows) return;

  const auto infinite = [&](int axis, int point) {
    return point >= tile.axes[axis].points() - tile.axes[axis].inner_points() ? axis_bit(axis) : 0;
  };
  point_rows_.reserve(tile.points());
  for (int z = 0; z < tile.axes[0].points(); ++z) {
    for (int y = 0; y < tile.axes[1].points(); ++y) {
      for (int x = 0; x < tile.axes[2].points(); ++x) {
        point_rows_.push_back(needed[infinite(0, z) | infinite(1, y) | infinite(2, x)]);
      }
    }
  }
}

Range Batch::rows_at(Index point) const {
  return point_rows_.empty() ? Range{0, rows} : point_rows_[point];
}

Index Batch::points_alike(Index point, Index most) const {
  if (point_rows_.empty()) return most;
  const Range own = point_rows_[point];
  Index count = 1;
  while (count < most && point_rows_[point + count].begin == own.begin &&
         point_rows_[point + count].end == own.end) {
    ++count;
  }
  return count;
}

}  // namespace dilconv::cpu::tiled
