// Scans of (outer, length, inner), with one thread per chunk of a line.
//
// A first launch sums up each chunk. In the second, a thread folds the summaries before its chunk
// and then scans it. A line has no more chunks than a chunk has elements, so the work is linear.
#include "cuda/window/access.cuh"
#include "cuda/window/backend.h"

namespace dilconv::cuda {
namespace window {
namespace {

constexpr Index kThreadsPerMultiprocessor = 1024;

// A chunk takes the running total t to combine(scale * t, value).
template <class Work>
struct Summary {
  Work scale, value;
};

template <class Work, class Op>
struct ScanChunks {
  static constexpr int kThreads = kBlockThreads;
  ScanProblem problem;
  Index chunk_length, chunks;
  Summary<Work>* summaries;  // (outer, chunks, inner)
  void* operand;
  void* factors;
  void* result;  // null in the first launch

  DILCONV_HOST_DEVICE Index items() const { return problem.outer * chunks * problem.inner; }

  DILCONV_DEVICE void operator()(Index block) const {
    const Index item = item_index(block);
    if (item >= items()) return;
    Index line = item;
    const Index column = split(line, problem.inner), chunk = split(line, chunks);
    Work scale = 1, total = Op::template identity<Work>();
    for (Index back = result ? chunk : 0; back > 0; --back) {
      const Summary<Work> summary = summaries[item - back * problem.inner];
      total = Op::combine(back == chunk ? total : summary.scale * total, summary.value);
    }
    const Index begin = chunk * chunk_length;
    const Index end = chunk + 1 == chunks ? problem.length : begin + chunk_length;
    for (Index i = begin; i < end; ++i) {
      const Index row = problem.reverse ? problem.length - 1 - i : i;
      const Index at = (line * problem.length + row) * problem.inner + column;
      if (factors) {
        const Work factor = read<Work>(factors, problem.dtype, at);
        scale *= factor;
        total *= factor;
      }
      const Work before = total;
      total = Op::combine(total, read<Work>(operand, problem.dtype, at));
      if (result) write(result, problem.dtype, at, problem.exclusive ? before : total);
    }
    if (!result) summaries[item] = {scale, total};
  }
};

template <class Work, class Op>
Plan make_plan(const ScanProblem& problem, Index most_chunks) {
  ScanChunks<Work, Op> kernel{};
  kernel.problem = problem;
  kernel.chunk_length = ceil_div(problem.length, most_chunks);
  kernel.chunks = ceil_div(problem.length, kernel.chunk_length);
  const double elements = static_cast<double>(problem.outer) * problem.length * problem.inner;
  return {"chunks",
          std::to_string(kernel.chunks),
          "",
          3 * elements * sizeof(Work) / kBytesPerSecond,
          kernel.chunks > 1 ? kernel.items() * sizeof(Summary<Work>) : 0,
          [kernel](const Buffers& buffers, const Launch& where) {
            auto bound = kernel;
            bound.summaries = static_cast<Summary<Work>*>(where.workspace);
            bound.operand = buffers[kScanOperand];
            bound.factors = buffers[kScanFactors];
            if (bound.chunks > 1) launch_items(bound, bound.items(), where.stream);
            bound.result = buffers[kScanResult];
            launch_items(bound, bound.items(), where.stream);
          }};
}

}  // namespace
}  // namespace window

std::vector<Plan> plan_scan(const ScanProblem& problem, const Settings& settings) {
  const Index wanted = ceil_div(settings.multiprocessors * window::kThreadsPerMultiprocessor,
                                problem.outer * problem.inner);
  const Index chunks = std::min(wanted, static_cast<Index>(std::sqrt(problem.length)));
  return {window::with_working_type(problem.dtype, [&](auto work) {
    using Work = decltype(work);
    return problem.scan == Scan::prod ? window::make_plan<Work, Product>(problem, chunks)
                                      : window::make_plan<Work, Sum>(problem, chunks);
  })};
}

}  // namespace dilconv::cuda
