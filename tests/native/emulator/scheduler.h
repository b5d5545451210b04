// Runs a CUDA grid on the host: one block at a time, a fiber per thread.
//
// A warp runs all the way to the next barrier before another starts, and a lane to the next warp
// operation, in an order that changes from block to block. So a missing barrier reads stale or
// poisoned data. Asynchronous copies poison their destination and land only when waited for.
#pragma once

#include "cuda/elements.h"

namespace dilconv::emulator {

constexpr int kMostThreads = 1024;

void run_grid(Index blocks, int threads, std::size_t shared_bytes, const void* kernel,
              void (*body)(const void* kernel, Index block));

// The rest is for the threads of a running grid. Misuse prints its cause and aborts.
int thread_index();
void* shared_memory();
void require_shared(const void* address, int bytes);
void sync_block();

// Once every lane has arrived, calls `operation` once with each lane's `operands`.
void warp_operation(void (*operation)(void* const* lanes), void* operands);

void defer_copy(void* destination, const void* bytes, int count);
void commit_copies();
void wait_for_copies(int pending_groups);

}  // namespace dilconv::emulator
