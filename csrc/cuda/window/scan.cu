// Scans of (outer, length, inner), with a team of lanes per chunk of a line.
//
// Lanes run along memory: a team is one lane where `inner` is wide, and otherwise up to a warp that
// takes neighbouring elements and scans them by shuffles. A first launch sums up each chunk. In the
// second, a team folds the summaries before its chunk and then scans it. A line has no more chunks
// than a chunk has elements, so the work is linear.
#include <bit>

#include "cuda/window/access.cuh"
#include "cuda/window/backend.h"

namespace dilconv::cuda {
namespace window {
namespace {

constexpr Index kThreadsPerMultiprocessor = 1024;
// From this many columns on, neighbouring lanes fill a 32-byte sector without a team.
constexpr Index kWideColumns = 8;

// A stretch of a line takes the running total t to combine(scale * t, value). Only a recurrence
// has a scale other than 1.
template <class Work>
struct Summary {
  Work scale, value;
};

template <class Work, class Op, bool kRecurs>
struct ScanChunks {
  static constexpr int kThreads = kBlockThreads;
  // A lane loads this many elements before it needs the first.
  static constexpr int kAhead = 4;
  using Stretch = Summary<Work>;

  ScanProblem problem;
  Index chunk_length, chunks;
  int team_bits;
  Stretch* summaries;  // (outer, chunks, inner)
  void* operand;
  void* factors;
  void* result;  // null in the first launch

  DILCONV_HOST_DEVICE Index teams() const { return problem.outer * chunks * problem.inner; }
  DILCONV_DEVICE int team() const { return 1 << team_bits; }
  DILCONV_DEVICE int member() const { return thread_index() & (team() - 1); }
  DILCONV_DEVICE static Stretch nothing() { return {1, Op::template identity<Work>()}; }

  DILCONV_DEVICE static Stretch join(Stretch first, Stretch second) {
    if constexpr (kRecurs) {
      // A product of factors may overflow where the total that it scales is still 0.
      const bool vanishes = first.value == 0 && second.scale == second.scale;
      return {first.scale * second.scale,
              (vanishes ? 0 : second.scale * first.value) + second.value};
    } else {
      return {1, Op::combine(first.value, second.value)};
    }
  }

  DILCONV_DEVICE static Stretch of_lane(Stretch stretch, int lane) {
    return kRecurs ? shuffle(stretch, lane) : Stretch{1, shuffle(stretch.value, lane)};
  }

  // Warp operation: appends each member's stretch to `total`, in order. Returns the running value
  // after this member's, or for an exclusive scan before it.
  DILCONV_DEVICE Work extend(Stretch& total, Stretch mine) const {
    Work before = total.value;
    DILCONV_NO_UNROLL
    for (int gap = 1; gap < team(); gap *= 2) {
      const Stretch earlier = of_lane(mine, thread_index() - gap);
      if (member() >= gap) mine = join(earlier, mine);
    }
    total = mine = join(total, mine);
    if (team_bits > 0) {
      total = of_lane(mine, thread_index() | (team() - 1));
      const Work previous = shuffle(mine.value, thread_index() - 1);
      if (member() > 0) before = previous;
    }
    return problem.exclusive ? before : mine.value;
  }

  // Every lane takes the same number of steps, whatever its team has to do.
  DILCONV_DEVICE void operator()(Index block) const {
    const Index item = item_index(block) >> team_bits;
    const bool exists = item < teams();
    Index line = item;
    const Index column = split(line, problem.inner), chunk = split(line, chunks);
    Stretch total = nothing();
    DILCONV_NO_UNROLL
    for (Index first = 0; result && first < chunks - 1; first += team()) {
      const Index back = chunk - first - member();
      extend(total, exists && back > 0 ? summaries[item - back * problem.inner] : nothing());
    }
    const Index begin = chunk * chunk_length + member();
    const Index row = problem.reverse ? problem.length - 1 - begin : begin;
    const Index pitch = (problem.reverse ? -problem.inner : problem.inner) * team();
    const Index left = exists ? std::min(chunk_length - member(), problem.length - begin) : 0;
    Index at = (line * problem.length + row) * problem.inner + column;
    DILCONV_NO_UNROLL
    for (Index done = 0; done < chunk_length; done += kAhead * team(), at += kAhead * pitch) {
      Stretch elements[kAhead];
      DILCONV_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        elements[i] = nothing();
        if (done + i * team() >= left) continue;
        elements[i].value = read<Work>(operand, problem.dtype, at + i * pitch);
        if (kRecurs) elements[i].scale = read<Work>(factors, problem.dtype, at + i * pitch);
      }
      DILCONV_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (done + i * team() >= chunk_length) break;
        const Work value = extend(total, elements[i]);
        if (result && done + i * team() < left) write(result, problem.dtype, at + i * pitch, value);
      }
    }
    if (!result && exists && member() == 0) summaries[item] = total;
  }
};

template <class Work, class Op, bool kRecurs = false>
Plan make_plan(const ScanProblem& problem, const Settings& settings) {
  ScanChunks<Work, Op, kRecurs> kernel{};
  kernel.problem = problem;
  const Index most_members =
      problem.inner < kWideColumns ? std::min<Index>(problem.length, kWarp) : 1;
  kernel.team_bits = std::bit_width(static_cast<unsigned>(most_members - 1));
  const Index team = Index{1} << kernel.team_bits;
  const Index wanted = ceil_div(settings.multiprocessors * kThreadsPerMultiprocessor,
                                problem.outer * problem.inner * team);
  const Index most_chunks = std::min(wanted, static_cast<Index>(std::sqrt(problem.length)));
  kernel.chunk_length = round_up(ceil_div(problem.length, most_chunks), team);
  kernel.chunks = ceil_div(problem.length, kernel.chunk_length);
  const double elements = static_cast<double>(problem.outer) * problem.length * problem.inner;
  return {"chunks",
          std::to_string(kernel.chunks),
          "",
          3 * elements * sizeof(Work) / kBytesPerSecond,
          kernel.chunks > 1 ? kernel.teams() * sizeof(Summary<Work>) : 0,
          [kernel, threads = kernel.teams() * team](const Buffers& buffers, const Launch& where) {
            auto bound = kernel;
            bound.summaries = static_cast<Summary<Work>*>(where.workspace);
            bound.operand = buffers[kScanOperand];
            bound.factors = buffers[kScanFactors];
            if (bound.chunks > 1) launch_items(bound, threads, where.stream);
            bound.result = buffers[kScanResult];
            launch_items(bound, threads, where.stream);
          }};
}

}  // namespace
}  // namespace window

std::vector<Plan> plan_scan(const ScanProblem& problem, const Settings& settings) {
  return {window::with_working_type(problem.dtype, [&](auto work) {
    using Work = decltype(work);
    if constexpr (std::is_floating_point_v<Work>) {
      if (problem.scan == Scan::recurrence)
        return window::make_plan<Work, Sum, true>(problem, settings);
    }
    return problem.scan == Scan::prod ? window::make_plan<Work, Product>(problem, settings)
                                      : window::make_plan<Work, Sum>(problem, settings);
  })};
}

}  // namespace dilconv::cuda
