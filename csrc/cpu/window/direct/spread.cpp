// The gradient of an average over a whole channels-first map: each value, divided, fills its map.
#include "cpu/runtime/fill.h"
#include "cpu/runtime/threads.h"
#include "cpu/window/direct/pool.h"
#include "cpu/window/window_kernels.h"

namespace dilconv::cpu::window {

std::optional<Plan> plan_spread(const Pool& pool, const Settings& settings) {
  if (pool.divide != Divide::operand || pool.dtype != DType::float32 || pool.channels > 1)
    return {};
  for (std::size_t a = 0; a < pool.axes.size(); ++a) {
    const WindowAxis& axis = pool.axes[a];
    if (axis.input > 1 || pool.tallies[a].taps > 1 || axis.dilation > 1) return {};
    if (axis.reads(0).count == 0 || axis.reads(axis.output - 1).count == 0) return {};
  }
  const Index cells = pool.output_cells(), entries = pool.entries;
  const double cycles = entries * (10 + cells * sizeof(float) / kBytesPerCycle);
  const int workers = useful_workers(cycles, settings.threads);
  const auto divisor = static_cast<float>(pool.divisor);
  return Plan{"direct",
              "spread",
              "",
              cycles / workers / kCyclesPerSecond,
              0,
              [=](const Buffers& buffers, const Launch& launch) {
                const auto* const values = static_cast<const float*>(buffers[kWindowOperand]);
                auto* const maps = static_cast<float*>(buffers[kWindowResult]);
                const auto* const init = static_cast<const float*>(buffers[kWindowInit]);
                for_each_task(launch, workers, entries, [&](Index entry, int) {
                  const float share = values[entry] / divisor;
                  fill_floats(maps + entry * cells, cells, init ? *init + share : share);
                });
              }};
}

}  // namespace dilconv::cpu::window
