// Memory that kernels pull toward the cache while they compute.
//
// Staging reads short, scattered runs that hardware prefetchers cannot follow, and on its own it
// would leave memory idle during the arithmetic and the arithmetic idle during the copies. So a
// driver lists what it will touch next, and the kernels work through that list at an even pace.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/types.h"

namespace dilconv::cpu {

class Lookahead {
 public:
  // An entry is the address of two cache lines.
  using Entry = std::uintptr_t;
  static constexpr Index kEntryBytes = 128;
  // Entries past the capacity are dropped: they would not stay in cache anyway.
  static constexpr Index kCapacity = 12288;
  static constexpr Index kStorage = kCapacity + 4;

  Lookahead() = default;
  explicit Lookahead(Entry* storage) : first_(storage), next_(storage), end_(storage) {}

  void clear() { next_ = end_ = first_; }
  Index size() const { return end_ - next_; }

  // `count` stretches of `bytes`, `stride` bytes apart.
  void add(const void* address, Index bytes, Index count = 1, Index stride = 0) {
    using Pair = Entry __attribute__((vector_size(2 * sizeof(Entry))));
    Entry* end = end_;
    Entry* const limit = first_ + kCapacity;
    for (auto start = reinterpret_cast<Entry>(address); count > 0; --count, start += stride) {
      const Entry line = start & ~Entry{63};
      const Index entries = (start - line + bytes + kEntryBytes - 1) / kEntryBytes;
      Entry* const last = end + std::min(entries, limit - end);
      for (Pair pair{line, line + kEntryBytes}; end < last; end += 4, pair += 4 * kEntryBytes) {
        const Pair second = pair + 2 * kEntryBytes;
        std::memcpy(end, &pair, sizeof pair);
        std::memcpy(end + 2, &second, sizeof second);
      }
      end = last;
    }
    end_ = end;
  }

  struct Due {
    const Entry *next, *end;
  };
  void add(Due entries) {
    end_ = std::copy_n(entries.next,
                       std::min(entries.end - entries.next, first_ + kCapacity - end_), end_);
  }

  // Paces the list to last for this many vector multiply-adds.
  void spread_over(double work) { pace_ = size() * kPaceUnit / std::max(0.9 * work, 1.0); }

  // For kernels: the entries that are due in the course of `work` more multiply-adds.
  [[gnu::always_inline]] Due due(Index work) {
    credit_ += work * pace_;
    const Index count = std::min(credit_ / kPaceUnit, size());
    credit_ %= kPaceUnit;
    next_ += count;
    return {next_ - count, next_};
  }
  [[gnu::always_inline]] static void fetch(Entry entry) {
    __builtin_prefetch(reinterpret_cast<const void*>(entry), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(entry + 64), 0, 2);
  }
  [[gnu::always_inline]] static void fetch(Due entries) {
    while (entries.next != entries.end) fetch(*entries.next++);
  }

 private:
  static constexpr Index kPaceUnit = 1 << 16;

  Entry *first_ = nullptr, *next_ = nullptr, *end_ = nullptr;
  Index pace_ = 0, credit_ = 0;
};

}  // namespace dilconv::cpu
