#include "cpu/runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <ctime>
#include <optional>
#include <utility>

namespace dilconv::cpu {
namespace {

thread_local std::optional<std::vector<RoundTimes>> timed_rounds;

// Neighbouring tasks share input rows and output pages, so workers take runs that start long and
// shrink.
Index end_of_run(Index first, Index tasks, int workers) {
  return first + std::max<Index>((tasks - first) / (2 * workers), 1);
}

double thread_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

// Each run goes to the worker that would be free first.
RoundTimes time_round(int workers, Index tasks, TaskFunction call, const void* body) {
  std::vector<double> busy(workers);
  const double start = thread_seconds();
  double before = start;
  for (Index first = 0; first < tasks;) {
    for (const Index last = end_of_run(first, tasks, workers); first < last; ++first) {
      call(body, first, 0);
    }
    const double now = thread_seconds();
    *std::ranges::min_element(busy) += now - std::exchange(before, now);
  }
  return {workers, tasks, before - start, std::ranges::max(busy)};
}

}  // namespace

// A round costs more the more workers it has, so each of w needs a share that grows with w:
// work >= kLeastWork * w * (1 + w / 8).
int workers_worth_waking(double work, int threads) {
  constexpr double kLeastWork = 3.2e5;
  return static_cast<int>(
      std::clamp<double>(std::sqrt(16 + 8 * work / kLeastWork) - 4, 1, threads));
}

void run_tasks(const Launch& launch, int workers, Index tasks, TaskFunction call,
               const void* body) {
  workers = static_cast<int>(std::clamp<Index>(tasks, 1, workers));
  if (timed_rounds) return timed_rounds->push_back(time_round(workers, tasks, call, body));
  if (workers == 1) {
    for (Index task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  std::atomic<Index> next{0};
  const auto work = [&](int worker) {
    for (Index first = next.load(std::memory_order_relaxed); first < tasks;) {
      const Index last = end_of_run(first, tasks, workers);
      if (!next.compare_exchange_weak(first, last, std::memory_order_relaxed)) continue;
      for (; first < last; ++first) call(body, first, worker);
    }
  };
  launch.parallel(workers, std::cref(work));
}

void start_timing_tasks() { timed_rounds.emplace(); }

std::vector<RoundTimes> finish_timing_tasks() {
  return std::exchange(timed_rounds, std::nullopt).value_or(std::vector<RoundTimes>{});
}

}  // namespace dilconv::cpu
