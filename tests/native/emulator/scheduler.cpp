// Compiled without sanitizers, which cannot follow a change of stack.
#include "emulator/scheduler.h"

#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

namespace dilconv::emulator {
namespace {

using cuda::kWarp;

constexpr std::size_t kStackBytes = 256 << 10;
constexpr int kPoison = 0xff;  // NaN in every float type

enum class State { ready, at_warp_operation, at_barrier, finished };

struct Copy {
  void* destination;
  int count;
  int group;
  char bytes[16];
};

using Registers = void* [5];

struct Fiber {
  Registers registers;
  std::unique_ptr<char[]> stack;
  State state;
  void (*operation)(void* const*);
  void* operands;
  std::deque<Copy> copies;
  int committed_groups;
};

struct Grid {
  const void* kernel;
  void (*body)(const void*, Index);
  Index block;
  int thread;
  char* shared;
  std::size_t shared_bytes;
};

Fiber fibers[kMostThreads];
Registers scheduler;
Grid grid;

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "emulator: %s (block %lld)\n", fault, static_cast<long long>(grid.block));
  std::abort();
}

// swapcontext makes a system call on every switch, so it only starts a fiber.
[[gnu::noinline]] void jump(Registers target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void switch_stacks(Registers from, Registers to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void suspend(State state) {
  fibers[grid.thread].state = state;
  switch_stacks(fibers[grid.thread].registers, scheduler);
}

void fiber_main() {
  for (;;) {
    grid.body(grid.kernel, grid.block);
    suspend(State::finished);
  }
}

[[gnu::noinline]] void start(Fiber& fiber) {
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

// Forward, reverse and two seeded shuffles, in turn.
std::vector<int> next_order(int count, unsigned turn) {
  static std::minstd_rand random;
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (turn % 4 == 1) std::reverse(order.begin(), order.end());
  if (turn % 4 >= 2) std::shuffle(order.begin(), order.end(), random);
  return order;
}

// Runs a warp to its next barrier or its end, and says which.
State run_warp(int first_thread, const std::vector<int>& lane_order) {
  Fiber* lanes = fibers + first_thread;
  for (;;) {
    for (int lane : lane_order) {
      grid.thread = first_thread + lane;
      lanes[lane].operation = nullptr;
      lanes[lane].stack ? switch_stacks(scheduler, lanes[lane].registers) : start(lanes[lane]);
    }
    void* operands[kWarp];
    for (int lane = 0; lane < kWarp; ++lane) {
      require(lanes[lane].state == lanes->state && lanes[lane].operation == lanes->operation,
              "lanes diverge at a barrier or warp operation");
      operands[lane] = lanes[lane].operands;
    }
    if (lanes->state != State::at_warp_operation) return lanes->state;
    lanes->operation(operands);
  }
}

void run_block(int threads) {
  static unsigned turn = 0;
  const std::vector<int> warp_order = next_order(threads / kWarp, turn);
  const std::vector<int> lane_order = next_order(kWarp, turn++);
  std::memset(grid.shared, kPoison, grid.shared_bytes);
  for (int thread = 0; thread < threads; ++thread) fibers[thread].committed_groups = 0;
  for (std::size_t finished = 0; finished == 0;) {
    for (int warp : warp_order) finished += run_warp(warp * kWarp, lane_order) == State::finished;
    require(finished == 0 || finished == warp_order.size(), "some warps skip a barrier");
  }
  for (int thread = 0; thread < threads; ++thread) {
    require(fibers[thread].copies.empty(), "a copy is never waited for");
  }
}

}  // namespace

void run_grid(Index blocks, int threads, std::size_t shared_bytes, const void* kernel,
              void (*body)(const void*, Index)) {
  static std::mutex one_grid_at_a_time;
  const std::lock_guard lock(one_grid_at_a_time);
  require(blocks >= 0 && shared_bytes <= cuda::kMostSharedBytes, "a launch passes the limits");
  // Of the exact size, so that AddressSanitizer sees an access past either end.
  void* shared = nullptr;
  require(posix_memalign(&shared, 128, shared_bytes) == 0, "out of memory");
  grid = {kernel, body, 0, 0, static_cast<char*>(shared), shared_bytes};
  static bool backwards = false;
  backwards = !backwards;
  for (Index i = 0; i < blocks; ++i) {
    grid.block = backwards ? blocks - 1 - i : i;
    run_block(threads);
  }
  std::free(shared);
}

int thread_index() { return grid.thread; }
void* shared_memory() { return grid.shared; }
void sync_block() { suspend(State::at_barrier); }

void require_shared(const void* address, int bytes) {
  const auto offset = static_cast<const char*>(address) - grid.shared;
  require(offset >= 0 && static_cast<std::size_t>(offset + bytes) <= grid.shared_bytes,
          "an address lies outside shared memory");
  require(offset % bytes == 0, "a shared address is misaligned");
}

void warp_operation(void (*operation)(void* const*), void* operands) {
  fibers[grid.thread].operation = operation;
  fibers[grid.thread].operands = operands;
  suspend(State::at_warp_operation);
}

void defer_copy(void* destination, const void* bytes, int count) {
  require_shared(destination, count);
  Fiber& fiber = fibers[grid.thread];
  fiber.copies.push_back({destination, count, fiber.committed_groups, {}});
  std::memcpy(fiber.copies.back().bytes, bytes, count);
  std::memset(destination, kPoison, count);
}

void commit_copies() { ++fibers[grid.thread].committed_groups; }

void wait_for_copies(int pending_groups) {
  Fiber& fiber = fibers[grid.thread];
  for (; !fiber.copies.empty(); fiber.copies.pop_front()) {
    const Copy& copy = fiber.copies.front();
    if (copy.group >= fiber.committed_groups - pending_groups) break;
    std::memcpy(copy.destination, copy.bytes, copy.count);
  }
}

}  // namespace dilconv::emulator
