// The vector kernels that convolution drivers call: one table per instruction set and Real, the
// type that sums are kept in. Kernels never allocate, throw or choose.
#pragma once

#include <span>

#include "core/conv_problem.h"
#include "core/plan.h"
#include "cpu/runtime/lookahead.h"
#include "cpu/targets/dispatch.h"

namespace dilconv::cpu {

// Pairs staged[r * pitch + c] with tensor[r * row_stride + c * column_stride].
struct Patch {
  Index rows, columns;
  Index row_stride, column_stride;
  Index pitch;
  bool fill;       // a load zeroes the rest of each row's last vector
  Index next = 0;  // in the tensor, from this patch to the one that follows
};

// A stretch of a reduction: where it starts in either operand, and its length.
struct Segment {
  Index a, b, depth;
};

// Where a row of `a` starts, and the row of `c` that it feeds.
struct RowPair {
  Index a, c;
};

// clamp(scale * sum + side_scale * side + bias), or with `side_last` the side term added to the
// clamp of the rest.
template <class Real>
struct Scaling {
  const Real* scales;  // per channel, or null for `scale`
  const Real* bias;    // per channel, or null
  Real scale, side_scale;
  Real lowest, highest;
  bool integer_sums;  // they hold int32
  bool side_last = false;
};

// A Scaling that a product applies to its registers, as it stores them in the output itself.
template <class Real>
struct TileScaling {
  Scaling<Real> scaling;
  bool clamps, adds_side;
  std::uintptr_t side_distance;  // in bytes, from an output to its side input
  Index first_channel = 0;       // of the product's first column or row
  bool channel_per_row = false;
};

// c[r][v] (+)= the sum over segments s and k < s.depth of
//   a[r * a_row + s.a + k * a_step] * vector v of b[s.b + k * b_step].
template <class Real>
struct Product {
  const Real* a = nullptr;
  const Real* b = nullptr;
  Real* c = nullptr;
  Index rows = 0, vectors = 0;
  Index a_row = 0, a_step = 0, b_step = 0, c_row = 0;
  const RowPair* row_pairs = nullptr;  // if not null, in place of `a_row` and `c_row`
  const Segment* segments = nullptr;
  Index segment_count = 0;
  bool accumulate = false;
  const Real* start = nullptr;  // otherwise, for integers: a row to add to each, if not null
  Lookahead* lookahead = nullptr;
  const TileScaling<Real>* scaling = nullptr;  // only for Kernels::plain
  // If not 0, `b` is cut into panels as wide as a register tile, which lie this far apart.
  Index b_panel = 0;
  // Whether a strip of rows meets all of `b` before the next starts, so that `a` and `c` are gone
  // through once, along their rows. Otherwise a panel of `b` meets all rows.
  bool by_strips = false;
  // Only for Kernels::plain: so many lanes of a row's last vector lie past the end of `c`.
  Index missing_lanes = 0;
  // So many such products, whose operands lie this far apart. It takes no `missing_lanes`.
  Index repeats = 1, a_repeat = 0, b_repeat = 0, c_repeat = 0;
};

constexpr int kProductRows = 6;

// sums[i][j] += a[i * a_row + s.a + k] * b[j * b_row + s.b + k] over segments s and k < s.depth.
// Each sum is a vector, whose lanes are still to be added up.
template <class Real>
struct RowProducts {
  const Real* a;
  const Real* b;
  Real* sums;
  Index a_rows, b_rows;
  Index a_row, b_row;
  const Segment* segments;
  Index segment_count;
  Lookahead* lookahead;
};

// A Prologue on the values of a staged Patch, whose neighbours in the buffer keep their values.
template <class Real>
struct InputTransform {
  // From the patch's first channel on. Any may be null, but the first two only together.
  const Real *scale, *shift, *centre, *slopes, *gains;
  bool channel_per_row;  // otherwise per column
  Activation activation;
  Real slope;
};

// A Scaling of staged sums, on rows of whole vectors.
template <class Real>
struct Affine {
  Real* values;
  const Real* side;  // laid out as `values`; may be null
  Index rows, columns, pitch;
  Index first_channel;
  bool channel_per_row;  // otherwise per column
  Scaling<Real> scaling;
};

// The whole epilogue and the store in one pass, for tensors that share their strides and have their
// channels adjacent.
template <class Real>
struct Finish {
  void* output;
  const void* side;     // may be null
  void* preactivation;  // may be null
  Scaling<Real> scaling;
  Activation activation;
  Real slope;

