// The memory that plans work in. Each calling thread keeps its own between calls, so that the pages
// stay mapped. All of it is safe to call from any thread, and in a forked child, which starts with
// no workspace.
#pragma once

#include <cstddef>

namespace dilconv::cpu {

constexpr std::size_t kHugePageBytes = 2 << 20;

// The calling thread's workspace, grown to `bytes` if need be, and in use until the thread calls
// finish_with_workspace(). New pages are left untouched, so that each is placed near the worker
// that first writes to it. Throws std::bad_alloc.
void* reserve_workspace(std::size_t bytes);
// Call it after each run: only then may another thread's release_workspaces() free the memory.
void finish_with_workspace();

// Frees every thread's workspace: at once if it is idle, or else when its run ends.
void release_workspaces();
// The size of all threads' workspaces together.
std::size_t workspace_bytes();

// Faulting fresh memory in 4 KiB at a time can cost more than the convolution that fills it.
void prefer_huge_pages(void* address, std::size_t bytes);

}  // namespace dilconv::cpu
