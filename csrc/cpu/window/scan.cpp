// Scans. A task takes a band of columns down the whole axis, through scratch memory a block at a
// time. Lines that are short share a block.
#include "cpu/runtime/threads.h"
#include "cpu/window/backend.h"
#include "cpu/window/window_kernels.h"

namespace dilconv::cpu {
namespace {

using namespace window;

constexpr Index kBlockSize = 2048;
constexpr Index kWidestBand = 1024;
constexpr Index kNarrowestBand = 32;

struct Scanner {
  ScanProblem problem;
  WindowKernels kernels;
  Index band, bands;  // columns per task, and tasks across the inner axis
  Index lines;        // outer entries per task; above 1 only if they fit in a block
  Index buffer_bytes = scratch_bytes(kBlockSize, sizeof(double));

  void run(Index task, const Buffers& buffers, char* scratch) const {
    const Index first_line = task / bands * lines, column = task % bands * band;
    const Index count = std::min(lines, problem.outer - first_line);
    const Index columns = std::min(band, problem.inner - column), most_rows = kBlockSize / columns;
    char* factors = problem.scan == Scan::recurrence ? scratch + buffer_bytes : nullptr;
    for (Index done = 0; done < problem.length; done += most_rows) {
      const Index rows = std::min(most_rows, problem.length - done);
      const Index row = problem.reverse ? problem.length - done - rows : done;
      const Index offset = ((first_line * problem.length + row) * problem.inner + column) *
                           element_size(problem.dtype);
      const Rows block = columns == problem.inner ? Rows{1, count * rows * columns}
                                                  : Rows{count * rows, columns, problem.inner};
      kernels.load(scratch, byte_offset(buffers[kScanOperand], offset), block);
      if (factors) kernels.load(factors, byte_offset(buffers[kScanFactors], offset), block);
      for (Index line = 0; line < count; ++line) {
        const Index at = line * rows * columns * kernels.bytes;
        kernels.scan(scratch + at, factors ? factors + at : nullptr, scratch + 2 * buffer_bytes,
                     done == 0, {rows, columns, problem.exclusive, problem.reverse});
      }
      kernels.store(byte_offset(buffers[kScanResult], offset), nullptr, scratch, block, nullptr);
    }
  }
};

}  // namespace

std::vector<Plan> plan_scan(const ScanProblem& problem, const Settings& settings) {
  const Reducer reducer = problem.scan == Scan::prod ? Reducer::prod : Reducer::sum;
  const double cycles = static_cast<double>(problem.outer) * problem.length * (problem.inner + 3.0);
  const int workers = useful_workers(cycles, settings.threads);
  const Index share = ceil_div(problem.inner, ceil_div(workers, problem.outer));
  const Index band = std::min({round_up(share, kNarrowestBand), kWidestBand, problem.inner});
  const Scanner scanner{
      problem, window_kernels(settings.isa, problem.dtype, reducer, Pairing::none), band,
      ceil_div(problem.inner, band), std::max<Index>(kBlockSize / (problem.length * band), 1)};
  const Index worker_bytes = 3 * scanner.buffer_bytes;
  const Index tasks = ceil_div(problem.outer, scanner.lines) * scanner.bands;
  return {{"serial", "", "", cycles / workers / kCyclesPerSecond,
           static_cast<std::size_t>(workers * worker_bytes),
           [=](const Buffers& buffers, const Launch& launch) {
             for_each_task(launch, workers, tasks, [&](Index task, int worker) {
               scanner.run(task, buffers, byte_offset(launch.workspace, worker * worker_bytes));
             });
           }}};
}

}  // namespace dilconv::cpu
