// Takes one tile into the domain or out of it, as a sequence of one-axis transforms.
#pragma once

#include "cpu/conv/product/panels.h"
#include "cpu/conv/tiled/tiled_driver.h"
#include "cpu/conv/tiled/tiles.h"

namespace dilconv::cpu::tiled {

// Per axis, or per factor.
using Steps = std::array<Index, kAxes>;
static_assert(kFactors == kAxes);

inline Steps point_steps(const Factors& factors, Index last) {
  return {last * factors[2].points() * factors[1].points(), last * factors[2].points(), last};
}

// From a cell of a Box to the next one of its sub-grid, for cells `pitch` apart.
inline Steps cell_steps(const Box& box, Index pitch) {
  Steps steps;
  for (int a = 0; a < kAxes; ++a) steps[a] = box.axes[a].inner_count * box.stride(a) * pitch;
  return steps;
}

// Along each axis: the kernel's tap that a piece starts at, and the taps that are its own.
struct Piece {
  Steps start;
  Range taps[kAxes];

  Piece(const Conv& conv, const Tile& tile, Index number) {
    for (int a = kAxes - 1; a >= 0; number /= tile.axes[a--].pieces) {
      taps[a] = Chunks::part(number % tile.axes[a].pieces, tile.axes[a].taps, conv.axes[a].taps);
      start[a] = taps[a].end - tile.axes[a].taps;
    }
  }
  Index offset(const Steps& steps) const {
    return start[0] * steps[0] + start[1] * steps[1] + start[2] * steps[2];
  }
};

// The room that a TileTransform needs for tiles of `width` lanes in all.
inline Index scratch_size(const Tile& tile, Index width, int lanes) {
  return (tile.passes() > 1 ? tile.points() * width : 0) + tile.fft_length() * lanes;
}

// One pass per factor, in place in `scratch` between the first and last.
// Outside the domain a tile has `axis_steps`. Inside, its points lie `point` apart, and the next
// tile's are `ahead` of them.
class TileTransform {
 public:
  TileTransform(const TiledDriver& driver, const Factors& factors, Transform kind,
                const Steps& axis_steps, Index point, Index channels, float* scratch, Index ahead,
                const Panels& target = {}, Index most_tiles = 1)
      : vectors_(ceil_div(channels, driver.kernels.lanes)), ahead_(ahead) {
    const int lanes = driver.kernels.lanes;
    float* const fft_scratch = scratch;
    for (const Factor& factor : factors) scratch += factor.fft_length() * lanes;
    const Index vectors = most_tiles * vectors_;
    const bool leaves = kind >= kToWeight;
    const auto length = [&](const Factor& factor) {
      return kind == kFromInput                         ? factor.cells()
             : kind == kFromWeight || kind == kToWeight ? factor.taps
                                                        : factor.outputs;
    };
    const Steps inside = point_steps(factors, point);
    const Steps between = point_steps(factors, vectors * lanes);
    Steps outside, extents;
    for (int f = 0; f < kFactors; ++f) {
      outside[f] = axis_steps[factors[f].axis] * factors[f].step;
      extents[f] = leaves ? factors[f].points() : length(factors[f]);
    }
    for (int f = 0; f < kFactors; ++f) {
      const Factor& factor = factors[f];
      if (factor.points() == 1) continue;
      const Steps& from = count_ > 0 ? between : leaves ? inside : outside;
      const Steps& to = f + 1 < kFactors ? between : leaves ? outside : inside;
      const int g = f == 0 ? 1 : 0, h = f == 2 ? 1 : 2;
      kernels_[count_] = factor.fft
                             ? driver.tile_kernels.fft[kind]
                             : driver.tile_kernels.winograd[kind][factor.points()][length(factor)];
      passes_[count_++] = {
          scratch,        scratch, from[f], to[f], {extents[g], extents[h]}, {from[g], from[h]},
          {to[g], to[h]}, vectors, 0,       0,     factor.fft_length(),      length(factor),
          fft_scratch};
      extents[f] = leaves ? length(factor) : factor.points();
    }
    if (!leaves) in_domain_ = count_ - 1;
    passes_[count_ - 1].target_panel = target.count > 1 ? target.apart : 0;
  }

  // For kToOutput.
  void take_integers(const TileKernels& kernels, const Factors& factors) {
    TransformKernel* next = kernels_;
    for (const Factor& factor : factors) {
      if (factor.points() > 1) *next++ = kernels.halving[factor.points()];
    }
  }

  // Several tiles must lie side by side in both places, as if they were more channels.
  bool operator()(const float* source, float* target, Index tiles = 1) {
    passes_[in_domain_].ahead = tiles * ahead_;
    passes_[0].source = source;
    passes_[count_ - 1].target = target;
    bool finite = true;
    for (int i = 0; i < count_; ++i) {
      passes_[i].vectors = tiles * vectors_;
      finite = kernels_[i](passes_[i]);
    }
    return finite;
  }

 private:
  Index vectors_, ahead_;
  int count_ = 0, in_domain_ = 0;  // passes
  TransformKernel kernels_[kFactors];
  LineTransform passes_[kFactors];
};

}  // namespace dilconv::cpu::tiled
