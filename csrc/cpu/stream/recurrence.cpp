#include "cpu/stream/recurrence.h"

#include <cstring>

namespace dilconv::cpu::stream {

Panels pack_panels(const StreamKernels& kernels, const void* rows, Index depth, Index columns,
                   void* panels) {
  const Index size = kernels.size;
  auto* to = static_cast<std::byte*>(panels);
  for (Index column = 0; column < columns; column += kernels.panel) {
    const Index count = std::min(kernels.panel, columns - column);
    const Index used = count * size, pitch = round_up(count, kernels.lanes) * size;
    for (Index row = 0; row <= depth; ++row, to += pitch) {
      std::memcpy(to, static_cast<const std::byte*>(rows) + (row * columns + column) * size, used);
      std::memset(to + used, 0, pitch - used);
    }
  }
  return {panels, depth, columns};
}

void Recurrence::advance(const StreamKernels& kernels, Rows given, Rows before, Rows memory,
                         Rows result, Index rows, void* room) const {
  const auto multiply = [&](Rows from, Panels by, Rows to) {
    const Segment whole{0, 0, by.depth};
    kernels.multiply({&from, {&whole, 1}, by, {}, to, rows});
  };
  const Rows gates{room, scratch()};
  const Rows units = projection.data ? kernels.shifted(gates, weights.columns) : result;
  multiply(before, weights, gates);
  kernels.update[static_cast<int>(cell)]({given, gates, before, memory, units, rows, hidden()});
  if (projection.data) multiply(units, projection, result);
}

}  // namespace dilconv::cpu::stream
