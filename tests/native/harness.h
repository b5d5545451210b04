// What a test program needs from the back end it is linked against: the CPU's, the emulated CUDA
// one, or CUDA on a GPU. `backend` names its namespace.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/plan.h"

#ifdef DILCONV_TEST_CUDA
#include "cuda/conv/backend.h"
#else
#include "cpu/conv/backend.h"
#include "cpu/runtime/isa.h"
#endif

namespace dilconv::test {

#ifdef DILCONV_TEST_CUDA
namespace backend = cuda;
#else
namespace backend = cpu;
#endif

struct Configuration {
  std::string name;
  Settings settings;
};

// Every instruction set or feature of the back end. `turn` varies the number of threads or
// multiprocessors; all ask for every variant.
std::vector<Configuration> configurations(int turn);

// Takes turns at 1 to 64 threads and at small, usual and large caches.
inline void vary_machine(Settings& settings, int turn) {
  settings.threads = std::array{7, 1, 64, 3, 32}[turn % 5];
  settings.caches = std::array{Caches{16 << 10, 64 << 10, 1 << 20, 4}, Caches{},
                               Caches{128 << 10, 4 << 20, 256 << 20, 64}}[turn / 2 % 3];
}
inline std::string describe_machine(const Settings& settings) {
  return "threads=" + std::to_string(settings.threads) +
         " level2=" + std::to_string(settings.caches.level2);
}

// Host memory that stands for one of a plan's buffers; empty for a null one.
struct Memory {
  void* data = nullptr;
  std::size_t bytes = 0;
};

// Runs the plan to completion, with a poisoned workspace of the exact size. On a GPU the buffers
// are copied there, keeping their alignment, and back.
void execute(const Plan& plan, const std::vector<Memory>& buffers);

}  // namespace dilconv::test
