// Lays a plan's buffers out in its workspace: each worker's own, then the shared ones.
#pragma once

#include "core/plan.h"
#include "cpu/runtime/arena.h"

namespace dilconv::cpu {

template <class T>
struct Slot {
  std::size_t offset = 0;
  bool shared = false;
};

class Workspace {
 public:
  explicit Workspace(int workers = 1) : workers_(workers) {}

  template <class T>
  Slot<T> shared(Index count) {
    return {reserve(shared_bytes_, count * sizeof(T)), true};
  }
  template <class T>
  Slot<T> per_worker(Index count) {
    return {reserve(worker_bytes_, count * sizeof(T)), false};
  }

  template <class T>
  T* at(Slot<T> slot, const Launch& launch, int worker = 0) const {
    const std::size_t base = (slot.shared ? workers_ : worker) * worker_stride();
    return reinterpret_cast<T*>(static_cast<char*>(launch.workspace) + base + slot.offset);
  }

  int workers() const { return workers_; }
  std::size_t bytes() const { return shared_bytes_ + workers_ * worker_stride(); }

 private:
  // A page lies in the memory nearest to the core that first touches it. That matters only with
  // many cores, and there a worker with large buffers gets whole huge pages to itself.
  std::size_t worker_stride() const {
    const bool own_pages = workers_ > 8 && worker_bytes_ > kHugePageBytes / 2;
    return own_pages ? round_up(worker_bytes_, kHugePageBytes) : worker_bytes_;
  }

  static std::size_t reserve(std::size_t& end, std::size_t bytes) {
    const std::size_t offset = end;
    end += round_up(bytes, kWorkspaceAlignment);
    return offset;
  }

  int workers_;
  std::size_t shared_bytes_ = 0, worker_bytes_ = 0;
};

// An odd number of cache lines, so that rows this far apart spread over the cache's sets.
template <class Real>
Index spread_pitch(Index count) {
  constexpr Index kLine = 64 / sizeof(Real);
  return (ceil_div(count, kLine) | 1) * kLine;
}

}  // namespace dilconv::cpu
