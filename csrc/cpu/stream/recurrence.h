// A recurrent layer in one direction, a step at a time. Streams and whole models both use it.
#pragma once

#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::stream {

inline Index panel_bytes(const StreamKernels& kernels, Index depth, Index columns) {
  return (depth + 1) * round_up(columns, kernels.lanes) * kernels.size;
}

// `rows` holds a row of biases and then `depth` rows of weights, and need not be aligned.
Panels pack_panels(const StreamKernels&, const void* rows, Index depth, Index columns, void* panels);

struct Recurrence {
  Cell cell;
  Panels weights;     // from a result to the gates
  Panels projection;  // an LSTM's, from the hidden units to the result; its data may be null

  Index hidden() const { return weights.columns / gate_count(cell); }
  Index width() const { return weights.depth; }  // of a result
  // In elements, for each sequence.
  Index scratch() const { return weights.columns + hidden(); }

  // As in a CellUpdate.
  void advance(const StreamKernels&, Rows given, Rows before, Rows memory, Rows result, Index rows,
               void* scratch) const;
};

}  // namespace dilconv::cpu::stream
