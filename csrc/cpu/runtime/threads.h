// Hands tasks to threads.
#pragma once

#include <algorithm>
#include <atomic>

#include "core/plan.h"

namespace dilconv::cpu {

// Calls body(task, worker) for every task in [0, tasks), with worker in [0, workers). Tasks go to
// whichever worker is free, so a result must not depend on which one ran it.
template <class Body>
void for_each_task(const Launch& launch, int workers, Index tasks, const Body& body) {
  if (workers == 1 || tasks == 1) {
    for (Index task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  // Neighbouring tasks share input rows and output pages, so workers take runs that start long
  // and shrink.
  std::atomic<Index> next{0};
  launch.parallel(static_cast<int>(std::min<Index>(workers, tasks)), [&](int worker) {
    for (Index first = next; first < tasks;) {
      const Index last = first + ceil_div(tasks - first, 2 * workers);
      if (!next.compare_exchange_weak(first, last)) continue;
      for (; first < last; ++first) body(first, worker);
    }
  });
}

}  // namespace dilconv::cpu
