// A convolution on a short run of frames, read where they lie in their rings.
//
// A register tile is frames by vectors of output channels: input elements are broadcast against
// rows of one panel of weights. It is 6 frames high, or 8 where it is narrow, so that there are
// always enough independent sums; a lower tile gets them by dealing its depth out among several.
// Results are not padded, so a last vector may be partial.
#pragma once

#include "cpu/simd/convert.h"
#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::DILCONV_TARGET::streaming {

using stream::Product;
using stream::Segment;

constexpr int kPanelVectors = kVectorRegisters / 8;
constexpr int kMostTileRows = 8;
// A sweep ends once it is this deep, which keeps its weights near the core and its rounding short.
constexpr Index kSweepDepth = 256;
// A shorter segment does not repay the adding up of its shares.
constexpr Index kShortestShared = 16;

constexpr int tile_rows(int vectors) { return 2 * vectors > kPanelVectors ? 6 : kMostTileRows; }

// Some of a product's segments against one panel, for all rows.
template <class Real>
struct Sweep {
  const Rows* taps;
  const Segment *segments, *segments_end;
  const Real* weights;
  const Real* bias;  // may be null
  Rows addend;       // likewise; the result itself after the first sweep
  Real* result;
  Index result_step;
  int last_lanes;
  // The tiles share out the fetching of the next sweep's weights.
  const char* ahead;
  Index ahead_step;
};

template <int Height, int Vectors, class Real>
DILCONV_INLINE void add_products(Vec<Real> (&sums)[Height][Vectors], const Real* const (&a)[Height],
                                 Index k, const Real* weights) {
  Vec<Real> row[Vectors];
  DILCONV_UNROLL
  for (int v = 0; v < Vectors; ++v) row[v] = in_register(load(weights + v * kLanes<Real>));
  DILCONV_UNROLL
  for (int r = 0; r < Height; ++r) {
    const Vec<Real> value = splat(a[r][k]);
    DILCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = multiply_add(value, row[v], sums[r][v]);
    }
  }
}

// Adds as much of the depth as makes equal shares, and returns how much that is.
template <int Shares, int Height, int Vectors, class Real>
DILCONV_INLINE Index add_shares(Vec<Real> (&sums)[Height][Vectors], const Real* const (&a)[Height],
                                Index depth, const Real* weights) {
  Vec<Real> shares[Shares][Height][Vectors] = {};
  Index k = 0;
  for (; k + Shares <= depth; k += Shares) {
    DILCONV_UNROLL
    for (int s = 0; s < Shares; ++s, weights += Vectors * kLanes<Real>) {
      add_products(shares[s], a, k + s, weights);
    }
  }
  DILCONV_UNROLL
  for (int i = 0; i < Shares * Height * Vectors; ++i) {
    const int r = i / Vectors % Height, v = i % Vectors;
    sums[r][v] += shares[i / (Height * Vectors)][r][v];
  }
  return k;
}

template <bool Adds, class V, class Element, class... Count>
DILCONV_INLINE void transfer_vector(V& sum, Element* at, Count... count) {
  if constexpr (Adds) {
    sum += load(at, count...);
  } else {
    store(at, sum, count...);
  }
}

// Adds rows of memory to a tile, or stores the tile in them.
template <bool Adds, class V, int Height, int Vectors, class Element>
DILCONV_INLINE void transfer_tile(V (&sums)[Height][Vectors], Element* at, Index step,
                                  int last_lanes) {
  constexpr int kWidth = kLanes<LaneOf<V>>, kLast = Vectors - 1;
  DILCONV_UNROLL
  for (int r = 0; r < Height; ++r) {
    DILCONV_UNROLL
    for (int v = 0; v < kLast; ++v) transfer_vector<Adds>(sums[r][v], at + r * step + v * kWidth);
  }
  at += kLast * kWidth;
  if (last_lanes == kWidth) {
    DILCONV_UNROLL
    for (int r = 0; r < Height; ++r) transfer_vector<Adds>(sums[r][kLast], at + r * step);
  } else {
    DILCONV_UNROLL
    for (int r = 0; r < Height; ++r)
      transfer_vector<Adds>(sums[r][kLast], at + r * step, last_lanes);
  }
}

template <class Real, int Height, int Vectors>
void sweep_tiles(Sweep<Real>& sweep, Index row, Index end) {
  constexpr int kWidth = Vectors * kLanes<Real>;
  const Index ahead_step = sweep.ahead_step;
  constexpr int kShares = Height * Vectors <= 2 ? 4 : Height * Vectors <= 4 ? 2 : 1;
  for (; row < end; row += Height) {
    Vec<Real> sums[Height][Vectors];
    DILCONV_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec<Real> start = sweep.bias ? load(sweep.bias + v * kLanes<Real>) : Vec<Real>{};
      DILCONV_UNROLL
      for (int r = 0; r < Height; ++r) sums[r][v] = start;
    }
    const Real* weights = sweep.weights;
    const char* ahead = sweep.ahead;
    for (const Segment* segment = sweep.segments; segment != sweep.segments_end; ++segment) {
      const Rows tap = sweep.taps[segment->tap];
      const Real* a[Height];
      a[0] = static_cast<const Real*>(tap.data) + row * tap.step + segment->offset;
      DILCONV_UNROLL
      for (int r = 1; r < Height; ++r) a[r] = a[r - 1] + tap.step;
      const Index depth = segment->depth;
      Index k = 0;
      if constexpr (kShares > 1) {
        if (depth >= kShortestShared) {
          k = add_shares<kShares>(sums, a, depth, weights);
          weights += k * kWidth;
        }
      }
      // Unrolled, this makes GCC spill a sum.
      for (; k < depth; ++k, weights += kWidth) {
        if constexpr (Vectors == kPanelVectors) {
          __builtin_prefetch(ahead, 0, 2);
          ahead += ahead_step;
        }
        add_products(sums, a, k, weights);
      }
    }
    sweep.ahead = ahead;

    const Index step = sweep.result_step;
    const int last_lanes = sweep.last_lanes;
    const Rows addend = sweep.addend;
    if (addend.data) {
      const Real* at = static_cast<const Real*>(addend.data) + row * addend.step;
      transfer_tile<true>(sums, at, addend.step, last_lanes);
    }
    transfer_tile<false>(sums, sweep.result + row * step, step, last_lanes);
  }
}

