// The cost model: cycles on one core that issues two vector multiply-adds a cycle.
// Its coefficients, here and in the drivers, are fitted to timings. Only the ranking of plans
// matters, so one set serves every processor, but for what a slow level 3 cache changes.
#pragma once

#include <algorithm>
#include <cmath>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"
#include "cpu/runtime/caches.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/threads.h"

namespace dilconv::cpu {

constexpr double kCyclesPerSecond = 3.5e9;
constexpr double kKiB = 1024, kMiB = 1024 * kKiB;
constexpr double kBlockCycles = 1700;         // setting a block up
constexpr double kForkCycles = 6000;          // one round of tasks on two threads
constexpr double kCrossingCycles = 2.0 / 64;  // for a byte that moves from one core to another

// The threads worth waking for this many multiply-adds.
inline int workers_for(const Conv& conv, const Settings& settings) {
  const double per_output = conv.in_channels * static_cast<double>(conv.taps()) + 64;
  // Reading a weight takes as long as multiplying a few positions by it.
  const double work = (conv.outputs() + 3) * conv.groups * conv.out_channels * per_output;
  return workers_worth_waking(work, settings.threads);
}

// Elapsed cycles when `tasks` equal tasks share `cycles` of work.
inline double elapsed(double cycles, double tasks, int workers) {
  const double fork = workers > 1 && tasks > 1 ? kForkCycles * (0.9 + workers / 20.0) : 0;
  return cycles / tasks * std::ceil(tasks / workers) + fork;
}

// For one vector multiply-add.
template <class Real>
double multiply_add_cycles(const Kernels<Real>& kernels) {
  return kernels.lanes * sizeof(Real) == 64 && halves_wide_vectors() ? 1 : 0.5;
}

// One call of Multiplier::multiply.
template <class Real>
double product_cycles(const Kernels<Real>& kernels, double rows, double columns, double depth,
                      double segments) {
  const double vectors = std::ceil(columns / kernels.lanes);
  const double row_tiles = std::ceil(rows / kProductRows);
  const double column_tiles = std::ceil(vectors / kernels.product_vectors);
  const double r = rows / row_tiles, v = vectors / column_tiles;
  const double busy = r * v * multiply_add_cycles(kernels);
  const double step = busy + 0.4 + 0.42 * std::max(0.0, 5 - busy);
  return 68 + row_tiles * column_tiles * (step * depth + 4 * segments + 25 + 0.92 * r * v);
}

// Staging one tensor's blocks, `channels` at a time, per such set of channels.
template <class Real>
double copy_cycles(const Kernels<Real>& kernels, const Conv& conv, const Strides& strides,
                   const Traffic& traffic, double channels, bool staged_planar) {
  const double lanes = kernels.lanes;
  const double along = std::ceil(traffic.run / lanes), across = std::ceil(channels / lanes);
  const bool planar = is_planar(strides);
  const double vectors = planar != staged_planar ? 3.4 * along * across * lanes
                         : planar                ? 1.8 * along * channels
                                                 : 1.3 * traffic.run * across;
  const double gap = planar ? traffic.step * strides.spatial[2] : 1;
  const double picking = gap == 1 ? 0 : along * channels * (gap == 2 ? 1.8 : lanes);
  const double bytes = element_size(conv.dtype);
  // Each separate stretch of memory costs some lines more than its length.
  const double cell_bytes = channels * bytes, apart = traffic.step * strides.spatial[2] * bytes;
  const double stretches = planar ? channels : apart > cell_bytes + 64 ? traffic.run : 1;
  const double moved = traffic.run * (planar          ? cell_bytes * std::min(gap, 4.0)
                                      : stretches > 1 ? cell_bytes
                                                      : std::max(apart, cell_bytes));
  const double tensor_bytes = std::abs(strides.batch) * bytes * conv.batch;
  const double per_line = 0.63 + 1.1 * 64 * cycles_per_byte(conv.caches, tensor_bytes);
  return traffic.cells / traffic.run *
         (65 + vectors + picking + per_line * (moved / 64 + 1.4 * stretches));
}

// For BlockLimits. A channels-first run is a separate stretch of memory for every channel.
inline double run_overhead(const Conv& conv) {
  return is_planar(conv.input) || is_planar(conv.output) ? 24 : 8;
}

// What a block's outputs move, given the Blocking of conv.windows().
inline Traffic upsampled_traffic(const Conv& conv, const Blocking& blocking) {
  return {conv.outputs(), blocking.output_traffic().run * conv.upsampling(2), 1};
}

// What is left of a copy's cycles when the tensor is used in place: its memory still has to move.
constexpr double kInPlaceShare = 0.4;

// The share of its copy_cycles that a tensor costs a driver that wants views. Only pointwise
// problems are sure to get them.
inline double viewed_share(const Conv& conv, const Strides& strides, bool wants_view) {
  const bool pointwise = conv.taps() == 1 && conv.input_cells() == conv.output_cells();
  return wants_view && pointwise && conv.holds_vectors(strides) ? kInPlaceShare : 1;
}

// Staging a whole weight once.
template <class Real>
double weight_cycles(const Kernels<Real>& kernels, const Conv& conv) {
  return 17 * conv.groups * conv.taps() * conv.in_channels *
         ceil_div(conv.out_channels, kernels.lanes);
}

}  // namespace dilconv::cpu
