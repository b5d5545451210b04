// Brings a window problem into the direct algorithm's form.
#include "cpu/window/direct/pool.h"

#include <cmath>
#include <cstdlib>

namespace dilconv::cpu::window {
namespace {

// Leaves room in an int32 for the sum of a few such terms.
constexpr double kMostPositions = 1 << 28;

struct TalliedAxis {
  WindowAxis axis;
  Tally tally;

  bool is_plain() const { return axis.is_identity() && tally.taps == 1; }
  bool is_whole() const {
    return axis.output == 1 && axis.reads(0).count == axis.input && tally.taps == 1;
  }
};

// A window over a whole map is one long run of cells.
std::vector<TalliedAxis> with_whole_axes_merged(std::span<const TalliedAxis> axes) {
  std::vector<TalliedAxis> merged;
  for (TalliedAxis next : axes) {
    if (next.is_whole()) {
      Index cells = next.axis.input;
      if (!merged.empty() && merged.back().is_whole()) {
        cells *= merged.back().axis.input;
        merged.pop_back();
      }
      next.axis = WindowAxis::make(cells, 1, cells, 1, 1, 1, 0);
    }
    merged.push_back(next);
  }
  return merged;
}

bool positions_fit(const TalliedAxis& width) {
  const auto fits = [](double cells, double stride, double taps, double dilation, Index origin) {
    constexpr int kMostLanes = 16;
    return (cells + kMostLanes) * stride + taps * dilation + std::abs(origin) < kMostPositions;
  };
  const auto& [axis, tally] = width;
  return fits(axis.output, axis.stride, axis.taps, axis.dilation, axis.pad) &&
         fits(axis.input, axis.base, 0, 0, 0) && tally.limit < kMostPositions &&
         fits(axis.output, tally.stride, tally.taps, tally.dilation, tally.origin);
}

}  // namespace

std::optional<Pool> as_pool(const WindowProblem& problem) {
  const bool sums = problem.reducer == Reducer::sum;
  if (!sums && problem.reducer != Reducer::max) return {};
  if (problem.dtype != DType::float32 && problem.dtype != DType::bfloat16 &&
      problem.dtype != DType::float16) {
    return {};
  }
  Pool pool;
  pool.dtype = problem.dtype;
  pool.pooling = sums ? Pooling::sum : problem.with_indices ? Pooling::located_max : Pooling::max;
  pool.divide = problem.divide;
  if (problem.divide != Divide::nothing) pool.divisor = problem.divisor;

  std::vector<TalliedAxis> all;
  for (std::size_t a = 0; a < problem.axes.size(); ++a) {
    const WindowAxis& axis = problem.axes[a];
    Tally tally = problem.divide == Divide::nothing ? Tally{} : problem.tallies[a];
    const Index cells = problem.divide == Divide::operand ? axis.input : axis.output;
    // Counts that are full at both ends are full in between.
    if (cells == 1 || (tally.at(0) == tally.taps && tally.at(cells - 1) == tally.taps)) {
      pool.divisor *= static_cast<double>(std::exchange(tally, {}).at(0));
    } else if (problem.divide == Divide::operand && axis.most_reads() > 1) {
      return {};
    }
    all.push_back({axis, tally});
  }

  // With indices, the cells of an entry must be just those that the indices count.
  std::span<const TalliedAxis> axes = all;
  const Indexing* indexing = problem.with_indices ? &problem.indexing : nullptr;
  while (!axes.empty() && axes.back().is_plain() &&
         (!indexing || pool.channels < indexing->channels)) {
    pool.channels *= axes.back().axis.input;
    axes = axes.first(axes.size() - 1);
  }
  double cells = 1;
  for (const TalliedAxis& each : axes) cells *= static_cast<double>(each.axis.input);
  while (!axes.empty() && axes.front().is_plain() && (!indexing || cells > indexing->cells)) {
    pool.entries *= axes.front().axis.input;
    cells /= static_cast<double>(axes.front().axis.input);
    axes = axes.subspan(1);
  }
  if (indexing && (pool.channels != indexing->channels || cells != indexing->cells)) return {};

  const std::vector<TalliedAxis> merged = with_whole_axes_merged(axes);
  if (merged.size() > pool.axes.size() || cells > kMostPositions) return {};
  if (!merged.empty() && !positions_fit(merged.back())) return {};
  for (std::size_t a = 0, at = pool.axes.size() - merged.size(); a < merged.size(); ++a, ++at) {
    pool.axes[at] = merged[a].axis;
    pool.tallies[at] = merged[a].tally;
  }
  const bool varies = std::ranges::any_of(pool.tallies, [](const Tally& t) { return t.taps > 1; });
  int exponent = 0;
  if (!varies && std::frexp(pool.divisor, &exponent) == 0.5) {
    pool.reciprocal = static_cast<float>(1 / pool.divisor);
  }
  return pool;
}

std::optional<Pool> as_pool(const ScatterProblem& problem) {
  Pool pool;
  if (problem.dtype != DType::float32 || problem.axes.size() > pool.axes.size()) return {};
  pool.pooling = Pooling::routed_sum;
  pool.entries = problem.batch;
  pool.channels = problem.channels;
  std::ranges::transform(problem.axes, pool.axes.end() - problem.axes.size(),
                         &WindowAxis::transposed);
  if (std::max(pool.input_cells(), pool.output_cells()) > kMostPositions) return {};
  return pool;
}

}  // namespace dilconv::cpu::window
