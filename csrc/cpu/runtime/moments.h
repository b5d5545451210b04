// The mean and variance of each channel of a tensor, gathered a block at a time from any thread.
//
// A block gives its sums about a centre of its own, so a large mean cancels nothing. They are added
// up in twice a double's digits, which leaves the order of the blocks no say in the result.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <utility>

#include "core/types.h"

namespace dilconv::cpu {

class Moments {
 public:
  // A sum, and what rounding has dropped from it.
  struct LongSum {
    double high = 0, low = 0;

    void add(double term) {
      const double sum = high + term, taken = sum - high;
      low += (high - (sum - taken)) + (term - taken);
      high = sum;
    }
    double value() const { return high + low; }
  };
  struct Sums {
    LongSum values, squares;
  };

  // `memory` holds Sums as [sample][channel], or has a single row for all samples.
  Moments(void* memory, Index rows, Index channels)
      : sums_(static_cast<Sums*>(memory), rows * channels), channels_(channels) {}

  void clear() { std::ranges::fill(sums_, Sums{}); }
  Sums* row(Index sample) const {
    return sums_.data() + (std::ssize(sums_) > channels_ ? sample * channels_ : 0);
  }
  // Adds a block's sums of values and of squares, for a few channels from `first` on.
  void add(Index sample, Index first, std::span<const std::pair<double, double>> own) {
    while (busy_.test_and_set(std::memory_order_acquire)) continue;
    for (Sums* sums = row(sample) + first; const auto& [values, squares] : own) {
      sums->values.add(values);
      sums++->squares.add(squares);
    }
    busy_.clear(std::memory_order_release);
  }

  // As [row][group], for groups of neighbouring channels that each have `count` values in a row.
  void write(Index groups, double count, float* means, float* variances) const {
    const Index each = channels_ / groups;
    for (auto sums = sums_.begin(); sums != sums_.end(); sums += each) {
      double values = 0, squares = 0;
      for (Index c = 0; c < each; ++c)
        values += sums[c].values.value(), squares += sums[c].squares.value();
      const double mean = values / count / each, variance = squares / count / each - mean * mean;
      *means++ = static_cast<float>(mean);
      *variances++ = static_cast<float>(variance < 0 ? 0 : variance);
    }
  }

 private:
  std::span<Sums> sums_;
  Index channels_;
  std::atomic_flag busy_;
};

}  // namespace dilconv::cpu
