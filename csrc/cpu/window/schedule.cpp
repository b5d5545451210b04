// A cost model in cycles, and a search for the tile that it likes best.
#include "cpu/window/schedule.h"

#include <cmath>

namespace dilconv::cpu::window {
namespace {

constexpr double kTileCycles = 700;
constexpr double kRunCycles = 40;       // to start a stream of memory
constexpr double kSegmentCycles = 8;    // to enter a segment
constexpr double kShortRunCycles = 2;   // to move on to the next output of a segment
constexpr double kReadsCycles = 30;     // to work out one irregular window
constexpr double kTransposeCycles = 5;  // per vector
constexpr Index kSmallestTile = 256;

Index product(std::span<const Index> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Index{1}, std::multiplies<>());
}

// To move a box between memory and cache.
double transfer_cycles(const WindowProblem& problem, const std::vector<Index>& box,
                       Index WindowAxis::* size) {
  Index run = 1;
  for (std::size_t a = box.size(); a-- > 0;) {
    run *= box[a];
    if (box[a] < problem.axes[a].*size) break;
  }
  return static_cast<double>(product(box)) *
         (element_size(problem.dtype) / kBytesPerCycle + kRunCycles / run);
}

// The most outputs of a tile whose windows must be worked out one by one.
Index irregular_outputs(const WindowAxis& axis, Index outputs) {
  if (axis.base > 1) return outputs;
  const Index last = (axis.output - 1) * axis.stride - axis.pad + (axis.taps - 1) * axis.dilation;
  const Index overhang = std::max<Index>(axis.pad, 0) + std::max<Index>(last + 1 - axis.input, 0);
  return ceil_div(std::min(ceil_div(overhang, axis.stride), axis.output),
                  ceil_div(axis.output, outputs));
}

// For one outer row, or one vector of them.
double row_cycles(const WindowAxis& axis, Index inputs, Index outputs, Index inner, int lanes,
                  bool blocks) {
  const Index irregular = std::min(irregular_outputs(axis, outputs), outputs);
  const Index separate = axis.stride == 1 ? irregular : outputs;
  const double vectors =
      separate * ceil_div(inner, lanes) + ceil_div((outputs - separate) * inner, lanes);
  const double overhead = (irregular + 1) * kSegmentCycles + separate * kShortRunCycles;
  // Vectors that straddle two cache lines load at half the rate.
  const double access = inner % lanes == 0 ? 1 : 2;
  if (!blocks) return overhead + access * vectors * (std::min(axis.most_reads(), inputs) + 1.0);
  const double width = static_cast<double>(axis.step) * inner;
  const double scanned = inputs * inner * (width >= lanes ? access / lanes : 1);
  return overhead + 3 * access * vectors + 6 * scanned;
}

}  // namespace

