#include "cpu/stream/program.h"

#include <cstring>
#include <numeric>

namespace dilconv::cpu::stream {

void Program::add_matrix(const void* rows, Index depth, Index columns) {
  Matrix matrix{Memory((depth + 1) * round_up(columns, kernels.lanes) * size), depth, columns};
  std::byte* to = matrix.panels.data();
  for (Index column = 0; column < columns; column += kernels.panel) {
    const Index count = std::min(kernels.panel, columns - column);
    for (Index row = 0; row <= depth; ++row, to += round_up(count, kernels.lanes) * size) {
      const auto* from = static_cast<const std::byte*>(rows) + (row * columns + column) * size;
      std::memcpy(to, from, count * size);
    }
  }
  matrices.push_back(std::move(matrix));
}

void Program::add_signal(Index width, Index capacity, const void* value) {
  Signal signal;
  signal.width = width;
  signal.capacity = capacity;
  if (value) {
    // Enough copies that several narrow frames can be taken as one long row of whole vectors.
    constexpr Index kLongRow = 128;
    const Index whole = kernels.lanes / std::gcd(width, kernels.lanes);
    signal.capacity = width < kLongRow ? round_up(ceil_div(kLongRow, width), whole) : 1;
    const auto* bytes = static_cast<const std::byte*>(value);
    signal.value.assign(bytes, bytes + width * size);
  }
  signals.push_back(std::move(signal));
}

void Program::add_step(Step step) {
  const Index index = steps.size();
  Index taps = 0;
  for (const Source& source : step.sources) {
    const bool rereads = source.padding == Padding::replicate || source.padding == Padding::reflect;
    const Length tail{source.end.rule, source.end.plus - 1 - source.reach};
    signals.at(source.signal)
        .readers.push_back({index, source.stride, source.taps.at(0), source.begin, rereads, tail});
    taps += source.taps.size();
  }
  most_taps = std::max(most_taps, taps);
  if (step.kind != Kind::output) signals.at(step.result).writer = index;
  if (step.kind == Kind::input) step.port = inputs++;
  if (step.kind == Kind::output) step.port = outputs++;
  widest_port = std::max(widest_port, -std::accumulate(step.shape.begin(), step.shape.end(),
                                                       Index{1}, std::multiplies<>()));
  can_throw |= step.kind == Kind::external;
  steps.push_back(std::move(step));
}

}  // namespace dilconv::cpu::stream
