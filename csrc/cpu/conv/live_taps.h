// Which taps of a block's outputs miss the padding, in the forms that kernels take.
#pragma once

#include <vector>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"

namespace dilconv::cpu {

// Neighbouring output slots of one axis, and the taps that they need.
struct Span {
  Range slots, taps;
};

// The block's outputs along `axis`, cut wherever the live taps change.
std::vector<Span> live_spans(const Conv& conv, const Block& block, int axis);

// A row cut into tiles of at most `most` outputs, evenly in multiples of `multiple`. A tile's taps
// are those that any of its outputs needs.
std::vector<Span> row_tiles(const Conv& conv, const Block& block, Index most, Index multiple);

// Walks a block's outputs about `depth` at a time, and calls visit(tap, segments) for each tap
// with the stretches of them in which it is live: `a` is the first input cell, `b` the first
// output cell. `visit` may change the segments.
void for_each_live_stretch(const Conv& conv, const Block& block, Index depth,
                           const std::function<void(Index, std::vector<Segment>&)>& visit);

// Runs a product whose segments are equally deep, at most `longest` of its reduction at a time.
// Its scaling waits for the last of them.
template <class Real>
void multiply_in_stages(const Multiplier<Real>& multiplier, Product<Real> product,
                        const std::vector<Segment>& segments, Index longest) {
  const auto count = static_cast<Index>(segments.size());
  const bool short_enough = count == 0 || count * segments[0].depth <= longest;
  const Index stage = short_enough ? count : std::max<Index>(1, longest / segments[0].depth);
  const TileScaling<Real>* const scaling = product.scaling;
  Index done = 0;
  do {
    product.scaling = done + stage >= count ? scaling : nullptr;
    product.segments = segments.data() + done;
    product.segment_count = std::min(stage, count - done);
    multiplier.multiply(product);
    product.accumulate = true;
  } while ((done += stage) < count);
}

}  // namespace dilconv::cpu
