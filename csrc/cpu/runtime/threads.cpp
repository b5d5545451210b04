#include "cpu/runtime/threads.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <ctime>
#include <optional>
#include <utility>

#include "cpu/runtime/subnormals.h"

namespace dilconv::cpu {
namespace {

thread_local std::optional<std::vector<RoundTimes>> timed_rounds;

// Deals tasks out. Each worker has a stretch of its own, so that from one layer or call to the next
// it meets the same part of a tensor, which its caches may still hold. When that is done, it helps
// the others.
class Shares {
 public:
  Shares(Index tasks, int workers) : shares_(workers) {
    for (int w = 0; w < workers; ++w) {
      shares_[w].next.store(ceil_div(tasks * w, workers), std::memory_order_relaxed);
      shares_[w].end = ceil_div(tasks * (w + 1), workers);
    }
  }

  // Empty when none is left. `passed` counts the shares that this worker has found empty.
  Range take(int worker, int& passed) {
    for (; passed < std::ssize(shares_); ++passed) {
      Share& share = shares_[(worker + passed) % shares_.size()];
      // Neighbouring tasks share input rows and output pages, so runs start long and shrink.
      for (Index first = share.next.load(std::memory_order_relaxed); first < share.end;) {
        const Index last = first + std::max<Index>((share.end - first) / 3, 1);
        if (share.next.compare_exchange_weak(first, last, std::memory_order_relaxed)) {
          return {first, last};
        }
      }
    }
    return {};
  }

 private:
  struct alignas(128) Share {
    std::atomic<Index> next;
    Index end;
  };
  std::vector<Share> shares_;
};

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
  Shares shares(tasks, workers);
  for (Index left = tasks; left > 0;) {
    const auto worker = std::ranges::min_element(busy);
    int passed = 0;
    const Range run = shares.take(static_cast<int>(worker - busy.begin()), passed);
    for (Index task = run.begin; task < run.end; ++task, --left) call(body, task, 0);
    const double now = thread_seconds();
    *worker += now - std::exchange(before, now);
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
  Shares shares(tasks, workers);
  // The mode belongs to a thread, and a result may not depend on which one computed it.
  const bool as_zero = SubnormalMode::takes_as_zero();
  const auto work = [&](int worker) {
    const SubnormalMode mode(as_zero);
    int passed = 0;
    for (Range run; !(run = shares.take(worker, passed)).empty();) {
      for (Index task = run.begin; task < run.end; ++task) call(body, task, worker);
    }
  };
  launch.parallel(workers, std::cref(work));
}

void start_timing_tasks() { timed_rounds.emplace(); }

std::vector<RoundTimes> finish_timing_tasks() {
  return std::exchange(timed_rounds, std::nullopt).value_or(std::vector<RoundTimes>{});
}

}  // namespace dilconv::cpu
