#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"
#include "cpu/steps/steps.h"

namespace dilconv::cpu {

int workers_to_move(double values, const Settings& settings) {
  constexpr double kMultiplyAddsPerValue = 16;  // in the time that moving one takes
  return workers_worth_waking(kMultiplyAddsPerValue * values, settings.threads);
}

Plan plan_tasks(const char* name, int workers, Index tasks, Index scratch, StepTask body) {
  Workspace workspace(workers);
  const Slot<float> slot = workspace.per_worker<float>(scratch);
  return {name,
          "",
          "",
          0,
          workspace.bytes(),
          [=, body = std::move(body)](const Buffers& buffers, const Launch& launch) {
            for_each_task(launch, workers, tasks, [&](Index task, int worker) {
              body(buffers, task, workspace.at(slot, launch, worker));
            });
          }};
}

}  // namespace dilconv::cpu
