// A Program for inputs of one size and layout: the kernels to call, and where each tensor lies.
// Immutable once made, so threads may share one.
#pragma once

#include "engine/packed_weights.h"
#include "engine/view.h"

namespace dilconv::engine {

// The storages are the inputs, the constants, the outputs, and then the parts of the arena.
struct Frame {
  std::span<std::byte* const> storages;
  std::span<const std::shared_ptr<PackedWeights>> packed;  // by constant
  Launch launch;

  void* at(Place place) const {
    return place.storage < 0 ? nullptr : storages[place.storage] + place.bytes;
  }
};

// A Plan with its buffers.
struct BoundPlan {
  Plan plan;
  std::vector<std::pair<int, Place>> buffers;
  Index weight = -1;  // the constant that it packs, if any
  std::size_t packing_bytes = 0;

  Buffers addresses(const Frame&) const;
  // Null if it packs nothing. The caller keeps it for as long as the plan runs.
  std::shared_ptr<void> packed(const Frame&) const;
  void run(const Frame&) const;
};

// What `explain` and the benchmarks are told of a kernel.
struct Note {
  Index step;  // negative for a copy of an input or a constant
  std::string op, problem, algorithm, variant;
};

struct Call {
  std::vector<Note> notes;
  std::vector<int> storages;  // that it touches
  // The first of these may be one of the others, if nothing reads that afterwards.
  std::vector<int> may_share;
  std::size_t workspace = 0;
  std::function<void(const Frame&)> run;
};

struct Conditions {
  Settings settings;
  std::optional<std::string> algorithm, variant;  // of every convolution, if forced
  std::optional<bool> strips;                     // in place of the cost model's choice

  bool operator==(const Conditions&) const = default;
};

// How much each constant may be packed into. A model decides it once, for all sizes of input.
struct PackingBudgets {
  std::size_t shared = kSharedPackingBytes;  // this model's part of it
  std::vector<std::size_t> bytes{};          // by constant; empty until decided
};

struct Schedule {
  // Throws ArgumentError unless every step suits its operands. The views' places are not read.
  Schedule(const Program&, std::span<const View> inputs, const Conditions&, PackingBudgets&);

  std::size_t bytes() const { return arena_bytes + workspace_bytes; }

  std::vector<View> outputs;
  std::vector<Call> calls;
  std::vector<std::size_t> offsets;  // in the arena, of the storages that lie there
  std::size_t arena_bytes = 0, workspace_bytes = 0;
};

// Gives storages of these sizes, numbered from `first`, offsets at which no two overlap while both
// are in use. Returns the arena's size.
std::size_t plan_memory(const std::vector<Call>&, int first, const std::vector<std::size_t>& sizes,
                        std::vector<std::size_t>& offsets);

}  // namespace dilconv::engine
