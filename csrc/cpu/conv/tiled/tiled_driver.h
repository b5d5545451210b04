// What the drivers that transform tiles have in common.
#pragma once

#include <atomic>

#include "cpu/conv/driver.h"
#include "cpu/conv/tiled/tile_kernels.h"

namespace dilconv::cpu::tiled {

// One run of a pass.
struct Run {
  const Buffers& buffers;
  const Launch& launch;
  // In a weight gradient: the sum of the squares of the terms that tiles add in and take out again,
  // as far as those are outliers. It is infinite if a result was not finite.
  mutable std::atomic<double> doubt = 0;

  void add_doubt(double more) const {
    for (double seen = doubt; !doubt.compare_exchange_weak(seen, seen + more);) continue;
  }
};

// One thread's view of a run.
struct Worker {
  const Run& run;
  const Workspace& workspace;
  int index;
  Lookahead& later;  // tensor memory, paced over the whole task
  const Buffers& buffers = run.buffers;

  template <class T>
  T* at(Slot<T> slot) const {
    return workspace.at(slot, run.launch, index);
  }
};

struct TiledDriver : Driver<float> {
  TiledDriver(const Conv& problem, const Settings& settings)
      : Driver(problem, settings), tile_kernels(tile_kernels_for(settings.isa)) {
    // Slow fetches would hold up the transforms' own traffic with level 2.
    conv.fetches_ahead = !conv.caches.is_level3_slow;
  }

  template <class Body>
  void as_worker(const Run& run, int index, const Body& body) const {
    Lookahead later = new_lookahead(run.launch, index);
    body(Worker{run, workspace, index, later});
  }
  // One round, of body(task, worker).
  template <class Body>
  void share_out(const Run& run, Index tasks, const Body& body) const {
    for_each_task(run.launch, workspace.workers(), tasks, [&](Index task, int index) {
      as_worker(run, index, [&](const Worker& worker) { body(task, worker); });
    });
  }
  double byte_cycles(double footprint) const { return cycles_per_byte(conv.caches, footprint); }

  const TileKernels& tile_kernels;
};

// A pass with all its choices made.
struct Candidate {
  std::string variant;
  double cycles;
  std::size_t workspace;
  std::function<void(const Run&)> run;
  WeightPacking packing{};
};

// A Pass whose `packed_bytes()` is not 0 has a `pack(run)` and a `packed_layout()` too.
template <class Pass, class... Arguments>
Candidate make_candidate(const Arguments&... arguments) {
  const auto pass = std::make_shared<const Pass>(arguments...);
  Candidate candidate{pass->variant(), pass->cycles, pass->workspace.bytes(),
                      std::bind_front(&Pass::run, pass)};
  if constexpr (requires { pass->packed_bytes(); }) {
    if (pass->packed_bytes() == 0) return candidate;
    candidate.variant += ", packed";
    candidate.packing = {
        pass->packed_bytes(), pass->packed_layout(),
        [pass](const Buffers& buffers, const Launch& launch) { pass->pack({buffers, launch}); }};
  }
  return candidate;
}

}  // namespace dilconv::cpu::tiled
