// Sums over all blocks, such as a weight gradient, on many threads and always in the same order.
//
// The sums fall into independent parts. When there are too few parts to occupy the threads, the
// blocks are split too, and the splits' sums are added up afterwards, also in parallel.
#pragma once

#include <algorithm>

#include "cpu/conv/blocking.h"
#include "cpu/conv/conv_kernels.h"
#include "cpu/runtime/threads.h"
#include "cpu/runtime/workspace.h"

namespace dilconv::cpu {

template <class Real>
class SplitSums {
 public:
  struct Shape {
    Index parts, blocks;
    // A part is `pieces` stretches of `piece_size` sums, a multiple of the vector length.
    Index pieces, piece_size;
    double additions;  // how often one block adds to one sum
  };

  SplitSums() = default;
  SplitSums(const Shape& shape, Workspace& workspace)
      : shape_(shape), size_(shape.pieces * shape.piece_size) {
    const Index workers = workspace.workers();
    const auto rounds = [&](Index splits) {
      return ceil_div(shape.parts * splits, workers) * ceil_div(shape.blocks, splits);
    };
    const Index most_tasks = std::min(4 * workers, 2 * workers + 16);  // each holds a part's sums
    for (Index s = 2; s <= std::min(workers, shape.blocks) && s * shape.parts <= most_tasks; ++s) {
      if (rounds(s) < 0.9 * rounds(splits_)) splits_ = s;
    }
    imbalance_ = static_cast<double>(rounds(splits_)) * workers / shape.parts / shape.blocks;
    sums_ = splits_ == 1 ? workspace.per_worker<Real>(size_)
                         : workspace.shared<Real>(shape.parts * splits_ * size_);
    blocks_per_carry_ = std::max<Index>(1, kMostAdditions / shape.additions);
    carries_ = sizeof(Real) < sizeof(double) && ceil_div(shape.blocks, splits_) > blocks_per_carry_;
    if (carries_) carried_ = workspace.per_worker<double>(size_);
  }

  // The longest worker's share of the work, over an even share.
  double imbalance() const { return imbalance_; }
  Index splits() const { return splits_; }

  // add(part, block, sums, worker) adds one block; finish(part, piece, sums, worker) takes a total.
  template <class Add, class Finish>
  void run(const Kernels<Real>& kernels, const Workspace& workspace, const Launch& launch,
           const Add& add, const Finish& finish) const {
    const int workers = workspace.workers();
    for_each_task(launch, workers, shape_.parts * splits_, [&](Index task, int worker) {
      const Index part = task / splits_, split = task % splits_;
      Real* const sums = workspace.at(sums_, launch, worker) + (splits_ > 1 ? task * size_ : 0);
      double* const carried = workspace.at(carried_, launch, worker);
      kernels.zero(sums, 1, 0, size_);
      if (carries_) std::fill_n(carried, size_, 0);
      const Range blocks{shape_.blocks * split / splits_, shape_.blocks * (split + 1) / splits_};
      for (Index block = blocks.begin; block < blocks.end; ++block) {
        add(part, block, sums, worker);
        if (!carries_ || (blocks.end - 1 - block) % blocks_per_carry_ != 0) continue;
        for (Index i = 0; i < size_; ++i) carried[i] += sums[i];
        kernels.zero(sums, 1, 0, size_);
      }
      if (carries_) std::copy_n(carried, size_, sums);
      for (Index piece = 0; splits_ == 1 && piece < shape_.pieces; ++piece) {
        finish(part, piece, sums + piece * shape_.piece_size, worker);
      }
    });
    if (splits_ == 1) return;
    const Index pieces = shape_.parts * shape_.pieces, size = shape_.piece_size;
    const auto sums_of = [&](Index piece) {
      return workspace.at(sums_, launch) + piece / shape_.pieces * splits_ * size_ +
             piece % shape_.pieces * size;
    };
    const auto add_splits = [&](Index piece, Range stretch) {
      Real* const sums = sums_of(piece) + stretch.begin;
      for (Index split = 1; split < splits_; split += kStreams) {
        kernels.add_rows(sums, sums + split * size_, std::min(kStreams, splits_ - split), size_,
                         stretch.size());
      }
    };
    // Pieces far too few to occupy the workers are added up in slices, in a round of their own.
    const Index shares = workers <= 2 * pieces ? 1 : ceil_div(workers, pieces);
    const Chunks slices(size, std::max(ceil_div(size, shares), ceil_div(kFewestAdditions, splits_)),
                        kernels.lanes);
    if (slices.count > 1) {
      for_each_task(launch, workers, pieces * slices.count, [&](Index task, int) {
        add_splits(task / slices.count, slices[task % slices.count]);
      });
    }
    for_each_task(launch, workers, pieces, [&](Index piece, int worker) {
      if (slices.count == 1) add_splits(piece, {0, size});
      finish(piece / shape_.pieces, piece % shape_.pieces, sums_of(piece), worker);
    });
  }

 private:
  // Rounding grows with a float sum's length, so long ones are carried over into doubles.
  static constexpr Index kMostAdditions = 512;
  // The fewest additions worth a task, and the splits that are read side by side.
  static constexpr Index kFewestAdditions = 1 << 14, kStreams = 8;

  Shape shape_{};
  Index size_ = 0, splits_ = 1, blocks_per_carry_ = 1;
  bool carries_ = false;
  double imbalance_ = 1;
  Slot<Real> sums_;
  Slot<double> carried_;
};

}  // namespace dilconv::cpu
