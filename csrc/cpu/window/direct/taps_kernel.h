// Pools with a window's taps in the lanes: one output in each of kPoolBlock entries at a time. For
// float32, one channel, and taps that are adjacent along the width, as in a whole-map window.
#pragma once

#include "cpu/window/direct/partial_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET::window {

// Leaves the window's result in every lane.
template <int kDistance = kLanes<float> / 2, Pooling kPooling>
DILCONV_INLINE Partial<kPooling> merge_lanes(Partial<kPooling> part) {
  if constexpr (kDistance == 0) {
    return part;
  } else {
    Partial<kPooling> other{shuffle<SwapLanes<kDistance>>(part.value, part.value),
                            shuffle<SwapLanes<kDistance>>(part.cell, part.cell)};
    if constexpr (Partial<kPooling>::kLocates) {
      const Ints later = other.cell < part.cell;
      const Partial<kPooling> first{later ? other.value : part.value,
                                    later ? other.cell : part.cell};
      other = {later ? part.value : other.value, later ? part.cell : other.cell};
      part = first;
    }
    part.add(other.value, other.cell);
    return merge_lanes<kDistance / 2>(part);
  }
}

// A sum moves on to a double after this many vectors, so that its error stays that of a short one.
constexpr int kMostChainedVectors = 64;

template <Pooling kPooling>
void pool_taps(const Pool& pool, const PoolTile& given) {
  using Part = Partial<kPooling>;
  constexpr int kStep = kLanes<float>;
  const PoolTile tile = given;
  const Index input_cells = pool.input_cells(), output_cells = pool.output_cells();
  const Index width = pool.width().output;

  const auto pool_output = [&](Index entry, Reach line, Reach output, Index at) {
    const std::int32_t* const rows = tile.rows + line.first;
    Index entries[kPoolBlock];  // the last may repeat
    const float* operands[kPoolBlock];
    Part parts[kPoolBlock];
    double totals[kPoolBlock]{};
    DILCONV_UNROLL
    for (int e = 0; e < kPoolBlock; ++e) {
      entries[e] = std::min(entry + e, tile.entries.end - 1);
      operands[e] = static_cast<const float*>(tile.operand) + entries[e] * input_cells;
      parts[e] = Part::starting_at(splat(line.count && output.count ? *rows + output.first : -1));
    }
    const int rest = output.count % kStep;
    for (int r = 0, chained = 0; r < line.count; ++r) {
      std::int32_t cell = rows[r] + output.first;
      for (const std::int32_t end = cell + output.count - rest; cell < end; cell += kStep) {
        DILCONV_UNROLL
        for (int e = 0; e < kPoolBlock; ++e) {
          parts[e].add(in_register(load(operands[e] + cell)), lane_numbers() + cell);
        }
        if (!Part::kSums || ++chained < kMostChainedVectors) continue;
        chained = 0;
        DILCONV_UNROLL
        for (int e = 0; e < kPoolBlock; ++e) {
          totals[e] += sum_lanes(parts[e].value);
          parts[e].value = Floats{};
        }
      }
      if (rest == 0) continue;
      DILCONV_UNROLL
      for (int e = 0; e < kPoolBlock; ++e) {
        const Floats tap = load(operands[e] + cell, rest);
        parts[e].add(lane_numbers() < rest ? tap : splat(Part::kIdentity), lane_numbers() + cell);
      }
    }
    DILCONV_UNROLL
    for (int e = 0; e < kPoolBlock; ++e) {
      Part part = merge_lanes(parts[e]);
      if constexpr (Part::kSums) part.value += static_cast<float>(totals[e]);
      part.finish(splat(line.divisor * output.divisor), pool.reciprocal,
                  static_cast<const float*>(tile.init));
      static_cast<float*>(tile.result)[entries[e] * output_cells + at] = part.value[0];
      if constexpr (Part::kLocates) tile.indices[entries[e] * output_cells + at] = part.cell[0];
    }
  };

  for (Index entry = tile.entries.begin; entry < tile.entries.end; entry += kPoolBlock) {
    for (Index l = 0; l < tile.lines.size(); ++l) {
      const Index first = (tile.lines.begin + l) * width + tile.outputs.begin;
      for (Index o = 0; o < tile.outputs.size(); ++o) {
        pool_output(entry, tile.line_reaches[l], tile.output_reaches[o], first + o);
      }
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::window
