#include "cpu/runtime/arena.h"

#include <pthread.h>
#include <sys/mman.h>

#include <list>
#include <mutex>
#include <new>

#include "core/types.h"

namespace dilconv::cpu {
namespace {

// One thread's workspace. It is mapped, not allocated, so that freeing it shrinks the process.
struct Arena {
  char* memory = nullptr;
  std::size_t capacity = 0;
  bool in_use = false;
  bool release_when_idle = false;

  void release() {
    if (memory) munmap(memory, capacity);
    memory = nullptr;
    capacity = 0;
    release_when_idle = false;
  }

  void grow(std::size_t bytes) {
    release();
    if (bytes > SIZE_MAX / 4) throw std::bad_alloc();
    // Maps one huge page too many, then trims both ends so that the rest is aligned.
    const std::size_t size = round_up(bytes, kHugePageBytes);
    void* const mapped = mmap(nullptr, size + kHugePageBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(mapped) % kHugePageBytes;
    memory = static_cast<char*>(mapped) + skipped;
    capacity = size;
    if (skipped > 0) munmap(mapped, skipped);
    munmap(memory + size, kHugePageBytes - skipped);
    prefer_huge_pages(memory, size);
  }
};

struct Registry {
  std::mutex mutex;  // guards the list and every arena in it
  std::list<Arena> arenas;
};

// Never destroyed, since threads may still run while the process exits.
Registry& registry() {
  static Registry* const instance = new Registry;
  return *instance;
}

// The lock is held across a fork, so that the child sees a whole list. The child then drops every
// mapping: most belong to threads that it lacks, and the parent would have to copy shared pages.
[[maybe_unused]] const int fork_handlers = [] {
  registry();
  return pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                        [] {
                          for (Arena& arena : registry().arenas) arena.release();
                          registry().mutex.unlock();
                        });
}();

// Lists an arena for as long as its thread lives.
class Registration {
 public:
  Registration() {
    const std::lock_guard lock(registry().mutex);
    entry_ = registry().arenas.emplace(registry().arenas.end());
  }
  ~Registration() {
    const std::lock_guard lock(registry().mutex);
    entry_->release();
    registry().arenas.erase(entry_);
  }
  Arena& arena() const { return *entry_; }

 private:
  std::list<Arena>::iterator entry_;
};

Arena& own_arena() {
  thread_local const Registration registration;
  return registration.arena();
}

}  // namespace

void* reserve_workspace(std::size_t bytes) {
  Arena& arena = own_arena();
  const std::lock_guard lock(registry().mutex);
  if (bytes > arena.capacity) arena.grow(bytes);
  arena.in_use = true;
  return arena.memory;
}

void finish_with_workspace() {
  Arena& arena = own_arena();
  const std::lock_guard lock(registry().mutex);
  arena.in_use = false;
  if (arena.release_when_idle) arena.release();
}

void release_workspaces() {
  finish_with_workspace();  // A run that threw did not.
  const std::lock_guard lock(registry().mutex);
  for (Arena& arena : registry().arenas) {
    arena.release_when_idle = true;
    if (!arena.in_use) arena.release();
  }
}

std::size_t workspace_bytes() {
  const std::lock_guard lock(registry().mutex);
  std::size_t bytes = 0;
  for (const Arena& arena : registry().arenas) bytes += arena.capacity;
  return bytes;
}

void prefer_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto first = reinterpret_cast<std::uintptr_t>(address);
  const std::uintptr_t begin = (first + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  const std::uintptr_t end = (first + bytes) / kHugePageBytes * kHugePageBytes;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace dilconv::cpu
