// A recurrent layer in one direction, a step at a time. Streams and whole models both use it.
#pragma once

#include "cpu/stream/stream_kernels.h"

namespace dilconv::cpu::stream {

inline Index panel_bytes(const StreamKernels& kernels, Index depth, Index columns) {
  return (depth + 1) * round_up(columns, kernels.lanes) * kernels.size;
}

// `strides` are those of the weights' depth and columns. The biases may be null, and neither need
// be aligned.
Panels pack_panels(const StreamKernels&, const void* biases, const void* weights, Index depth,
                   Index columns, std::array<Index, 2> strides, void* panels);

struct Recurrence {
  Cell cell;
  Panels weights;        // from a result to the gates
  Panels projection;     // an LSTM's, from the hidden units to the result; its data may be null
  void* bias = nullptr;  // of the gates, if `weights` lacks it

  Index hidden() const { return weights.columns / gate_count(cell); }
  Index width() const { return weights.depth; }  // of a result
  // In elements, for each sequence.
  Index scratch() const { return weights.columns + hidden(); }

  // As in a CellUpdate.
  void advance(const StreamKernels&, Rows given, Rows before, Rows memory, Rows result, Index rows,
               void* scratch) const;
};

}  // namespace dilconv::cpu::stream
