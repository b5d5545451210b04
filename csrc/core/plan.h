// What a back end offers for a problem: one plan per algorithm. Host only.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "core/types.h"

namespace dilconv {

enum class Isa { generic, avx2, avx512, neon };

// The processor's data caches, in bytes. Levels 1 and 2 are what one core has to itself.
struct Caches {
  Index level1 = 32 << 10;
  Index level2 = 1 << 20;
  Index level3 = 32 << 20;
  int level3_cores = 8;  // that share one level 3 cache
  // As on Intel's servers, where a line crosses a mesh from level 3, and from another core alike.
  bool is_level3_slow = false;

  bool operator==(const Caches&) const = default;
};

// Everything besides the problem that a plan may depend on.
struct Settings {
  // Offer every variant of an algorithm, not just its cheapest, for tests and benchmarks.
  bool every_variant = false;
  bool winograd = true;
  // The weight is a constant, so a plan may offer a WeightPacking and leave its cost out.
  bool frozen = false;
  // CPU. `isa` must be present. Without `dot_products` its bfloat16 and int8 extensions lie idle.
  int threads = 1;
  Isa isa = Isa::generic;
  bool dot_products = true;
  // CUDA.
  bool tf32 = false;
  int multiprocessors = 1;
  // CPU.
  Caches caches{};
  // With `frozen`: no WeightPacking larger than this is offered.
  std::size_t most_packed_bytes = SIZE_MAX;
  // With `frozen`: offer smaller packings too, for a caller that shares a budget among weights.
  bool every_packing = false;

  bool operator==(const Settings&) const = default;
};

// The addresses that a plan works on, by position. Any that was never set is null.
class Buffers {
 public:
  Buffers() = default;
  Buffers(std::initializer_list<void*> addresses) { std::ranges::copy(addresses, addresses_); }

  void* operator[](std::size_t i) const { return addresses_[i]; }
  void set(std::size_t i, void* address) { addresses_[i] = address; }

 private:
  void* addresses_[16] = {};
};

// Calls body(0) to body(count - 1), concurrently if it can, and returns when all have.
using ParallelFor = void (*)(int count, const std::function<void(int)>& body);

constexpr std::size_t kWorkspaceAlignment = 256;

struct Launch {
  void* workspace = nullptr;       // Plan::workspace bytes, aligned and uninitialised
  ParallelFor parallel = nullptr;  // CPU
  void* stream = nullptr;          // CUDA
};

using Step = std::function<void(const Buffers&, const Launch&)>;

// A constant weight in the form that a plan reads, made once for any number of runs.
struct WeightPacking {
  std::size_t bytes = 0;  // 0: the plan reads the weight itself
  // Plans with equal layouts pack one weight to the same bytes, and so may share them.
  std::string layout;
  // Reads kWeight and writes kPackedWeight, in the plan's workspace.
  Step pack;
};

// Immutable once made, so threads may share one.
struct Plan {
  std::string algorithm;
  std::string variant;  // such as a tile shape; may be empty
  std::string refusal;  // why the algorithm declines; empty when it accepts
  double cost = 0;      // estimated seconds
  std::size_t workspace = 0;
  Step run;
  WeightPacking packing{};
  // Whether it heeds Epilogue::moments. Otherwise its caller must read the result again for them.
  bool gives_moments = false;
  // Whether its vectors run along rows, so that it would rather have channels-first tensors.
  bool is_planar = false;
};

inline Plan declined(std::string algorithm, std::string refusal) {
  Plan plan;
  plan.algorithm = std::move(algorithm);
  plan.refusal = std::move(refusal);
  return plan;
}

}  // namespace dilconv
