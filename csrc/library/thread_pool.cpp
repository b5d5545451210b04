#include "library/thread_pool.h"

#include <unistd.h>

#include <chrono>
#include <utility>

namespace dilconv::library {
namespace {

// Longer than most steps that run on one thread. Waking a sleeper takes as long as a small layer.
constexpr std::chrono::microseconds kSpinTime{1000};
constexpr int kSpinsPerYield = 64;

thread_local ThreadPool* entered;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins, and then sleeps. It yields as it spins, in case the awaited thread needs this core.
template <class State>
void wait_while(const std::atomic<State>& state, State old) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point deadline = Clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerYield; ++spin) {
      if (state.load(std::memory_order_acquire) != old) return;
      relax();
    }
    std::this_thread::yield();
  } while (Clock::now() < deadline);
  state.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads) : workers_(threads - 1), process_(getpid()) {
  try {
    for (int w = 0; w < threads - 1; ++w)
      workers_[w].thread = std::thread([this, w] { serve(workers_[w], w + 1); });
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::stop() {
  for (Worker& worker : workers_) {
    worker.state = stopping;
    worker.state.notify_all();
  }
  for (Worker& worker : workers_) {
    // A forked child has the handles but not the threads, so it can only forget them.
    if (getpid() != process_) std::construct_at(&worker.thread);
    if (worker.thread.joinable()) worker.thread.join();
  }
}

ParallelFor ThreadPool::enter() {
  entered = this;
  return [](int count, const std::function<void(int)>& body) { entered->run(count, body); };
}

void ThreadPool::serve(Worker& worker, int number) {
  for (State seen = idle; seen != stopping;) {
    wait_while(worker.state, idle);
    if (seen = offered; !worker.state.compare_exchange_strong(seen, running)) continue;
    try {
      (*body_)(number);
    } catch (...) {
      worker.error = std::current_exception();
    }
    worker.state = idle;
    worker.state.notify_all();
  }
}

void ThreadPool::run(int count, const std::function<void(int)>& body) {
  body_ = &body;
  const int helpers = std::min<int>(count - 1, workers_.size());
  for (int w = 0; w < helpers; ++w) {
    workers_[w].state = offered;
    workers_[w].state.notify_all();
  }
  // Nothing may leave this function while a worker still uses `body`.
  std::exception_ptr error;
  const auto run_here = [&](int number) {
    try {
      body(number);
    } catch (...) {
      error = std::current_exception();
    }
  };
  run_here(0);
  for (int number = helpers + 1; number < count; ++number) run_here(number);
  for (int w = 0; w < helpers; ++w) {
    Worker& worker = workers_[w];
    if (State seen = offered; worker.state.compare_exchange_strong(seen, idle)) {
      run_here(w + 1);
    } else if (seen == running) {
      wait_while(worker.state, running);
    }
    if (worker.error) error = std::exchange(worker.error, nullptr);
  }
  if (error) std::rethrow_exception(error);
}

}  // namespace dilconv::library
