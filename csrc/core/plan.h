// What a back end offers for a problem: one plan per algorithm. Host only.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "core/types.h"

namespace dilconv {

enum class Isa { generic, avx2, avx512, neon };

// Everything besides the problem that a plan may depend on.
struct Settings {
  // Offer every variant of an algorithm, not just its cheapest, for tests and benchmarks.
  bool every_variant = false;
  bool winograd = true;
  // CPU. `isa` must be present. Without `dot_products` its bfloat16 and int8 extensions lie idle.
  int threads = 1;
  Isa isa = Isa::generic;
  bool dot_products = true;
  // CUDA.
  bool tf32 = false;
  int multiprocessors = 1;
};

using Buffers = std::array<void*, 8>;

// Calls body(0) to body(count - 1), concurrently if it can, and returns when all have.
using ParallelFor = void (*)(int count, const std::function<void(int)>& body);

constexpr std::size_t kWorkspaceAlignment = 256;

struct Launch {
  void* workspace = nullptr;       // Plan::workspace bytes, aligned and uninitialised
  ParallelFor parallel = nullptr;  // CPU
  void* stream = nullptr;          // CUDA
};

// Immutable once made, so threads may share one.
struct Plan {
  std::string algorithm;
  std::string variant;  // such as a tile shape; may be empty
  std::string refusal;  // why the algorithm declines; empty when it accepts
  double cost = 0;      // estimated seconds
  std::size_t workspace = 0;
  std::function<void(const Buffers&, const Launch&)> run;
};

inline Plan declined(std::string algorithm, std::string refusal) {
  Plan plan;
  plan.algorithm = std::move(algorithm);
  plan.refusal = std::move(refusal);
  return plan;
}

}  // namespace dilconv
