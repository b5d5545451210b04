// Runs the convolution tests on as many real threads as their settings allow.
//
// The cases are far too small to wake 64 threads, and the first thread to start would take all
// their tasks. So this file compiles the task runner under other names, and wraps it.
#include <thread>

#include "cpu/runtime/threads.h"
#include "harness.h"

#define run_tasks run_tasks_as_shipped
#define workers_worth_waking workers_as_shipped
#include "cpu/runtime/threads.cpp"
#undef run_tasks
#undef workers_worth_waking

extern "C" const char* __tsan_default_options() { return "halt_on_error=1:abort_on_error=1"; }

namespace dilconv::cpu {

int workers_worth_waking(double, int threads) { return threads; }

void run_tasks(const Launch& launch, int workers, Index tasks, TaskFunction call,
               const void* body) {
  Launch threaded = launch;
  threaded.parallel = [](int count, const std::function<void(int)>& work) {
    std::vector<std::jthread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(work, i);
  };
  const auto after_the_others_start = [&](Index task, int worker) {
    if (workers > 1 && task < workers) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    call(body, task, worker);
  };
  const TaskFunction delayed = [](const void* erased, Index task, int worker) {
    (*static_cast<decltype(&after_the_others_start)>(erased))(task, worker);
  };
  run_tasks_as_shipped(threaded, workers, tasks, delayed, &after_the_others_start);
}

}  // namespace dilconv::cpu

namespace dilconv::test {

std::vector<Configuration> configurations(int) {
  static int turn = 0;
  Settings settings;
  settings.every_variant = true;
#ifndef __SANITIZE_THREAD__
  settings.isa = cpu::available_isas().back();
#endif
  do vary_machine(settings, turn++);
  while (settings.threads == 1);
  return {{describe_machine(settings), settings}};
}

}  // namespace dilconv::test
