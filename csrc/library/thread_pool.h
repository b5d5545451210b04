// The threads of one context, in place of torch's.
#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "core/plan.h"

namespace dilconv::library {

// Worker w always gets number w of a round, so it meets the part of a tensor that its caches hold.
// A number that its worker has not taken up by the time the caller is done is run by the caller, so
// a sleeping or preempted worker holds nothing up.
class ThreadPool {
 public:
  // The caller's thread is one of the `threads`. Throws std::system_error.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  // Makes what it returns run on this pool, when called from this thread.
  ParallelFor enter();

 private:
  enum State : int { idle, offered, running, stopping };
  struct alignas(128) Worker {
    std::atomic<State> state = idle;
    std::exception_ptr error;
    std::thread thread;
  };

  void run(int count, const std::function<void(int)>& body);
  void serve(Worker&, int number);
  void stop();

  std::vector<Worker> workers_;
  const std::function<void(int)>* body_ = nullptr;
  int process_;
};

}  // namespace dilconv::library
