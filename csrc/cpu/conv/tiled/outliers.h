// Keeps outliers in their windows.
//
// A tile's rounding follows its largest cell, so a no-data value or a NaN would spoil the outputs
// that only share a tile with it. Drivers note the magnitude of each cell that they stage. An
// output is spoiled if its *reach*, the largest cell that rounding can carry to it, dwarfs its own
// window. A forward pass computes those outputs again, directly. A weight gradient adds up how much
// they could have cost, as the Run's doubt.
#pragma once

#include "cpu/conv/staging/staging.h"
#include "cpu/conv/tiled/tiled_driver.h"
#include "cpu/conv/tiled/tiles.h"

namespace dilconv::cpu::tiled {

constexpr Magnitude kOctave = 1 << 23;
// The ratios that keep an output within 1e-4 of its size. An FFT rounds so much less than large
// Winograd tiles that it bears more, yet still notices -1000 among values of unit scale.
constexpr int kWinogradOctaves = 5, kFftOctaves = 7;

// The cells that reach an output: the windows of all outputs of its tile, and `lead` cells before
// them along a row. A block's input starts that many cells early.
struct Reach {
  Index outputs[kAxes] = {1, 1, 1};
  Index lead = 0;
  int octaves = 0;  // by which a reach may exceed a window

  Reach() = default;
  Reach(const Tile& tile);
  bool passes_windows() const { return outputs[0] * outputs[1] * outputs[2] + lead > 1; }
  // That a reach does not spoil.
  Magnitude least_window(Magnitude reach) const {
    return reach == 0 ? 0 : std::max(reach - octaves * kOctave, 1);
  }
};

// A block's cells, each with `rows` floats or Magnitudes that lie `pitch` apart.
struct Measures {
  const void* data;
  Index rows, pitch;
};

class Outliers {
 public:
  Outliers() = default;
  // After the driver has its blocking. `conv` has the kernel's own taps, without any lead.
  Outliers(TiledDriver& driver, const Conv& conv, const Reach& reach, Vectors vectors);

  // Whether a driver needs to give Measures at all.
  bool wants_measures() const { return reach_.passes_windows(); }

  // For a forward pass, before the epilogue. `finite` is false if a sum may not be.
  void mend(const Worker&, const Block&, const Measures&, bool finite, Index group, Range outs,
            const Staged<float>& sums) const;
  // For a weight gradient.
  void weigh(const Worker&, const Block&, const Measures&, Index group) const;

  // For one block, when it has none.
  double cycles(double measures) const;

 private:
  // In a block: the first cell of an output's window, and the output.
  struct Spoiled {
    std::int32_t window, output;
  };
  struct Chunk;

  template <class Visit>
  void for_each_suspect(const Worker&, const Block&, const Measures&, bool everyone,
                        const Visit& visit) const;
  void slide(Magnitude* target, const Magnitude* source, Index cells, Index span, Index step) const;
  void recompute(const Worker&, const Block&, std::span<const Spoiled>, Index group, Range outs,
                 const Staged<float>& sums) const;
  void add_along_channels(const Chunk&, std::span<const Spoiled>, const Staged<float>& sums) const;
  void add_along_rows(const Chunk&, std::span<const Spoiled>, const Staged<float>& sums) const;

  Conv conv_;
  const Kernels<float>* kernels_ = nullptr;
  const TileKernels* tile_kernels_ = nullptr;
  Reach reach_;
  bool planar_ = false;
  Index cells_ = 0, plane_ = 0;
  Slot<Magnitude> windows_, reaches_, grads_;
  Slot<Spoiled> spoiled_;
  Slot<float> staged_, weights_;
};

}  // namespace dilconv::cpu::tiled
