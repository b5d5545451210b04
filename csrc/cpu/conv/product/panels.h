// How drivers lay out the operand that a Product takes vectors of.
#pragma once

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu {

// Even sets of at most `most` channels. Where there are several, each is whole cache lines of
// floats, so that only the last can end in a narrow register tile.
inline Chunks channel_sets(Index channels, Index most, int lanes) {
  return {channels, most, channels > most ? std::max(lanes, 16) : lanes};
}

// `depth` rows of `width` values. Cut into panels as wide as a register tile, they are read in the
// order of memory. Rows that tiles do not divide stay whole.
struct Panels {
  Index width = 0, count = 0, apart = 0;

  Panels() = default;
  template <class Real>
  Panels(const Kernels<Real>& kernels, Index whole_width, Index depth) {
    const Index tile = kernels.product_vectors * kernels.lanes;
    width = whole_width % tile == 0 ? tile : whole_width;
    count = whole_width / width;
    apart = width * depth;
  }

  // `product`, whose `b_step` counts rows, with its `b` in this layout.
  template <class Real>
  Product<Real> read_by(Product<Real> product) const {
    product.b_step *= width;
    product.b_panel = count > 1 ? apart : 0;
    product.by_strips = count > 1;
    return product;
  }
};

}  // namespace dilconv::cpu
