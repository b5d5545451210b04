// Hands tasks to threads.
#pragma once

#include <vector>

#include "core/plan.h"

namespace dilconv::cpu {

// How many of the threads a problem of this many multiply-adds can feed.
int workers_worth_waking(double work, int threads);

using TaskFunction = void (*)(const void* body, Index task, int worker);
void run_tasks(const Launch& launch, int workers, Index tasks, TaskFunction call, const void* body);

// One round: calls body(task, worker) for every task in [0, tasks), with worker in [0, workers),
// and returns when all have. A worker that runs out of tasks takes others', so a result must not
// depend on which one ran it.
template <class Body>
void for_each_task(const Launch& launch, int workers, Index tasks, const Body& body) {
  const TaskFunction call = [](const void* erased, Index task, int worker) {
    (*static_cast<const Body*>(erased))(task, worker);
  };
  run_tasks(launch, workers, tasks, call, &body);
}

// In seconds of processor time.
struct RoundTimes {
  int workers;
  Index tasks;
  double work;     // all tasks together
  double longest;  // the busiest worker's, were each on a core of its own
};

// To judge a plan for more cores than there are. Between the two calls, the calling thread runs
// the tasks of its rounds by itself and times each.
void start_timing_tasks();
std::vector<RoundTimes> finish_timing_tasks();

}  // namespace dilconv::cpu
