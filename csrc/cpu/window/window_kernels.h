// The table of window kernels that each instruction set fills.
//
// Kernels work on scratch memory that holds working elements: the stored type widened to at least
// 32 bits, or a value joined to its index. They move whole vectors, so they may read and write up
// to kScratchSlack bytes past the end of a scratch buffer, but never past a tensor's.
#pragma once

#include <span>

#include "core/plan.h"
#include "core/window_problem.h"

namespace dilconv::cpu::window {

constexpr Index kScratchSlack = 128;

// How an element is joined to its index. Packed pairs are 64-bit integers that order as the pairs
// do, for types of up to 32 bits and at most kMostPackedCells indices.
enum class Pairing { none, packed, wide };
constexpr Index kMostPackedCells = 0x7fffffff;

// Runs of a tensor that lie back to back in scratch memory.
struct Rows {
  Index count = 1;
  Index length = 1;
  Index pitch = 0;
  // Element j of row r has the index first_index + r * index_pitch + j * index_step.
  Index first_index = 0;
  Index index_pitch = 0;
  Index index_step = 0;
};

// The next `outputs` positions along an axis. Number i reduces the `count` source positions
// first + i * advance + t * distance.
struct Segment {
  Index outputs, first, advance, count, distance;
};

// A pass reduces the middle axis of (outer, positions, inner) into a dense target.
struct Fold {
  Index outer, inner;
  Index outer_pitch, position_pitch;  // of the source
  std::span<const Segment> segments;
};

struct ScanBlock {
  Index rows, columns;
  bool exclusive, reverse;
};

struct WindowKernels {
  int bytes = 0;  // of a working element
  int lanes = 1;
  bool widens = false;  // false when a tensor's elements are working elements as they are

  void (*load)(void* scratch, const void* tensor, const Rows& rows) = nullptr;
  // Folds in `init` on the way out.
  void (*store)(void* tensor, Index* indices, const void* scratch, const Rows& rows,
                const void* init) = nullptr;
  void (*fold)(void* target, const void* source, const Fold& fold) = nullptr;
  // Writes `size` suffixes and then `size` prefixes, as WindowAxis::block_reads wants them, of
  // blocks of `rows` rows of `width` elements.
  void (*scan_blocks)(void* target, const void* source, Index size, Index rows,
                      Index width) = nullptr;
  // Up to `lanes` rows of `width` elements to `width` vectors, and back. Null with one lane.
  void (*rows_to_lanes)(void* target, const void* source, int rows, Index width,
                        Index pitch) = nullptr;
  void (*lanes_to_rows)(void* target, const void* source, int rows, Index width) = nullptr;
  // Divides run i of `inner` elements by factor * counts[i]. Sums of floats only.
  void (*divide)(void* scratch, const std::int32_t* counts, Index runs, Index inner,
                 double factor) = nullptr;
  // Scans down each column in place. `carry` holds 8 bytes per column, which `first` resets. With
  // `factors`, a sum of floats is a recurrence. Sums and products only.
  void (*scan)(void* scratch, const void* factors, void* carry, bool first,
               const ScanBlock& block) = nullptr;
};

WindowKernels window_kernels(Isa isa, DType dtype, Reducer reducer, Pairing pairing);

// A thread with less work than this saves little more than it costs to wake.
constexpr double kLeastCyclesPerWorker = 30e3;
constexpr double kBytesPerCycle = 8;  // between memory and one core
constexpr double kCyclesPerSecond = 3e9;

inline int useful_workers(double cycles, int threads) {
  return static_cast<int>(std::clamp<double>(cycles / kLeastCyclesPerWorker, 1, threads));
}

// The room that a scratch buffer takes in a workspace.
inline Index scratch_bytes(Index elements, Index bytes) {
  return round_up(elements * bytes + kScratchSlack, kWorkspaceAlignment);
}

inline char* byte_offset(void* data, Index bytes) { return static_cast<char*>(data) + bytes; }

using KernelsOf = WindowKernels(DType dtype, Reducer reducer, Pairing pairing);

}  // namespace dilconv::cpu::window

// Each target's share of window::window_kernels.
namespace dilconv::cpu {
namespace generic {
cpu::window::KernelsOf window_kernels;
}
namespace avx2 {
cpu::window::KernelsOf window_kernels;
}
namespace avx512 {
cpu::window::KernelsOf window_kernels;
}
namespace neon {
cpu::window::KernelsOf window_kernels;
}
}  // namespace dilconv::cpu
