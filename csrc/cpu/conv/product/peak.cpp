// Measures the arithmetic limit that benchmarks compare kernels with.
#include <chrono>

#include "cpu/conv/backend.h"
#include "cpu/conv/product/multiplier.h"

namespace dilconv::cpu {

double peak_rate(const Settings& settings, DType dtype, ParallelFor parallel) {
  // One register tile whose operands never move, so that only the arithmetic takes time.
  constexpr Index kDepth = 1 << 20;
  const Kernels<float>& kernels = kernels_for<float>(settings.isa);
  ConvProblem problem;
  problem.dtype = dtype;
  const Multiplier<float>& multiplier = multiplier_for(kernels, problem, settings);
  const Index columns = kernels.product_vectors * kernels.lanes;
  const auto run_tile = [&](int) {
    alignas(64) float operand[64] = {}, sums[kProductRows * 64];
    const Segment segment{0, 0, kDepth};
    multiplier.multiply({.a = operand,
                         .b = operand,
                         .c = sums,
                         .rows = kProductRows,
                         .vectors = kernels.product_vectors,
                         .a_row = 1,
                         .c_row = columns,
                         .segments = &segment,
                         .segment_count = 1});
  };
  std::chrono::duration<double> shortest = std::chrono::hours(1);
  for (int trial = 0; trial < 20; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    parallel(settings.threads, run_tile);
    shortest = std::min<decltype(shortest)>(shortest, std::chrono::steady_clock::now() - start);
  }
  return 2.0 * settings.threads * kDepth * kProductRows * columns * multiplier.channels /
         shortest.count();
}

}  // namespace dilconv::cpu
