#include "cpu/stream/program.h"

#include <numeric>

namespace dilconv::cpu::stream {

void Program::add_matrix(const void* rows, Index depth, Index columns) {
  Matrix matrix{Memory(panel_bytes(kernels, depth, columns)), depth, columns};
  const void* const weights = static_cast<const std::byte*>(rows) + columns * size;
  pack_panels(kernels, rows, weights, depth, columns, {columns, 1}, matrix.memory.data());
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
  widest_port = std::max(widest_port, -std::accumulate(step.shape.begin(), step.shape.end(),
                                                       Index{1}, std::multiplies<>()));
  can_throw |= step.kind == Kind::external || step.kind == Kind::lookup || step.is_integer;
  has_noise |= step.kind == Kind::noise;
  if (step.fourier) scratch_bytes = std::max(scratch_bytes, step.fourier->scratch() * 8);
  if (step.kind == Kind::recur) {
    const Recurrence& layer = step.sequences.layer;
    const Index together = std::max(step.sequences.count, kFramesTogether);
    scratch_bytes = std::max(scratch_bytes, together * (layer.scratch() + layer.hidden()) * size);
  }
  steps.push_back(std::move(step));
}

Index Program::carried_bytes(const Step& step) const {
  if (step.kind == Kind::accumulate) return signals[step.result].width * sizeof(double);
  if (step.kind != Kind::recur || !step.sequences.along_time) return 0;
  const Recurrence& layer = step.sequences.layer;
  return step.sequences.count * (layer.width() + layer.hidden()) * size;
}

}  // namespace dilconv::cpu::stream
