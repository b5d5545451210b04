// The windows that the direct algorithm takes, and what its kernels are given.
//
// It folds all of a window's taps in registers and writes the result in place, with no scratch copy
// of either tensor. That suits windows that are small or barely overlap, as ordinary pools' do.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "core/plan.h"
#include "core/window_problem.h"

namespace dilconv::cpu::window {

// A routed sum is the gradient of a max: it takes the inputs whose index names the output's cell.
enum class Pooling { sum, max, located_max, routed_sum };

// Tensors are (entries, depth, height, width, channels). A line is the outputs at one depth and
// height, and a row the inputs at one. Every position along the width fits an int32.
struct Pool {
  DType dtype = DType::float32;
  Pooling pooling = Pooling::sum;
  Index entries = 1;
  Index channels = 1;
  std::array<WindowAxis, 3> axes{};
  // A sum is divided by `divisor` and by the tallies that vary, which have several taps. One of
  // the operand varies only where each output has at most one input.
  double divisor = 1;
  std::array<Tally, 3> tallies{};
  Divide divide = Divide::nothing;
  float reciprocal = 0;  // of the divisor, where multiplying by it is exact and no tally varies

  const WindowAxis& width() const { return axes[2]; }
  Index lines() const { return axes[0].output * axes[1].output; }
  Index input_cells() const { return axes[0].input * axes[1].input * axes[2].input; }
  Index output_cells() const { return lines() * axes[2].output; }
};

// Empty unless the problem is a sum or a max of floats of up to 32 bits, on at most three axes.
std::optional<Pool> as_pool(const WindowProblem& problem);
// Over the transposed axes. Empty unless it is float32, on at most three axes.
std::optional<Pool> as_pool(const ScatterProblem& problem);

// What a line reads of the tile's rows, or an output of each row's cells, and its divisor's share.
struct Reach {
  std::int32_t first, count;
  float divisor;

  bool operator==(const Reach&) const = default;
};

struct PoolTile {
  const void* operand;
  void* result;
  Index* indices;
  const void* init;
  Range entries, lines, outputs, channels;
  const Reach* line_reaches;
  const std::int32_t* rows;     // each one's first cell
  const Reach* output_reaches;  // unless lanes hold outputs
  // A window may be taken in pieces, between which `carry` holds two floats per channel.
  float* carry;
  // The last taps of a row, which the output before did not read, prefetch this many elements on.
  Index fresh_taps, lookahead;
  bool first_piece = true, last_piece = true;
};

// What a vector's lanes hold. The last two are for float32 and one channel.
enum class LanesHold { channels, outputs, taps };

// A kernel keeps this many vectors going at once: of adjacent channels, or else of adjacent
// entries.
constexpr int kPoolBlock = 4;

// Outputs lie this far apart at most, for their taps to be loaded as vectors.
constexpr Index kLongestVectorStride = 4;

struct PoolKernel {
  int lanes = 1;
  int block = kPoolBlock;
  void (*run)(const Pool& pool, const PoolTile& tile) = nullptr;
};

PoolKernel pool_kernel(Isa isa, const Pool& pool, LanesHold lanes_hold);

using PoolKernelOf = PoolKernel(const Pool& pool, LanesHold lanes_hold);

// One plan for each way of filling the lanes that suits the pool, if any does.
std::vector<Plan> plan_direct(const Pool& pool, const Settings& settings);
// Its variant for an average's gradient, if each map comes from a single value.
std::optional<Plan> plan_spread(const Pool& pool, const Settings& settings);

}  // namespace dilconv::cpu::window

// Each target's share of window::pool_kernel.
namespace dilconv::cpu {
namespace generic {
cpu::window::PoolKernelOf pool_kernel;
}
namespace avx2 {
cpu::window::PoolKernelOf pool_kernel;
}
namespace avx512 {
cpu::window::PoolKernelOf pool_kernel;
}
namespace neon {
cpu::window::PoolKernelOf pool_kernel;
}
}  // namespace dilconv::cpu
