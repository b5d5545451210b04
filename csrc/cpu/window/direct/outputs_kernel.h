// Pools with a line's outputs in the lanes: one vector in each of kPoolBlock entries at a time,
// which share their masks. For float32, one channel, and a base dilation of 1, or of 2 at stride 1.
//
// A tap is loaded whole, past the row's ends too, and its lanes outside the row are masked. Only
// near the ends of the tensor are lanes fetched singly.
#pragma once

#include "cpu/window/direct/partial_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET::window {

// Every third lane of three vectors, in two steps.
template <bool kLastStep>
struct EveryThird {
  static constexpr int source(int lane) {
    if (3 * lane < 2 * kLanes<float>) return kLastStep ? lane : 3 * lane;
    return kLastStep ? 3 * lane - kLanes<float> : lane;
  }
};

struct Twice {
  static constexpr int source(int lane) { return lane / 2; }
};

// Beside the strides 1 to kLongestVectorStride: a base dilation of 2, and any geometry lane by
// lane.
constexpr int kHalfStride = -1, kAnyStride = -2;

// Every kStride-th element, in OutputOrder where there is one.
template <int kStride, class T>
DILCONV_INLINE Vec<T> load_strided(const T* source) {
  constexpr int kStep = kLanes<T>;
  using V = Vec<T>;
  if constexpr (kStride == 1) {
    return load_raw<V>(source);
  } else if constexpr (kStride == kHalfStride) {
    return shuffle<Twice>(load_raw<V>(source), V{});
  } else if constexpr (kStride == 3) {
    const V most = shuffle<EveryThird<false>>(load_raw<V>(source), load_raw<V>(source + kStep));
    return shuffle<EveryThird<true>>(most, load_raw<V>(source + 2 * kStep));
  } else {
    return shuffle<EvenInGroups>(load_strided<kStride / 2>(source),
                                 load_strided<kStride / 2>(source + kStride / 2 * kStep));
  }
}

// The windows of one vector of outputs.
struct VectorWindows {
  const float* entries[kPoolBlock];
  const std::int32_t* rows;
  int row_count;
  // Along the width, in positions: a tap is live below `limit` and on a multiple of `base`.
  std::int32_t origin, stride, taps, dilation, base;
  std::uint32_t limit;
};

[[gnu::noinline]] inline Floats load_live_lanes(const float* row, Ints positions, Ints live,
                                                int base) {
  Floats tap{};
  for (int i = 0; i < kLanes<float>; ++i) tap[i] = live[i] ? row[positions[i] >> (base - 1)] : 0;
  return tap;
}

template <int kStride, Pooling kPooling>
DILCONV_INLINE void fold_outputs(Partial<kPooling> (&parts)[kPoolBlock], const VectorWindows& w) {
  using Part = Partial<kPooling>;
  constexpr bool kReordered = kStride == 2 || kStride == 4;
  Ints first_positions = lane_numbers() * (kStride >= 0 ? kStride : w.stride);
  if constexpr (kReordered) {
    static constexpr auto kCounting = [] {
      std::array<std::int32_t, kStride * kLanes<float>> numbers{};
      for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = i;
      return numbers;
    }();
    first_positions = load_strided<kStride>(kCounting.data());
  }
  first_positions += w.origin;
  const auto is_live = [&](Ints positions) {
    const Ints inside = (Words)positions < w.limit;
    return kStride >= 0 ? inside : inside & ((positions & (w.base - 1)) == 0);
  };

  Ints first_cell = splat(-1);
  for (int t = w.taps - 1; Part::kLocates && w.row_count > 0 && t >= 0; --t) {
    const Ints positions = first_positions + t * w.dilation;
    first_cell = is_live(positions) ? positions + w.rows[0] : first_cell;
  }
  DILCONV_UNROLL
  for (Part& part : parts) part = Part::starting_at(first_cell);

  for (int r = 0; r < w.row_count; ++r) {
    const std::int32_t row = w.rows[r];
    Ints positions = first_positions;
    for (int t = 0, at = w.origin; t < w.taps; ++t, at += w.dilation, positions += w.dilation) {
      const Ints live = is_live(positions);
      const Index cell = row + (kStride == kHalfStride ? (at + 1) >> 1 : at);
      DILCONV_UNROLL
      for (int e = 0; e < kPoolBlock; ++e) {
        Floats tap;
        if constexpr (kStride == kAnyStride) {
          tap = load_live_lanes(w.entries[e] + row, positions, live, w.base);
        } else {
          tap = load_strided<kStride>(w.entries[e] + cell);
        }
        parts[e].add(live ? tap : splat(Part::kIdentity), positions + row);
      }
    }
  }
  if constexpr (kReordered) {
    DILCONV_UNROLL
    for (Part& part : parts) {
      part = {shuffle<OutputOrder<kStride>>(part.value, part.value),
              shuffle<OutputOrder<kStride>>(part.cell, part.cell)};
    }
  }
}

