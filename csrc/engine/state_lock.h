// The one lock over the tables that threads share. It is held for a look-up or an insertion, never
// while planning, computing or calling Python.
#pragma once

#include <pthread.h>

#include <mutex>

namespace dilconv::engine {

[[nodiscard]] inline std::unique_lock<std::mutex> lock_state() {
  static std::mutex mutex;
  // A forked child must not inherit it from a thread that does not exist there.
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return std::unique_lock(mutex);
}

}  // namespace dilconv::engine
