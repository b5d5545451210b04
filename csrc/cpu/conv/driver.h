// The CPU convolution algorithms. Each answers with at least one plan, which may be a refusal.
#pragma once

#include <memory>

#include "core/plan.h"
#include "cpu/conv/cost.h"
#include "cpu/conv/packed_buffer.h"
#include "cpu/conv/problem.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace dilconv::cpu {

std::vector<Plan> plan_direct(const Conv& conv, const Settings& settings);
std::vector<Plan> plan_narrow(const Conv& conv, const Settings& settings);
std::vector<Plan> plan_depthwise(const Conv& conv, const Settings& settings);
std::vector<Plan> plan_grouped(const Conv& conv, const Settings& settings);
std::vector<Plan> plan_matrix(const Conv& conv, const Settings& settings);
std::vector<Plan> plan_winograd(const Conv& conv, const Settings& settings);
std::vector<Plan> plan_fft(const Conv& conv, const Settings& settings);

Plan plan_direct_weight_grad(const Conv& conv, const Settings& settings);
// Writes the epilogue of a zero sum to every output.
Plan plan_fill(const Conv& conv, const Settings& settings);

// What every algorithm's driver holds. A driver's constructor plans, and its run() computes. One
// that reserves `packed` has a pack_weights() too, which fills it before run() is called.
template <class Real>
struct Driver {
  Driver(const Conv& problem, const Settings& settings)
      : conv(problem),
        kernels(kernels_for<Real>(settings.isa)),
        workspace(workers_for(problem, settings)),
        lookahead_storage(workspace.per_worker<Lookahead::Entry>(Lookahead::kStorage)) {
    conv.caches = settings.caches;
  }

  Lookahead new_lookahead(const Launch& launch, int worker) const {
    return Lookahead(workspace.at(lookahead_storage, launch, worker));
  }
  // A task's set of channels and its block, in the order that follows the output's memory, unless
  // the sets' weights are too large to take turns in the cache. Past the last task, the block is
  // past the last too.
  std::pair<Index, Index> split(Index task, Index sets, double weight_bytes = 0) const {
    const Index blocks = blocking.count();
    if (task == sets * blocks) return {0, blocks};
    if (is_planar(conv.output) || is_far(conv.caches, weight_bytes))
      return {task / blocks, task % blocks};
    return {task % sets, task / sets};
  }

  // Caps a block's outputs so that, with `sets` equal tasks a block, the workers finish together.
  double share_of_outputs(Index sets) const {
    const int workers = workspace.workers();
    return sets % workers == 0 ? HUGE_VAL : conv.outputs() * sets / (6 * workers);
  }
  // The same for a forward pass whose sets have small weights. Workers that shared a block of a
  // channels-last output would write to neighbouring cache lines, and keep taking each other's.
  double share_of_written_outputs(Index sets) const {
    const double own = is_planar(conv.output) || conv.pass != Pass::forward
                           ? HUGE_VAL
                           : std::ceil(conv.outputs() / workspace.workers());
    return std::min(share_of_outputs(sets), own);
  }
  // How many Reals, or cells of `width` Reals, fill this share of the core's cache.
  double cache_room(double share, Index width = 1) const {
    return share * core_cache_bytes(conv.caches) / (width * sizeof(Real));
  }

  // Calls pack(part, worker) for the parts of the packed weight, on the threads worth waking.
  template <class Pack>
  void for_each_packed_part(const Launch& launch, Index parts, const Pack& pack) const {
    for_each_task(launch, packing_workers(), parts, pack);
  }
  // What packing adds to a run, given the cycles that it takes one thread.
  double packing_cycles(double work, Index parts) const {
    if (packed.frozen()) return 0;
    // Every worker then reads what the others packed.
    const double crossing = workspace.workers() > 1 ? packed.bytes() * kCrossingCycles : 0;
    return crossing + elapsed(work + packed.bytes() * cycles_per_byte(conv.caches, packed.bytes()),
                              parts, packing_workers());
  }
  int packing_workers() const {
    return static_cast<int>(
        std::clamp<double>(packed.bytes() / (32 * kKiB), 1, workspace.workers()));
  }

  Conv conv;
  const Kernels<Real>& kernels;
  Workspace workspace;
  Slot<Lookahead::Entry> lookahead_storage;
  Blocking blocking;
  PackedBuffer<Real> packed;
  double cycles = 0;
};

template <class Algorithm>
Plan to_plan(const char* name, Algorithm algorithm) {
  const auto shared = std::make_shared<const Algorithm>(std::move(algorithm));
  Plan plan{
      name,
      "",
      "",
      shared->cycles / kCyclesPerSecond,
      shared->workspace.bytes(),
      [shared](const Buffers& buffers, const Launch& launch) { shared->run(buffers, launch); }};
  if constexpr (requires { &Algorithm::pack_weights; }) {
    shared->packed.attach(plan, [shared](const Buffers& buffers, const Launch& launch) {
      shared->pack_weights(buffers, launch);
    });
  }
  return plan;
}

// Picks the type that sums are kept in.
template <template <class> class Algorithm, class... Arguments>
Plan make_plan(const char* name, const Conv& conv, const Arguments&... arguments) {
  return conv.dtype == DType::float64 ? to_plan(name, Algorithm<double>(conv, arguments...))
                                      : to_plan(name, Algorithm<float>(conv, arguments...));
}

// The longest sum of int8 products that a float holds exactly.
constexpr Index kExactInt8Terms = 1024;
// Longer reductions are cut into calls, which keeps their rounding small and operands in cache.
constexpr Index kLongestReduction = 1024;

}  // namespace dilconv::cpu
