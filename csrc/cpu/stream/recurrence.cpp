#include "cpu/stream/recurrence.h"

#include <cstring>

namespace dilconv::cpu::stream {

Panels pack_panels(const StreamKernels& kernels, const void* biases, const void* weights,
                   Index depth, Index columns, std::array<Index, 2> strides, void* panels) {
  const Index size = kernels.size;
  auto* to = static_cast<std::byte*>(panels);
  std::memset(to, 0, panel_bytes(kernels, depth, columns));
  for (Index column = 0; column < columns; column += kernels.panel) {
    const Index count = std::min(kernels.panel, columns - column);
    const Index pitch = round_up(count, kernels.lanes) * size;
    if (biases)
      std::memcpy(to, static_cast<const std::byte*>(biases) + column * size, count * size);
    to += pitch;
    const Index run = strides[1] == 1 ? count : 1;
    for (Index row = 0; row < depth; ++row, to += pitch) {
      for (Index c = 0; c < count; c += run) {
        const Index from = row * strides[0] + (column + c) * strides[1];
        std::memcpy(to + c * size, static_cast<const std::byte*>(weights) + from * size,
                    run * size);
      }
    }
  }
  return {panels, depth, columns};
}

void Recurrence::advance(const StreamKernels& kernels, Rows given, Rows before, Rows memory,
                         Rows result, Index rows, void* room) const {
  const auto multiply = [&](Rows from, Panels by, void* added, Rows to) {
    const Segment whole{0, 0, by.depth};
    kernels.multiply({&from, {&whole, 1}, by, {added, 0}, to, rows});
  };
  const Rows gates{room, scratch()};
  const Rows units = projection.data ? kernels.shifted(gates, weights.columns) : result;
  multiply(before, weights, bias, gates);
  kernels.update[static_cast<int>(cell)]({given, gates, before, memory, units, rows, hidden()});
  if (projection.data) multiply(units, projection, nullptr, result);
}

}  // namespace dilconv::cpu::stream
