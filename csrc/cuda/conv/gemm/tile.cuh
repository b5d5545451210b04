// A GEMM tile in shared memory, and its product on tensor cores or with plain FMAs.
//
// An operand lies as rows of four 16-byte chunks along the depth (the index summed over), or, when
// kTransposed, in panels of 128-byte lines along its rows. Chunks are permuted by the number of
// their row or line, so that eight of those in one column, or in a row, meet no bank twice.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/device.cuh"

namespace dilconv::cuda {

constexpr int kChunkBytes = 16;
constexpr int kChunksPerLine = 8;
constexpr int kLineBytes = kChunkBytes * kChunksPerLine;
constexpr int kGemmThreads = 128;
constexpr int kGemmRows = 128;
constexpr int kChunksPerRow = 4;
constexpr int kRowBytes = kChunkBytes * kChunksPerRow;
// The block copies this many lines or rows at once, a chunk per thread.
constexpr int kLinesPerCopy = kGemmThreads / kChunksPerLine;
constexpr int kRowsPerCopy = kGemmThreads / kChunksPerRow;

DILCONV_DEVICE int offset_in_rows(int row, int chunk) {
  return row * kRowBytes + (chunk ^ (row >> 1 & 3)) * kChunkBytes;
}

DILCONV_DEVICE int offset_in_lines(int line, int chunk) {
  return line * kLineBytes + (chunk ^ (line & 7)) * kChunkBytes;
}

// Tensor cores truncate a float to TF32. Adding 0.35 to 0.71 of the last place that they keep makes
// that nearly as good as rounding, in one instruction where a conversion takes three. Values that
// TF32 holds, infinities and NaN come through unchanged.
DILCONV_DEVICE std::uint32_t prepare_for_tf32(std::uint32_t bits) {
  return std::bit_cast<std::uint32_t>(std::bit_cast<float>(bits) * (1 + 0x1.6ap-12f));
}

// kGemmRows x kColumns sums, over four warps. A stage holds kDepth of both operands.
template <class T, bool kTensorCoresT, int kColumnsT, bool kTransposed>
struct Tile {
  using Element = T;
  using Sum = Accumulator<T>;
  static constexpr bool kTensorCores = kTensorCoresT;
  static constexpr int kColumns = kColumnsT;
  static constexpr int kPerChunk = kChunkBytes / sizeof(T);
  static constexpr int kPerLine = kPerChunk * kChunksPerLine;
  static constexpr int kDepth =
      std::max(kPerChunk * kChunksPerRow, kTransposed ? kLinesPerCopy : 0);
  static constexpr int kLeftBytes = kGemmRows * kDepth * sizeof(T);
  static constexpr int kStageBytes =
      kLeftBytes + std::max(kColumns, kTransposed ? kPerLine : 0) * kDepth * sizeof(T);

  static constexpr int kWarpsAcross = kColumns > 32 ? 2 : 1;
  static constexpr int kWarpRows = kGemmRows * kWarpsAcross / (kGemmThreads / kWarp);
  static constexpr int kWarpColumns = kColumns / kWarpsAcross;
  // Lanes form an 8x4 grid. Each owns these many rows and columns, in runs.
  static constexpr int kLaneRows = kWarpRows / 8, kLaneColumns = kWarpColumns / 4;
  // ldmatrix transposes only 16-bit cells. For wider ones a lane reads a chunk of rows at once.
  static constexpr bool kReadsChunks = kTransposed && sizeof(T) > 2;
  static constexpr int kRowRun = kReadsChunks ? kPerChunk : 1;
  static constexpr int kColumnRun = kTensorCores ? 2 : kRowRun;
  static constexpr int kLanePitch = kTensorCores ? 2 * kRowRun : kColumnRun;

  Fragment<Sum, 4> fragments[kLaneRows / 2][kLaneColumns / 2] = {};

  DILCONV_DEVICE static int lane() { return thread_index() % kWarp; }
  DILCONV_DEVICE static int warp_row() { return thread_index() / kWarp / kWarpsAcross * kWarpRows; }
  DILCONV_DEVICE static int warp_column() {
    return thread_index() / kWarp % kWarpsAcross * kWarpColumns;
  }
  // How far a lane's rows and columns lie from its first.
  DILCONV_DEVICE static int row_step(int r) { return r / kRowRun * 8 * kRowRun + r % kRowRun; }
  DILCONV_DEVICE static int column_step(int c) {
    if constexpr (kTensorCores && kReadsChunks) {
      return c / 8 * 32 + c % 2 * kPerChunk + c / 2 % kPerChunk;
    } else {
      return c / kColumnRun * 4 * kColumnRun + c % kColumnRun;
    }
  }
  DILCONV_DEVICE static int row(int r) { return warp_row() + lane() / 4 * kRowRun + row_step(r); }
  DILCONV_DEVICE static int column(int c) {
    return warp_column() + lane() % 4 * kLanePitch + column_step(c);
  }
  // The place among four lanes of those that own a column.
  DILCONV_DEVICE static unsigned owner(unsigned column) { return column / kLanePitch % 4; }
  DILCONV_DEVICE Sum& sum(int r, int c) { return fragments[r / 2][c / 2][r % 2 * 2 + c % 2]; }

  // Calls body(r, c) for each of the lane's sums.
  template <class Body>
  DILCONV_DEVICE static void each(Body body) {
    DILCONV_UNROLL
    for (int r = 0; r < kLaneRows; ++r) {
      DILCONV_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) body(r, c);
    }
  }

