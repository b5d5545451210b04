// What a test program needs from the back end it is linked against: the CPU's, the emulated CUDA
// one, or CUDA on a GPU. `backend` names its namespace.
#pragma once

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

// Host memory that stands for one of a plan's buffers; empty for a null one.
struct Memory {
  void* data = nullptr;
  std::size_t bytes = 0;
};

// Runs the plan to completion, with a poisoned workspace of the exact size. On a GPU the buffers
// are copied there, keeping their alignment, and back.
void execute(const Plan& plan, const std::vector<Memory>& buffers);

}  // namespace dilconv::test
