// What the FFT's drivers for long filters share: the kernel's taps, cut into stages.
//
// A stage takes some of the taps, in pieces as long as a tile's outputs, so that a tile's spectrum
// serves every piece. At each point the pieces are then the taps of a short convolution along the
// tiles. Blocks hold one sub-grid to a row.
//
// A causal filter has several stages. A tile of n outputs leaves out the n newest taps, so all that
// it reads is older than the end of its first window. Shorter tiles take those taps, and the newest
// few are multiplied directly. A weight gradient may be a transposed layer's, in which time runs
// the other way, so it treats the oldest taps likewise. Its stages may share taps.
#pragma once

#include "cpu/conv/fft/twiddles.h"
#include "cpu/conv/tiled/outliers.h"

namespace dilconv::cpu::fft {

struct Stage {
  Index length;   // of the FFT, or 0 for taps that are multiplied directly
  Index outputs;  // of a tile
  Index taps;     // of a piece
  Index pieces;
  Index first_tap;                      // negative if the first piece starts before the kernel
  Index weights = 0, weight_point = 0;  // where a set's start, and from one point to the next
  Index spectra = 0;                    // where its inputs start in the domain

  Index points() const { return length ? fft::points(length) : 1; }
  Index cells() const { return outputs + taps - 1; }
};

// The lengths of the first stage that are worth trying.
std::vector<Index> filter_lengths(const Conv&);

struct StagedFilter : tiled::TiledDriver {
  StagedFilter(const Conv& problem, const Settings&, Index length);

  std::string stage_names() const;
  static Index rows_of(const Block& block) { return block.output.cells() / block.output.row; }
  static Index tiles_of(const Block& block, const Stage& stage) {
    return ceil_div(block.outputs[2], stage.outputs);
  }
  // One vector of lines, between `length` adjacent vectors of `cells` and `points`, which lie
  // `step` apart. False if it left the domain, and a result was not finite.
  bool transform(const tiled::Worker&, tiled::Transform, const Stage&, float* cells, Index length,
                 float* points, Index step) const;
  double transform_cycles(const Stage&) const;

  Conv kernel;  // as posed, while `conv` has the reach's lead among its taps
  std::vector<Stage> stages;
  tiled::Reach reach;
  Slot<float> columns, scratch;  // each has room for the longest line
  tiled::Outliers outliers;      // for the driver to set, once it has its blocking
};

// The drivers. With `frozen` they offer a WeightPacking.
tiled::Candidate plan_along_tiles(const Conv&, const Settings&, Index length, bool frozen);
tiled::Candidate plan_along_groups(const Conv&, const Settings&, Index length, bool frozen);

}  // namespace dilconv::cpu::fft