  // The byte offset of an operand's element.
  DILCONV_DEVICE static int offset(unsigned row, unsigned depth) {
    if constexpr (kTransposed) {
      return offset_in_lines(row / kPerLine * kDepth + depth, row % kPerLine / kPerChunk) +
             row % kPerChunk * sizeof(T);
    } else {
      return offset_in_rows(row, depth / kPerChunk) + depth % kPerChunk * sizeof(T);
    }
  }

  DILCONV_DEVICE void accumulate(const char* stage) {
    if constexpr (kTensorCores) {
      multiply_on_tensor_cores(stage, stage + kLeftBytes);
    } else if constexpr (kTransposed) {
      multiply_transposed(stage, stage + kLeftBytes);
    } else {
      multiply_along_rows(stage, stage + kLeftBytes);
    }
  }

 private:
  using Chunk = Pack<T, kPerChunk>;

  template <class As = T>
  DILCONV_DEVICE static Pack<As, kPerChunk> read(const char* operand, int row, int depth) {
    return *reinterpret_cast<const Pack<As, kPerChunk>*>(operand + offset(row, depth));
  }

  // Fills `words` for 16 rows each, two chunks deep: a left fragment, or two right ones.
  template <bool kLeft, int N>
  DILCONV_DEVICE static void load_fragments(Fragment<std::uint32_t, 4> (&words)[N],
                                            const char* operand, int first_row, int depth) {
    if constexpr (kReadsChunks) {
      // Lane 4g + q takes rows 4g to 4g + 3 of each 32, at depths 2q and 2q + 1. Both operands
      // permute the depth alike, and row() and column() account for the rest.
      DILCONV_UNROLL
      for (int i = 0; i < N; ++i) {
        const int first = i / 2 * kPerChunk, half = i % 2;
        const auto chunk = read<std::uint32_t>(
            operand, first_row + 8 * first + lane() / 4 * kPerChunk, depth + lane() % 4 * 2 + half);
        DILCONV_UNROLL
        for (int r = 0; r < kPerChunk; ++r) {
          words[(first + r) / 2][kLeft ? 2 * half + r % 2 : r % 2 * 2 + half] = chunk.at[r];
        }
      }
    } else {
      const int matrix = lane() / 8, line = lane() % 8;
      const int row = first_row + 8 * (kLeft ? matrix % 2 : matrix / 2) + (kTransposed ? 0 : line);
      depth += kPerChunk * (kLeft ? matrix / 2 : matrix % 2) + (kTransposed ? line : 0);
      DILCONV_UNROLL
      for (int i = 0; i < N; ++i)
        load_matrices<kTransposed>(words[i], operand + offset(row + 16 * i, depth));
    }
    if constexpr (std::is_same_v<T, float>) {
      DILCONV_UNROLL
      for (int i = 0; i < 4 * N; ++i) words[i / 4][i % 4] = prepare_for_tf32(words[i / 4][i % 4]);
    }
  }

  DILCONV_DEVICE void multiply_two_chunks(const char* left, const char* right, int depth) {
    Fragment<std::uint32_t, 4> a[kWarpRows / 16], b[kWarpColumns / 16];
    load_fragments<true>(a, left, warp_row(), depth);
    load_fragments<false>(b, right, warp_column(), depth);
    DILCONV_UNROLL
    for (int i = 0; i < kWarpRows / 16; ++i) {
      DILCONV_UNROLL
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        const Fragment<std::uint32_t, 2> half = {b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]};
        multiply_matrices<T>(fragments[i][j], a[i], half);
      }
    }
  }

  DILCONV_DEVICE void multiply_on_tensor_cores(const char* left, const char* right) {
    // Whole chunks in flight for every depth at once would not fit in the registers.
    constexpr int kUnrolled = kReadsChunks && kColumns > 64 ? 2 * kPerChunk : kDepth;
    DILCONV_NO_UNROLL
    for (int first = 0; first < kDepth; first += kUnrolled) {
      DILCONV_UNROLL
      for (int i = 0; i < kUnrolled; i += 2 * kPerChunk)
        multiply_two_chunks(left, right, first + i);
    }
  }

  DILCONV_DEVICE void multiply_along_rows(const char* left, const char* right) {
    DILCONV_NO_UNROLL
    for (int depth = 0; depth < kDepth; depth += kPerChunk) {
      Chunk a[kLaneRows], b[kLaneColumns];
      DILCONV_UNROLL
      for (int r = 0; r < kLaneRows; ++r) a[r] = read(left, row(r), depth);
      DILCONV_UNROLL
      for (int c = 0; c < kLaneColumns; ++c) b[c] = read(right, column(c), depth);
      DILCONV_UNROLL
      for (int i = 0; i < kPerChunk; ++i) {
        each([&](int r, int c) { sum(r, c) += a[r].at[i] * b[c].at[i]; });
      }
    }
  }

  DILCONV_DEVICE void multiply_transposed(const char* left, const char* right) {
    DILCONV_NO_UNROLL
    for (int first = 0; first < kDepth; first += 4) {
      DILCONV_UNROLL
      for (int depth = first; depth < first + 4; ++depth) {
        Chunk a[kLaneRows / kPerChunk], b[kLaneColumns / kPerChunk];
        DILCONV_UNROLL
        for (int r = 0; r < kLaneRows; r += kPerChunk) a[r / kPerChunk] = read(left, row(r), depth);
        DILCONV_UNROLL
        for (int c = 0; c < kLaneColumns; c += kPerChunk)
          b[c / kPerChunk] = read(right, column(c), depth);
        each([&](int r, int c) {
          sum(r, c) += a[r / kPerChunk].at[r % kPerChunk] * b[c / kPerChunk].at[c % kPerChunk];
        });
      }
    }
  }
};

}  // namespace dilconv::cuda