// Tally::at for a vector of outputs.
DILCONV_INLINE Floats tally_lanes(const Tally& tally, Index first_output) {
  Ints positions = (lane_numbers() + std::int32_t(first_output)) * std::int32_t(tally.stride) +
                   std::int32_t(tally.origin);
  Ints count{};
  for (Index t = 0; t < tally.taps; ++t, positions += std::int32_t(tally.dilation)) {
    count -= (Words)positions < std::uint32_t(tally.limit);
  }
  return __builtin_convertvector(count > 0 ? count : splat(1), Floats);
}

// Only a sum takes a base dilation.
template <Pooling kPooling>
void pool_outputs(const Pool& pool, const PoolTile& given) {
  constexpr int kStep = kLanes<float>;
  constexpr bool kSums = kPooling == Pooling::sum;
  const PoolTile tile = given;
  const WindowAxis axis = pool.width();
  const Index input_cells = pool.input_cells(), output_cells = pool.output_cells();
  const int stride = axis.base > 1 ? kHalfStride : static_cast<int>(axis.stride);
  VectorWindows w{};
  w.stride = axis.stride, w.taps = axis.taps, w.dilation = axis.dilation, w.base = axis.base;
  w.limit = (axis.input - 1) * axis.base + 1;
  // A vector's loads end this many positions after its origin, at most.
  const Index extent =
      (axis.taps - 1) * axis.dilation + std::max(axis.stride, axis.base) * kStep + 1;
  // The tile's outputs are adjacent, so a vector may spill into those that are written later.
  const Index tile_end = (tile.lines.end - 1) * axis.output + tile.outputs.end;

  for (Index entry = tile.entries.begin; entry < tile.entries.end; entry += kPoolBlock) {
    Index entries[kPoolBlock];  // the last may repeat
    for (int e = 0; e < kPoolBlock; ++e) {
      entries[e] = std::min(entry + e, tile.entries.end - 1);
      w.entries[e] = static_cast<const float*>(tile.operand) + entries[e] * input_cells;
    }
    const Range tensor{-entry * input_cells,
                       (pool.entries - entries[kPoolBlock - 1]) * input_cells};
    for (Index l = tile.lines.begin; l < tile.lines.end; ++l) {
      const Reach line = tile.line_reaches[l - tile.lines.begin];
      w.rows = tile.rows + line.first, w.row_count = line.count;
      const Range rows = line.count ? Range{w.rows[0], w.rows[line.count - 1]} : Range{};
      for (Index o = tile.outputs.begin; o < tile.outputs.end; o += kStep) {
        w.origin = o * axis.stride - axis.pad;
        const int shift = w.base - 1;
        const bool inside = rows.begin + (w.origin >> shift) >= tensor.begin &&
                            rows.end + ((w.origin + extent) >> shift) < tensor.end;
        Partial<kPooling> parts[kPoolBlock];
        if (!inside) {
          fold_outputs<kAnyStride>(parts, w);
        } else if (kSums && stride == kHalfStride) {
          fold_outputs<kHalfStride>(parts, w);
        } else if (stride == 1) {
          fold_outputs<1>(parts, w);
        } else if (stride == 2) {
          fold_outputs<2>(parts, w);
        } else if (stride == 3) {
          fold_outputs<3>(parts, w);
        } else {
          fold_outputs<kLongestVectorStride>(parts, w);
        }
        Floats divisor = splat(line.divisor);
        if (kSums && pool.tallies[2].taps > 1) divisor *= tally_lanes(pool.tallies[2], o);
        const Index at = l * axis.output + o;
        DILCONV_UNROLL
        for (int e = 0; e < kPoolBlock; ++e) {
          parts[e].finish(divisor, pool.reciprocal, static_cast<const float*>(tile.init));
          parts[e].store_at(static_cast<float*>(tile.result), tile.indices,
                            entries[e] * output_cells + at, lanes_left<float>(tile_end, at));
        }
      }
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::window
