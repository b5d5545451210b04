// The gates of a recurrent layer. Vectors run along the hidden units, and a last may be partial.
#pragma once

#include "cpu/simd/functions.h"
#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::DILCONV_TARGET::streaming {

using stream::Cell;

template <Cell Kind, class Real, class... Count>
DILCONV_INLINE void update_units(const stream::CellUpdate& step, Index row, Index unit,
                                 Count... count) {
  const auto at = [row, unit](Rows all) {
    return static_cast<Real*>(all.data) + row * all.step + unit;
  };
  constexpr Index kGates = stream::gate_count(Kind);
  Vec<Real> given[kGates], recurrent[kGates], result;
  DILCONV_UNROLL
  for (Index gate = 0; gate < kGates; ++gate) {
    given[gate] = load(at(step.given) + gate * step.hidden, count...);
    recurrent[gate] = load(at(step.recurrent) + gate * step.hidden, count...);
  }
  if constexpr (Kind == Cell::lstm) {
    const Vec<Real> added = sigmoid(given[0] + recurrent[0]) * tanh(given[2] + recurrent[2]);
    const Vec<Real> memory =
        multiply_add(sigmoid(given[1] + recurrent[1]), load(at(step.memory), count...), added);
    store(at(step.memory), memory, count...);
    result = sigmoid(given[3] + recurrent[3]) * tanh(memory);
  } else if constexpr (Kind == Cell::gru) {
    const Vec<Real> fresh =
        tanh(multiply_add(sigmoid(given[0] + recurrent[0]), recurrent[2], given[2]));
    const Vec<Real> before = load(at(step.before), count...);
    result = multiply_add(sigmoid(given[1] + recurrent[1]), before - fresh, fresh);
  } else {
    result = apply<Kind == Cell::tanh ? Function::tanh : Function::relu>(given[0] + recurrent[0]);
  }
  store(at(step.result), result, count...);
}

template <Cell Kind, class Real>
void update(const stream::CellUpdate& step) {
  for (Index row = 0; row < step.rows; ++row) {
    Index unit = 0;
    for (; unit + kLanes<Real> <= step.hidden; unit += kLanes<Real>) {
      update_units<Kind, Real>(step, row, unit);
    }
    if (unit < step.hidden) update_units<Kind, Real>(step, row, unit, int(step.hidden - unit));
  }
}

}  // namespace dilconv::cpu::DILCONV_TARGET::streaming
