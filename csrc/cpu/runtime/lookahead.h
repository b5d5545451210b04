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

  // Entries for an innermost loop, which fetches at each of its `slots` without a branch: the same
  // entry again if there are few, and if there are many, a burst of them in each of its `rounds`.
  class Paced {
   public:
    [[gnu::always_inline]] Paced(Lookahead* source, Index work, Index rounds, Index slots) {
      const Due due = source ? source->due(work) : Due{};
      const Index count = due.end - due.next;
      if (count == 0 || slots == 0) return;
      entries_ = due.next;
      if (count > slots) burst_ = (count - slots) / rounds;
      step_ = (std::min(count, slots) << kFraction) / slots;
    }

    [[gnu::always_inline]] void start_round() {
      for (Index i = burst_; i > 0; --i, at_ += Index{1} << kFraction) {
        Lookahead::fetch(entries_[at_ >> kFraction]);
      }
    }
    [[gnu::always_inline]] void fetch() {
      Lookahead::fetch(entries_[at_ >> kFraction]);
      at_ += step_;
      asm("" : "+r"(at_));  // or the compiler would work its final value out a second time
    }

   private:
    static constexpr int kFraction = 24;
    // With nothing due it fetches these, which costs nothing once they are in the cache.
    alignas(kEntryBytes) static inline const char kIdleLines[kEntryBytes] = {};
    static inline const Entry kIdle = reinterpret_cast<Entry>(kIdleLines);

    const Entry* entries_ = &kIdle;
    Index at_ = 0, step_ = 0, burst_ = 0;
  };

 private:
  static constexpr Index kPaceUnit = 1 << 16;

  Entry *first_ = nullptr, *next_ = nullptr, *end_ = nullptr;
  Index pace_ = 0, credit_ = 0;
};

}  // namespace dilconv::cpu