  bool only_scales() const { return !preactivation && activation == Activation::none; }
};

// Evenly spaced cells of such tensors. `offset` is that of the first cell's channel 0.
struct Cells {
  Index offset, step, count;
};

constexpr int kDepthwiseCells = 8;

// Up to kDepthwiseCells outputs of a row.
struct DepthwiseTile {
  Index input, output;  // from the row's
  Range slots;          // if they are neighbours; otherwise only the count holds
  Range live;           // the taps that any neighbour needs, or a sub-grid's inputs that exist
};

// How a tile's outputs lie: side by side, or along one sub-grid for a row of that many taps.
enum DepthwiseForm { kNeighbours, kSliding3, kSliding5, kSliding7, kDepthwiseForms };

// One output position of an outer axis. Its input and weight offsets are at its first live tap.
struct DepthwiseLine {
  Index input, output, weight, taps;
};

// The rows of a block: each sample's, at each pair of lines.
template <class Real>
struct DepthwiseRows {
  const Real* input;
  Real* weight;
  Real* output;
  Index samples, input_sample, output_sample;
  std::span<const DepthwiseLine> lines[2];
  Index input_step[kAxes], weight_step[kAxes];  // per tap
  Index input_cell, output_cell;                // between a tile's outputs
  bool fetches_next_row;
  // At least a vector of adjacent channels. The last vector overlaps the one before it.
  Range channels;
  Index weight_vector;
  std::span<const DepthwiseTile> tiles;
  const Range* live_slots;  // per tap along the row
  // With neither, sums are stored as they are. With both, the Finish adds only its activation.
  const TileScaling<Real>* scaling;
  const Finish<Real>* finish;
  Lookahead* lookahead;
};

// A multiplication that takes `channels` narrow values per 32-bit word, in place of one Real.
template <class Real>
struct Multiplier {
  int channels = 1;
  bool integer_sums = false;
  bool unsigned_a = false;  // `a` is held plus 128
  void (*multiply)(const Product<Real>&) = nullptr;
  // Adds 128 to each byte of `count` words. Only with `unsigned_a`.
  void (*make_unsigned)(Real* words, Index count) = nullptr;
  // Turns each row of `columns` values into words, in place.
  void (*pack_columns)(Real* values, Index rows, Index columns, Index pitch) = nullptr;
  // Writes `width` words, from `rows` <= channels rows of values `pitch` apart and zeros after.
  void (*pack_rows)(const Real* values, Index rows, Index pitch, Real* words,
                    Index width) = nullptr;
};

// The arguments of kernels that only one algorithm calls are defined in its folder.
template <class Real>
struct InnerProducts;
template <class Real>
struct Gather;
template <class Real>
struct ScatterAdd;
template <class Real>
struct LaneProduct;
template <class Real>
struct Regrouping;

constexpr int kStoredTypes = static_cast<int>(DType::int8) + 1;

template <class Real>
struct Kernels {
  int lanes = 0;
  int product_vectors = 0;  // the width of the product's register tile
  int row_tile = 0;         // the side of the register tile of row_products

  // By DType.
  void (*load[kStoredTypes])(const void* tensor, Real* staged, const Patch&) = {};
  void (*store[kStoredTypes])(void* tensor, const Real* staged, const Patch&) = {};
  void (*finish[kStoredTypes])(const Finish<Real>&, const Real* sums, Index pitch, Cells,
                               Range channels) = {};

  // `bfloat16_dot` and `int8_dot` need processor extensions.
  Multiplier<Real> plain, bfloat16_dot, int8_dot, int8_pairs;
  void (*row_products)(const RowProducts<Real>&) = nullptr;
  void (*dot_matrices)(const InnerProducts<Real>&) = nullptr;
  void (*gather)(const Gather<Real>&) = nullptr;
  void (*scatter_add)(const ScatterAdd<Real>&) = nullptr;
  void (*multiply_lanes)(const LaneProduct<Real>&) = nullptr;
  void (*regroup)(const Regrouping<Real>&) = nullptr;
  // By whether it is the weight gradient's, then by form.
  void (*depthwise[2][kDepthwiseForms])(const DepthwiseRows<Real>&) = {};

  void (*transform_input)(const InputTransform<Real>&, Real* staged, const Patch&) = nullptr;

  // For Moments, by whether the values are planar. float only.
  void (*add_moments[2])(std::pair<double, double>* sums, const float* values, Index cells,
                         Index step, Index channels) = {};

  // Counts are multiples of `lanes` from here on.
  void (*affine)(const Affine<Real>&) = nullptr;
  void (*activate)(Activation, Real slope, Real* values, Index count) = nullptr;
  void (*activate_rows)(Activation, Real slope, Real* values, Index rows, Index pitch,
                        Index count) = nullptr;
  // sums[c] += values[r * pitch + c] over the rows, for c < count.
  void (*add_rows)(Real* sums, const Real* values, Index rows, Index pitch, Index count) = nullptr;
  void (*zero)(Real* values, Index rows, Index pitch, Index count) = nullptr;  // any count
};

DILCONV_IN_EACH_TARGET(template <class Real> const Kernels<Real>& kernels())

template <class Real>
const Kernels<Real>& kernels_for(Isa isa) {
  return DILCONV_ON_TARGET(isa, kernels<Real>());
}

}  // namespace dilconv::cpu
