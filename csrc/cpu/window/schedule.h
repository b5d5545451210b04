// How a window reduction is cut into tiles, and how each pass over a tile runs.
#pragma once

#include <optional>

#include "cpu/window/window_kernels.h"

namespace dilconv::cpu::window {

struct WindowPass {
  int axis = 0;
  bool transposed = false;  // vectors hold outer rows, since the inner axes are too short
  bool blocks = false;      // from block prefixes and suffixes, since the window is long
};

struct WindowSchedule {
  std::vector<Index> tile;  // outputs per axis
  std::vector<WindowPass> passes;
  Index tiles = 1;
  int workers = 1;
  double cycles = 0;
  double cached_cycles = 0;  // if any tile fitted the nearest cache
  // The elements in a worker's scratch buffers: two for tiles, two for transposed rows, and one
  // for prefixes and suffixes.
  Index tile_size = 0;
  Index lanes_size = 0;
  Index blocks_size = 0;
};

// Overrules the cost model, so that tests reach every path.
struct ForcedPasses {
  bool transposed = false;
  bool blocks = false;
};

WindowSchedule schedule_tile(const WindowProblem& problem, const WindowKernels& kernels,
                             std::vector<Index> tile, const Settings& settings,
                             std::optional<ForcedPasses> forced = {});

WindowSchedule cheapest_schedule(const WindowProblem& problem, const WindowKernels& kernels,
                                 const Settings& settings);

// The cheapest schedule's plan comes first.
std::vector<Plan> plan_separable(const WindowProblem& problem, const Settings& settings);

}  // namespace dilconv::cpu::window
