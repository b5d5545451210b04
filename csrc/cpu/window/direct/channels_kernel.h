// Pools with channels in the lanes: kBlock vectors of one output at a time.
//
// The tile has a vector's worth of channels or more. Vectors that would pass its last channel move
// back to end there, and so compute some channels twice.
#pragma once

#include "cpu/window/direct/partial_kernel.h"

namespace dilconv::cpu::DILCONV_TARGET::window {

// Kahan's summation, so that the error does not grow with the number of pieces.
DILCONV_INLINE void add_piece(Floats& sum, Floats& excess, Floats piece) {
  const Floats term = piece - excess, total = sum + term;
  excess = (total - sum) - term;
  excess = excess - excess == 0 ? excess : Floats{};
  sum = total;
}

// Zeroes the values whose index is not `cell`.
DILCONV_INLINE Floats those_naming(Index cell, Floats values, const Index* indices) {
  const auto low = (Floats)(load_raw<Vec<Index>>(indices) == cell);
  const auto high = (Floats)(load_raw<Vec<Index>>(indices + kLanes<Index>) == cell);
  const Floats named = shuffle<EvenInGroups>(low, high);
  return (Floats)((Ints)values & (Ints)shuffle<OutputOrder<2>>(named, named));
}

// The elements may lie past the tensor's end, where a pointer may not point.
template <int kCount, class T>
DILCONV_INLINE void prefetch(const T* tensor, Index first) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(tensor) + first * sizeof(T);
  DILCONV_UNROLL
  for (std::size_t at = 0; at < kCount * sizeof(T); at += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + at));
  }
}

// Copies some channels of the result that lies `back` elements before `cell`.
template <class Stored>
DILCONV_INLINE void repeat(Stored* cell, Index back, Range channels) {
  using Raw = typename Format<Stored>::Raw;
  for (Index c = channels.begin; c < channels.end; c += kLanes<float>) {
    Stored* const target = cell + std::min(c, channels.end - kLanes<float>);
    store_raw(target, load_raw<Raw>(target - back));
  }
}

template <Pooling kPooling, int kBlock, class Stored>
void pool_channels(const Pool& pool, const PoolTile& given) {
  using Part = Partial<kPooling>;
  constexpr int kStep = kLanes<float>;
  const PoolTile tile = given;
  const Index channels = pool.channels, width = pool.width().output, step = pool.width().step;
  const float reciprocal = pool.reciprocal;
  const auto* const operand = static_cast<const Stored*>(tile.operand);
  const auto* const init = static_cast<const Stored*>(tile.init);

  const auto pool_output = [&](Index entry_start, Reach line, Reach output, Index at,
                               Index own_cell) {
    const std::int32_t* const rows = tile.rows + line.first;
    const Ints first_cell = splat(line.count && output.count ? *rows + output.first : -1);
    const Floats divisor = splat(line.divisor * output.divisor);
    float* carry = tile.carry;
    for (Index c = tile.channels.begin; c < tile.channels.end; c += kBlock * kStep) {
      Index starts[kBlock];
      Part parts[kBlock];
      DILCONV_UNROLL
      for (int v = 0; v < kBlock; ++v) {
        starts[v] = std::min(c + v * kStep, tile.channels.end - kStep);
        parts[v] = Part::starting_at(first_cell);
        if (Part::kSums || tile.first_piece) continue;
        parts[v] = {load(carry + 2 * v * kStep), (Ints)load(carry + (2 * v + 1) * kStep)};
      }
      for (int r = 0; r < line.count; ++r) {
        Index cell = rows[r] + output.first;
        for (int t = 0; t < output.count; ++t, cell += step) {
          const Index tap = entry_start + cell * channels;
          if (t >= output.count - tile.fresh_taps)
            prefetch<kBlock * kStep>(operand, tap + c + tile.lookahead);
          DILCONV_UNROLL
          for (int v = 0; v < kBlock; ++v) {
            Floats values = load(operand + tap + starts[v]);
            if constexpr (Part::kRoutes) {
              values = those_naming(own_cell, values, tile.indices + tap + starts[v]);
            }
            parts[v].add(in_register(values), splat<std::int32_t>(cell));
          }
        }
      }
      DILCONV_UNROLL
      for (int v = 0; v < kBlock; ++v, carry += 2 * kStep) {
        Floats excess{};
        if (Part::kSums && !tile.first_piece) {
          const Floats piece = parts[v].value;
          parts[v].value = load(carry), excess = load(carry + kStep);
          add_piece(parts[v].value, excess, piece);
        }
        if (tile.last_piece) {
          parts[v].finish(divisor, reciprocal, init);
          parts[v].store_at(static_cast<Stored*>(tile.result), tile.indices, at + starts[v], kStep);
        } else {
          store(carry, parts[v].value);
          store(carry + kStep, Part::kLocates ? (Floats)parts[v].cell : excess);
        }
      }
    }
  };

  const Index input_cells = pool.input_cells(), output_cells = pool.output_cells();
  for (Index entry = tile.entries.begin; entry < tile.entries.end; ++entry) {
    for (Index l = 0; l < tile.lines.size(); ++l) {
      Index cell = (tile.lines.begin + l) * width + tile.outputs.begin;
      const Reach* const line = tile.line_reaches + l;
      // In the gradient of an average, neighbours often read the same cells.
      const bool repeats_line =
          kPooling == Pooling::sum && l > 0 && line->count == line[-1].count &&
          line->divisor == line[-1].divisor &&
          std::equal(tile.rows + line[-1].first, tile.rows + line->first, tile.rows + line->first);
      for (Index o = 0; o < tile.outputs.size(); ++o, ++cell) {
        const Reach* const output = tile.output_reaches + o;
        const Index at = (entry * output_cells + cell) * channels;
        if (kPooling == Pooling::sum && o > 0 && *output == output[-1]) {
          repeat(static_cast<Stored*>(tile.result) + at, channels, tile.channels);
        } else if (repeats_line) {
          repeat(static_cast<Stored*>(tile.result) + at, width * channels, tile.channels);
        } else {
          pool_output(entry * input_cells * channels, *line, *output, at, cell);
        }
      }
    }
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::window
