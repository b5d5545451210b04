// The tiles of some blocks, as the rows of matrices.
//
// A tile that the tensor's edge cuts short along an axis needs no product at that axis's point at
// infinity. So rows are sorted by the axes that their tiles are short along, and each point
// multiplies only the range of rows that it serves. On small sub-grids that saves up to a fifth.
#pragma once

#include "cpu/conv/blocking.h"
#include "cpu/conv/tiled/tiles.h"

namespace dilconv::cpu::tiled {

// A set of axes is a mask, with bit 0 for the last.
constexpr int kAxisSets = 1 << kAxes;
constexpr int axis_bit(int axis) { return 1 << (kAxes - 1 - axis); }

struct TiledBlock {
  Block block;
  Index tiles[kAxes], long_tiles[kAxes];  // along each axis; the short ones come last
  Index first_rows[kAxisSets];            // of the tiles that are short along just these axes

  Index rows() const { return block.output.batch.size() * tiles[0] * tiles[1] * tiles[2]; }
  Range tiles_along(int axis, int short_axes) const {
    return short_axes & axis_bit(axis) ? Range{long_tiles[axis], tiles[axis]}
                                       : Range{0, long_tiles[axis]};
  }
};

class Batch {
 public:
  Batch(const Blocking& blocking, Range block_numbers, const Tile& tile);

  // Covers the rows that need this point's product.
  Range rows_at(Index point) const;

  // How many points from this one on, up to `most`, have the same rows.
  Index points_alike(Index point, Index most) const;

  // Calls visit(first input cell, first output cell, row, count) for the tiles of a block, taking
  // up to `most` that start in neighbouring cells together.
  template <class Visit>
  void for_each_tile(const TiledBlock& tiled, Index most, const Visit& visit) const {
    const Block& block = tiled.block;
    // A tile starts at every tile-th step of each residue.
    const auto for_each_start = [&](int axis, int short_axes, Index together, const auto& at) {
      const Range tiles = tiled.tiles_along(axis, short_axes);
      const Index residues = block.output.axes[axis].inner_count;
      const Index skipped = residues * (tile_.axes[axis].outputs - 1);
      Index residue = tiles.begin > 0 ? tiles.begin % residues : 0;
      Index slot = (tiles.begin - residue) * tile_.axes[axis].outputs + residue;
      for (Index i = tiles.begin, count; i < tiles.end; i += count, slot += count) {
        count = std::min({together, residues - residue, tiles.end - i});
        at(slot, count);
        if ((residue += count) == residues) residue = 0, slot += skipped;
      }
    };
    for (int set = 0; set < kAxisSets; ++set) {
      if (rows_of(tiled, set) == 0) continue;
      Index row = tiled.first_rows[set];
      for (Index n = 0; n < block.output.batch.size(); ++n) {
        for_each_start(0, set, 1, [&](Index z, Index) {
          for_each_start(1, set, 1, [&](Index y, Index) {
            const Index input = block.input.cell(n, z, y, 0),
                        output = block.output.cell(n, z, y, 0);
            for_each_start(2, set, most, [&](Index x, Index count) {
              visit(input + x, output + x, row, count);
              row += count;
            });
          });
        });
      }
    }
  }

  std::vector<TiledBlock> blocks;  // none is empty
  Index rows = 0;

 private:
  static Index rows_of(const TiledBlock& tiled, int short_axes) {
    Index count = tiled.block.output.batch.size();
    for (int a = 0; a < kAxes; ++a) count *= tiled.tiles_along(a, short_axes).size();
    return count;
  }

  const Tile& tile_;
  std::vector<Range> point_rows_;  // empty if no tile is short
};

}  // namespace dilconv::cpu::tiled