template <class Real, int... Tile>
constexpr auto tile_table(std::integer_sequence<int, Tile...>) {
  return std::array{
      sweep_tiles<Real, std::min(Tile % kMostTileRows + 1, tile_rows(Tile / kMostTileRows + 1)),
                  Tile / kMostTileRows + 1>...};
}

template <class Real>
void multiply(const Product& product) {
  static constexpr auto kTiles =
      tile_table<Real>(std::make_integer_sequence<int, kMostTileRows * kPanelVectors>{});
  constexpr int kPanel = kPanelVectors * kLanes<Real>;
  const Real* weights = static_cast<const Real*>(product.weights.data);
  const Segment* const end = product.segments.data() + product.segments.size();
  const auto rows = static_cast<unsigned>(product.rows);

  for (Index column = 0; column < product.weights.columns; column += kPanel) {
    const int columns = std::min<Index>(kPanel, product.weights.columns - column);
    const int vectors = (columns + kLanes<Real> - 1) / kLanes<Real>, width = vectors * kLanes<Real>;
    // The fewest tiles, with heights that differ by at most 1.
    const unsigned tiles = (rows + tile_rows(vectors) - 1) / tile_rows(vectors);
    const unsigned height = rows / tiles, in_taller = rows % tiles * (height + 1);
    const auto* const kernel = &kTiles[(vectors - 1) * kMostTileRows + height - 1];

    Sweep<Real> sweep;
    sweep.taps = product.taps;
    sweep.segments_end = product.segments.data();
    sweep.bias = weights;
    sweep.result = static_cast<Real*>(product.result.data) + column;
    sweep.addend = product.side;
    if (product.side.data) sweep.addend.data = static_cast<Real*>(product.side.data) + column;
    sweep.result_step = product.result.step;
    sweep.last_lanes = columns - (vectors - 1) * kLanes<Real>;
    sweep.ahead_step = (width * unsigned{sizeof(Real)} + tiles - 1) / tiles;
    weights += width;
    do {
      sweep.weights = weights;
      sweep.segments = sweep.segments_end;
      Index depth = 0;
      while (sweep.segments_end != end && depth < kSweepDepth) depth += sweep.segments_end++->depth;
      weights += depth * width;
      sweep.ahead = reinterpret_cast<const char*>(weights);
      if (in_taller > 0) kernel[1](sweep, 0, in_taller);
      kernel[0](sweep, in_taller, rows);
      sweep.bias = nullptr;
      sweep.addend = {sweep.result, sweep.result_step};
    } while (sweep.segments_end != end);
  }
}

// One vector of channels, of which `count` are wanted if it is given. `pitch` is its panel's width.
template <int Height, class Real, class... Count>
DILCONV_INLINE void depthwise_tile(const Product& product, const Real* weights, Index pitch,
                                   Index row, Index column, Count... count) {
  Vec<Real> sums[Height];
  DILCONV_UNROLL
  for (int r = 0; r < Height; ++r) sums[r] = load(weights);
  for (const Segment& segment : product.segments) {
    const Rows tap = product.taps[segment.tap];
    const Real* a = static_cast<const Real*>(tap.data) + row * tap.step + segment.offset + column;
    const Vec<Real> weight = load(weights += pitch);
    DILCONV_UNROLL
    for (int r = 0; r < Height; ++r, a += tap.step) {
      sums[r] = multiply_add(load(a, count...), weight, sums[r]);
    }
  }
  const Index step = product.result.step;
  Real* const result = static_cast<Real*>(product.result.data) + row * step + column;
  DILCONV_UNROLL
  for (int r = 0; r < Height; ++r) store(result + r * step, sums[r], count...);
}

template <int Height, class Real>
void depthwise_rows(const Product& product, Index row) {
  constexpr Index kPanel = kPanelVectors * kLanes<Real>;
  const auto [data, depth, columns] = product.weights;
  for (Index column = 0; column < columns; column += kLanes<Real>) {
    const Index first = column / kPanel * kPanel;
    const Index pitch = std::min(kPanel, round_up(columns - first, kLanes<Real>));
    const Real* weights = static_cast<const Real*>(data) + first * (depth + 1) + column - first;
    if (columns - column >= kLanes<Real>) {
      depthwise_tile<Height>(product, weights, pitch, row, column);
    } else {
      depthwise_tile<Height>(product, weights, pitch, row, column, int(columns - column));
    }
  }
}

template <class Real>
void multiply_depthwise(const Product& product) {
  Index row = 0;
  for (; row + 4 <= product.rows; row += 4) depthwise_rows<4, Real>(product, row);
  for (; row < product.rows; ++row) depthwise_rows<1, Real>(product, row);
}

}  // namespace dilconv::cpu::DILCONV_TARGET::streaming
