// The fused prologue, the epilogue and its gradient, on staged values that are still in cache.
// Every staged row is padded to whole vectors.
#pragma once

#include "cpu/simd/functions.h"

namespace dilconv::cpu::DILCONV_TARGET {

// A Scaling for one vector's channels.
template <class Real>
struct Scaler {
  Vec<Real> scale, bias;
  Real side_scale, lowest, highest;
  bool integer_sums, side_last;

  // `count` channels from `channel` on, or with no count that one in every lane.
  template <class... Count>
  DILCONV_INLINE Scaler(const Scaling<Real>& scaling, Index channel, Count... count)
      : scale(scaling.scales ? per_lane(scaling.scales + channel, count...) : splat(scaling.scale)),
        bias(scaling.bias ? per_lane(scaling.bias + channel, count...) : Vec<Real>{}),
        side_scale(scaling.side_scale),
        lowest(scaling.lowest),
        highest(scaling.highest),
        integer_sums(scaling.integer_sums),
        side_last(scaling.side_last) {}

  template <class Stored, class... Count>
  DILCONV_INLINE Vec<Real> operator()(Vec<Real> sum, const Stored* side, Index at,
                                      Count... count) const {
    if (integer_sums) sum = __builtin_convertvector((Mask<Real>)sum, Vec<Real>);
    sum *= scale;
    if (!side) return clamp(sum + bias, lowest, highest);
    if (side_last) return plus_side(clamp(sum + bias, lowest, highest), side + at, count...);
    return clamp(plus_side(sum, side + at, count...) + bias, lowest, highest);
  }

  template <class Stored, class... Count>
  DILCONV_INLINE Vec<Real> plus_side(Vec<Real> value, const Stored* side, Count... count) const {
    return fused_multiply_add(load(side, count...), splat(side_scale), value);
  }

 private:
  DILCONV_INLINE static Vec<Real> per_lane(const Real* value) { return splat(*value); }
  DILCONV_INLINE static Vec<Real> per_lane(const Real* values, int count) {
    return count == kLanes<Real> ? load(values) : load(values, count);
  }
};

template <class Real>
DILCONV_INLINE void affine_vector(const Affine<Real>& step, Index at, const Scaler<Real>& scaler) {
  store(step.values + at, scaler(load(step.values + at), step.side, at));
}

template <class Real>
void affine(const Affine<Real>& arguments) {
  const Affine<Real> step = arguments;  // A copy cannot alias the values.
  if (step.channel_per_row) {
    for (Index r = 0; r < step.rows; ++r) {
      const Scaler<Real> scaler(step.scaling, step.first_channel + r);
      for (Index c = 0; c < step.columns; c += kLanes<Real>) {
        affine_vector(step, r * step.pitch + c, scaler);
      }
    }
    return;
  }
  for (Index c = 0; c < step.columns; c += kLanes<Real>) {
    const int count = std::min<Index>(kLanes<Real>, step.columns - c);
    const Scaler<Real> scaler(step.scaling, step.first_channel + c, count);
    for (Index r = 0; r < step.rows; ++r) affine_vector(step, r * step.pitch + c, scaler);
  }
}

template <Activation Kind, class Real>
void activate_rows_with(Real slope, Real* values, Index rows, Index pitch, Index count) {
  for (; rows > 0; --rows, values += pitch) {
    for (Index i = 0; i < count; i += kLanes<Real>) {
      store(values + i, apply<Kind>(load(values + i), splat(slope)));
    }
  }
}

template <class Real, int... Kind>
constexpr auto activation_loops(std::integer_sequence<int, Kind...>) {
  return std::array{activate_rows_with<static_cast<Activation>(Kind), Real>...};
}

template <class Real>
void activate_rows(Activation activation, Real slope, Real* values, Index rows, Index pitch,
                   Index count) {
  static constexpr auto kLoops =
      activation_loops<Real>(std::make_integer_sequence<int, kActivations>{});
  if (pitch == count) count *= std::exchange(rows, 1);
  kLoops[static_cast<int>(activation)](slope, values, rows, pitch, count);
}

template <class Real>
void activate(Activation activation, Real slope, Real* values, Index count) {
  activate_rows(activation, slope, values, 1, 0, count);
}

// Applies `change` to each vector of a patch, with its column and, if it is partial, its count.
// Reads and writes back whole vectors, so the last row needs one to spare.
template <class Real, class Change>
DILCONV_INLINE void transform_rows(Real* values, const Patch patch, const Change& change) {
  const Index whole = patch.columns / kLanes<Real> * kLanes<Real>;
  const auto rest = static_cast<int>(patch.columns - whole);
  for (Index r = 0; r < patch.rows; ++r, values += patch.pitch) {
    for (Index c = 0; c < whole; c += kLanes<Real>)
      store(values + c, change(load(values + c), r, c));
    if (rest == 0) continue;
    const Vec<Real> before = load(values + whole);
    store(values + whole, first_lanes<Real>(rest) ? change(before, r, whole, rest) : before);
  }
}

// One value per channel, for the vector at a patch's row `r` and column `c`.
template <bool PerRow, class Real, class... Count>
DILCONV_INLINE Vec<Real> per_channel(const Real* values, Index r, Index c, Count... count) {
  return PerRow ? splat(values[r]) : load(values + c, count...);
}

template <class Real, Activation Kind, bool PerRow>
struct InputChange {
  InputTransform<Real> step;

