// The gradient of max and min, without atomics. One thread per input element visits the outputs
// whose windows hold it, in order, and adds those whose index names it. This kernel takes what
// pool.cu leaves: float64, long windows, many axes and 64-bit offsets.
#include "cuda/window/access.cuh"
#include "cuda/window/backend.h"
#include "cuda/window/pool.h"

namespace dilconv::cuda {
namespace window {
namespace {

// Pools fit the first, and keep their loops in registers. The second fills a kernel's arguments.
constexpr int kFewAxes = 3;
constexpr int kMostAxes = 40;

template <class Real, int kRank>
struct Gather {
  static constexpr int kThreads = kBlockThreads;
  DType dtype;
  Index elements, channels, cells;
  WindowAxis readers[kRank];  // transposed, innermost first, then trivial ones
  int rank;
  void* values;
  const Index* indices;
  void* result;

  DILCONV_DEVICE int axis_count() const { return kRank == kFewAxes ? kRank : rank; }

  DILCONV_DEVICE void operator()(Index block) const {
    const Index at = item_index(block);
    if (at >= elements) return;
    Index entry = at, output = split(entry, channels), pitch = channels;
    const Index cell = split(entry, cells);
    Index rest = cell, counts[kRank], steps[kRank], taken[kRank];
    bool more = true;
    for (int a = 0; a < axis_count(); ++a) {
      const Reads reads = readers[a].reads(split(rest, readers[a].output));
      more = more && reads.count > 0;
      output += reads.first * pitch;
      counts[a] = reads.count;
      steps[a] = reads.count > 1 ? readers[a].step * pitch : 0;
      taken[a] = 0;
      pitch *= readers[a].input;
    }
    output += entry * pitch;

    Real sum = 0;
    while (more) {
      if (indices[output] == cell) sum += read<Real>(values, dtype, output);
      more = false;
      for (int a = 0; a < axis_count(); ++a) {
        if (more) continue;
        more = ++taken[a] < counts[a];
        output += more ? steps[a] : (1 - counts[a]) * steps[a];
        if (!more) taken[a] = 0;
      }
    }
    write(result, dtype, at, sum);
  }
};

template <class Real, int kRank>
Plan make_plan(const ScatterProblem& problem) {
  Gather<Real, kRank> kernel{};
  kernel.dtype = problem.dtype;
  kernel.channels = problem.channels;
  kernel.cells = 1;
  for (auto axis = problem.axes.rbegin(); axis != problem.axes.rend(); ++axis) {
    kernel.readers[kernel.rank++] = axis->transposed();
    kernel.cells *= axis->input;
  }
  kernel.elements = problem.batch * kernel.cells * problem.channels;
  return {"gather",
          "",
          "",
          4.0 * kernel.elements * sizeof(Real) / kBytesPerSecond,
          0,
          [kernel](const Buffers& buffers, const Launch& where) {
            auto bound = kernel;
            bound.values = buffers[kScatterValues];
            bound.indices = static_cast<const Index*>(buffers[kScatterIndices]);
            bound.result = buffers[kScatterResult];
            launch_items(bound, bound.elements, where.stream);
          }};
}

template <class Real>
Plan plan_rank(const ScatterProblem& problem) {
  if (problem.axes.size() <= kFewAxes) return make_plan<Real, kFewAxes>(problem);
  if (problem.axes.size() <= kMostAxes) return make_plan<Real, kMostAxes>(problem);
  return declined("gather", "it takes at most " + std::to_string(kMostAxes) + " windowed axes");
}

}  // namespace
}  // namespace window

std::vector<Plan> plan_scatter(const ScatterProblem& problem, const Settings& settings) {
  std::vector<Plan> plans;
  if (const auto pool = window::plan_pool_scatter(problem)) plans.push_back(*pool);
  if (plans.empty() || settings.every_variant) {
    plans.push_back(problem.dtype == DType::float64 ? window::plan_rank<double>(problem)
                                                    : window::plan_rank<float>(problem));
  }
  return plans;
}

}  // namespace dilconv::cuda