WindowSchedule schedule_tile(const WindowProblem& problem, const WindowKernels& kernels,
                             std::vector<Index> tile, const Settings& settings,
                             std::optional<ForcedPasses> forced) {
  WindowSchedule schedule;
  const int lanes = kernels.lanes;
  std::vector<Index> box;
  for (std::size_t a = 0; a < tile.size(); ++a) {
    const WindowAxis& axis = problem.axes[a];
    const Index reach = (tile[a] - 1) * axis.stride + (axis.taps - 1) * axis.dilation;
    box.push_back(std::min(axis.input, reach / axis.base + 1));
    schedule.tiles *= ceil_div(axis.output, tile[a]);
  }
  double fixed = kTileCycles + transfer_cycles(problem, box, &WindowAxis::input) +
                 transfer_cycles(problem, tile, &WindowAxis::output);
  double work = 2.0 * (product(box) + product(tile)) / lanes;
  schedule.tile_size = product(box);

  for (const int a : problem.pass_order()) {
    const WindowAxis& axis = problem.axes[a];
    const Index outer = product(std::span(box).first(a));
    const Index inner = product(std::span(box).subspan(a + 1));
    const Index inputs = box[a], outputs = tile[a];
    const auto cycles = [&](const WindowPass& pass) {
      if (!pass.transposed)
        return outer * row_cycles(axis, inputs, outputs, inner, lanes, pass.blocks);
      const Index moved = round_up(inputs * inner, lanes) + round_up(outputs * inner, lanes);
      return ceil_div(outer, lanes) *
             (row_cycles(axis, inputs, outputs, inner * lanes, lanes, pass.blocks) +
              kTransposeCycles * moved);
    };
    WindowPass best{a};
    const bool can_transpose = lanes > 1 && inner < 2 * lanes;
    const bool can_block = axis.most_reads() > 1 && axis.step < inputs;
    for (const WindowPass pass :
         {WindowPass{a, can_transpose, false}, WindowPass{a, false, can_block},
          WindowPass{a, can_transpose, can_block}}) {
      if (cycles(pass) < cycles(best)) best = pass;
    }
    if (forced) best = {a, can_transpose && forced->transposed, can_block && forced->blocks};
    schedule.passes.push_back(best);
    work += cycles(best);
    if (outputs < axis.output) fixed += kReadsCycles * irregular_outputs(axis, outputs);

    const Index width = best.transposed ? inner * lanes : inner;
    if (best.transposed) {
      schedule.lanes_size =
          std::max(schedule.lanes_size, round_up(std::max(inputs, outputs) * inner, lanes) * lanes);
    }
    if (best.blocks) schedule.blocks_size = std::max(schedule.blocks_size, 2 * inputs * width);
    box[a] = outputs;
    schedule.tile_size = std::max(schedule.tile_size, product(box));
  }

  const Index footprint =
      (2 * schedule.tile_size + 2 * schedule.lanes_size + schedule.blocks_size) * kernels.bytes;
  // Half of the second level is left to the tensors that stream through it.
  const Caches& caches = settings.caches;
  const double slowdown = footprint <= caches.level1 ? 1 : footprint <= caches.level2 / 2 ? 1.3 : 3;
  // The slope breaks ties between sizes that share a level of cache.
  const double per_tile = fixed + work * slowdown * (1 + 0.02 * std::log2(footprint));
  schedule.workers = static_cast<int>(
      std::min<Index>(useful_workers(per_tile * schedule.tiles, settings.threads), schedule.tiles));
  schedule.cycles = per_tile * ceil_div(schedule.tiles, schedule.workers);
  schedule.cached_cycles = schedule.cycles * (fixed + work) / per_tile;
  schedule.tile = std::move(tile);
  return schedule;
}

// Starts from the whole result and keeps halving whichever axis costs least to halve. Heeding the
// cache on the way can tempt it into a poor shape, so a second descent does not.
WindowSchedule cheapest_schedule(const WindowProblem& problem, const WindowKernels& kernels,
                                 const Settings& settings) {
  std::vector<Index> whole;
  for (const WindowAxis& axis : problem.axes) whole.push_back(axis.output);
  const WindowSchedule start = schedule_tile(problem, kernels, whole, settings);
  WindowSchedule best = start;
  for (const auto measure : {&WindowSchedule::cycles, &WindowSchedule::cached_cycles}) {
    for (WindowSchedule current = start; current.tile_size > kSmallestTile;) {
      std::optional<WindowSchedule> next;
      for (std::size_t a = 0; a < whole.size(); ++a) {
        const Index half = ceil_div(current.tile[a], 2);
        for (const Index extent : {round_up(half, kernels.lanes), half}) {
          if (extent >= current.tile[a]) continue;
          std::vector<Index> tile = current.tile;
          tile[a] = extent;
          WindowSchedule candidate = schedule_tile(problem, kernels, std::move(tile), settings);
          if (!next || candidate.*measure < *next.*measure) next = std::move(candidate);
        }
      }
      if (!next) break;
      current = std::move(*next);
      if (current.cycles < best.cycles) best = current;
    }
  }
  return best;
}

}  // namespace dilconv::cpu::window