  template <class... Count>
  DILCONV_INLINE Vec<Real> operator()(Vec<Real> x, Index r, Index c, Count... count) const {
    if (step.centre) x -= per_channel<PerRow>(step.centre, r, c, count...);
    if (step.scale) {
      x = multiply_add(x, per_channel<PerRow>(step.scale, r, c, count...),
                       per_channel<PerRow>(step.shift, r, c, count...));
    }
    Vec<Real> slope = splat(step.slope), gain{};
    if (operand_count(Kind) > 1 && step.slopes)
      slope = per_channel<PerRow>(step.slopes, r, c, count...);
    if (operand_count(Kind) > 2) gain = per_channel<PerRow>(step.gains, r, c, count...);
    return apply<Kind>(x, slope, gain);
  }
};

template <Activation Kind, class Real>
void transform_input_with(const InputTransform<Real>& step, Real* values, const Patch& patch) {
  step.channel_per_row ? transform_rows(values, patch, InputChange<Real, Kind, true>{step})
                       : transform_rows(values, patch, InputChange<Real, Kind, false>{step});
}

template <class Real, int... Kind>
constexpr auto input_transforms(std::integer_sequence<int, Kind...>) {
  return std::array{transform_input_with<static_cast<Activation>(Kind), Real>...};
}

template <class Real>
void transform_input(const InputTransform<Real>& step, Real* values, const Patch& patch) {
  static constexpr auto kLoops =
      input_transforms<Real>(std::make_integer_sequence<int, kActivations>{});
  kLoops[static_cast<int>(step.activation)](step, values, patch);
}

// Few enough that each stays a stream of its own.
constexpr Index kFinishedCells = 16;

// One vector of channels, or `count` channels, of at most kFinishedCells cells.
template <class Stored, class Real, class... Count>
[[gnu::noinline]] void finish_vector(const Finish<Real>& step, const Real* sums, Index pitch,
                                     Cells cells, Index channel, Count... count) {
  const Scaler<Real> scaler(step.scaling, channel, std::min({kLanes<Real>, count...}));
  auto* const output = static_cast<Stored*>(step.output);
  auto* const side = static_cast<const Stored*>(step.side);
  Index at = cells.offset + channel;
  if (step.only_scales()) {
    for (Index i = 0; i < cells.count; ++i, at += cells.step, sums += pitch) {
      store(output + at, scaler(load(sums), side, at, count...), count...);
    }
    return;
  }
  alignas(kVectorBytes) Real values[kFinishedCells * kLanes<Real>];
  for (Index i = 0; i < cells.count; ++i, at += cells.step, sums += pitch) {
    const Vec<Real> value = scaler(load(sums), scaler.side_last ? nullptr : side, at, count...);
    if (step.preactivation) store(static_cast<Stored*>(step.preactivation) + at, value, count...);
    store(values + i * kLanes<Real>, value);
  }
  activate(step.activation, step.slope, values, cells.count * kLanes<Real>);
  at = cells.offset + channel;
  for (Index i = 0; i < cells.count; ++i, at += cells.step) {
    Vec<Real> value = load(values + i * kLanes<Real>);
    if (side && scaler.side_last) value = scaler.plus_side(value, side + at, count...);
    store(output + at, value, count...);
  }
}

template <class Stored, class Real = RealOf<Stored>>
void finish(const Finish<Real>& step, const Real* sums, Index pitch, Cells cells, Range channels) {
  for (Index i = 0; i < cells.count; i += kFinishedCells) {
    const Cells some{cells.offset + i * cells.step, cells.step,
                     std::min(kFinishedCells, cells.count - i)};
    const Real* from = sums + i * pitch;
    Index c = channels.begin;
    for (; c + kLanes<Real> <= channels.end; c += kLanes<Real>, from += kLanes<Real>) {
      finish_vector<Stored>(step, from, pitch, some, c);
    }
    if (c < channels.end) finish_vector<Stored>(step, from, pitch, some, c, int(channels.end - c));
  }
}

template <class Real>
void add_rows(Real* sums, const Real* values, Index rows, Index pitch, Index count) {
  for (Index c = 0; c < count; c += kLanes<Real>) {
    Vec<Real> even{}, odd{};
    Index r = 0;
    for (; r + 2 <= rows; r += 2) {
      even += load(values + r * pitch + c);
      odd += load(values + (r + 1) * pitch + c);
    }
    if (r < rows) even += load(values + r * pitch + c);
    store(sums + c, load(sums + c) + (even + odd));
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET
